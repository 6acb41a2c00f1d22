// `local_correlation`: each *query* pixel of the first map is multiplied with a window of *key*
// pixels in the second, around the position that `coords` gives it.
//
// Interpolation is linear, so it can follow the dot products instead of preceding them. A window
// has 2 * radius + 2 whole pixels a side, and each output is a bilinear blend of four adjacent dot
// products.
#pragma once

#include "kernels/core/bilinear.h"
#include "kernels/correlation/correlation.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kMaxRadius = 16383;  // a window's pixels are counted in an int

// Where one query's window lies, and the blend of its dot products.
template <typename Real>
struct Lookup {
  // The cells are the window's first row and column. A window far outside the frame is clamped to
  // lie just outside it.
  LinearTaps<Real> y;
  LinearTaps<Real> x;

  // Output (i, j), where i is horizontal and dot(row, column) gives the window's dot products.
  template <typename Dot>
  [[nodiscard]] ENCODING_HOST_DEVICE Real blend(int i, int j, const Dot& dot) const {
    return y.weight(0) * (x.weight(0) * dot(j, i) + x.weight(1) * dot(j, i + 1)) +
           y.weight(1) * (x.weight(0) * dot(j + 1, i) + x.weight(1) * dot(j + 1, i + 1));
  }

  // The derivatives of output (i, j) by the position.
  template <typename Dot>
  [[nodiscard]] ENCODING_HOST_DEVICE Real slope_x(int i, int j, const Dot& dot) const {
    return y.weight(0) * (dot(j, i + 1) - dot(j, i)) +
           y.weight(1) * (dot(j + 1, i + 1) - dot(j + 1, i));
  }
  template <typename Dot>
  [[nodiscard]] ENCODING_HOST_DEVICE Real slope_y(int i, int j, const Dot& dot) const {
    return x.weight(0) * (dot(j + 1, i) - dot(j, i)) +
           x.weight(1) * (dot(j + 1, i + 1) - dot(j, i + 1));
  }

  // The gradient of one dot product. grad(i, j) is that of an output, and 0 beyond the outputs.
  template <typename Grad>
  [[nodiscard]] ENCODING_HOST_DEVICE Real grad_of_dot(int row, int column, const Grad& grad) const {
    return y.weight(0) * (x.weight(0) * grad(column, row) + x.weight(1) * grad(column - 1, row)) +
           y.weight(1) *
               (x.weight(0) * grad(column, row - 1) + x.weight(1) * grad(column - 1, row - 1));
  }
};

// `first` has at least one image and one pixel. In look_up() it may have no channels, and `second`
// no pixels.
template <typename T>
struct LocalInputs {
  FeatureMap<T> first;
  FeatureMap<T> second;
  MixedView<const T, 4> coords;
  int radius = 0;

  [[nodiscard]] ENCODING_HOST_DEVICE int diameter() const { return 2 * radius + 1; }
  [[nodiscard]] ENCODING_HOST_DEVICE int window() const { return 2 * radius + 2; }

  [[nodiscard]] ENCODING_HOST_DEVICE Lookup<Compute<T>> lookup(int64_t image, int y, int x) const {
    return {start(coords.get(image, 1, y, x), second.sizes[2]),
            start(coords.get(image, 0, y, x), second.sizes[3])};
  }

 private:
  [[nodiscard]] ENCODING_HOST_DEVICE LinearTaps<Compute<T>> start(Compute<T> centre,
                                                                  int64_t size) const {
    const auto between = locate(centre, -radius - 2, static_cast<int>(size) + radius);
    return {between.cell - radius, between.fraction};
  }
};

// Results are contiguous, and any gradient may be absent.
template <typename T>
struct LocalGradients {
  View<const T, 4> of_output;
  View<T, 4> of_first;
  View<T, 4> of_second;
  MixedView<T, 4> of_coords;
};

template <typename T>
void look_up(const CpuContext& context, const LocalInputs<T>& inputs, const View<T, 4>& output);
template <typename T>
void look_up(const CudaContext& context, const LocalInputs<T>& inputs, const View<T, 4>& output);

template <typename T>
void look_up_backward(const CpuContext& context, const LocalInputs<T>& inputs,
                      const LocalGradients<T>& gradients);
template <typename T>
void look_up_backward(const CudaContext& context, const LocalInputs<T>& inputs,
                      const LocalGradients<T>& gradients);

}  // namespace encoding_ops::kernels::correlation
