// The bilinear blend of `local_correlation`, from dot products to outputs, and its gradients. Every
// Matrix here has a column for each pixel of a run, so SIMD lanes are pixels.
#pragma once

#include "kernels/core/cpu/rows.h"
#include "kernels/correlation/local.h"

namespace encoding_ops::kernels::correlation::cpu {

template <typename Real>
class Blender {
 public:
  Blender(const CpuContext& context, int diameter, int64_t max_run)
      : context_(context), diameter_(diameter), fractions_(2, max_run) {}

  void set(int64_t pixel, const Lookup<Real>& lookup) {
    fractions_[0][pixel] = lookup.y.fraction;
    fractions_[1][pixel] = lookup.x.fraction;
  }

  void blend(int64_t pixels, Matrix<Real> dots, Matrix<Real> outputs) {
    for_each_lookup(pixels, [=]<typename Vec>(const Lookup<Vec>& at, int64_t x, int side) {
      const auto dot = reader<Vec>(dots.from(0, x), side + 1);
      for (int i = 0; i < side; ++i) {
        for (int j = 0; j < side; ++j) at.blend(i, j, dot).store(outputs[i * side + j] + x);
      }
    });
  }

  // Row 0 of `slopes` gets the gradient of x, and row 1 that of y.
  void coords_gradient(int64_t pixels, Matrix<Real> dots, Matrix<Real> grad_output,
                       Matrix<Real> slopes) {
    for_each_lookup(pixels, [=]<typename Vec>(const Lookup<Vec>& at, int64_t x, int side) {
      const auto dot = reader<Vec>(dots.from(0, x), side + 1);
      const auto grad = reader<Vec>(grad_output.from(0, x), side);
      Vec along_x = 0;
      Vec along_y = 0;
      for (int i = 0; i < side; ++i) {
        for (int j = 0; j < side; ++j) {
          along_x = multiply_add(grad(i, j), at.slope_x(i, j, dot), along_x);
          along_y = multiply_add(grad(i, j), at.slope_y(i, j, dot), along_y);
        }
      }
      along_x.store(slopes[0] + x);
      along_y.store(slopes[1] + x);
    });
  }

  // The weights are the gradients of the dot products.
  void dots_gradient(int64_t pixels, Matrix<Real> grad_output, Matrix<Real> weights) {
    for_each_lookup(pixels, [=]<typename Vec>(const Lookup<Vec>& at, int64_t x, int side) {
      const auto grad = [&, read = reader<Vec>(grad_output.from(0, x), side)](int i, int j) {
        return std::min(i, j) < 0 || std::max(i, j) == side ? Vec(0) : read(i, j);
      };
      for (int row = 0; row <= side; ++row) {
        for (int column = 0; column <= side; ++column) {
          at.grad_of_dot(row, column, grad).store(weights[row * (side + 1) + column] + x);
        }
      }
    });
  }

 private:
  // Reads a side x side square that is stored with one row of `rows` for each element.
  template <typename Vec>
  static auto reader(Matrix<Real> rows, int64_t side) {
    return [=](int slow, int fast) { return Vec::load(rows[slow * side + fast]); };
  }

  // Calls visit(lookup, first pixel, diameter) for each vector of pixels.
  template <typename Visit>
  void for_each_lookup(int64_t pixels, const Visit& visit) {
    const Matrix<Real> fractions = fractions_.all();
    for_each_vector<Real>(context_, pixels, [=, side = diameter_]<typename Vec>(int64_t x) {
      visit(Lookup<Vec>{{0, Vec::load(fractions[0] + x)}, {0, Vec::load(fractions[1] + x)}}, x,
            side);
    });
  }

  const CpuContext& context_;
  int diameter_;
  Rows<Real> fractions_;
};

}  // namespace encoding_ops::kernels::correlation::cpu
