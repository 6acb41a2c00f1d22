#include <vector>

#include "kernels/correlation/local.h"

namespace encoding_ops::kernels::correlation {
namespace {

// Calls visit(row, column, y, x) for each pixel of a window that is inside the frame.
template <typename T, typename Visit>
void for_each_inside(const LocalInputs<T>& in, const Lookup<Compute<T>>& at, const Visit& visit) {
  for (int row = 0; row < in.window(); ++row) {
    for (int column = 0; column < in.window(); ++column) {
      const int y = at.y.cell + row;
      const int x = at.x.cell + column;
      if (y >= 0 && y < in.second.sizes[2] && x >= 0 && x < in.second.sizes[3]) {
        visit(row, column, y, x);
      }
    }
  }
}

// Calls visit(y, x, lookup, dot) for each pixel of an image.
template <typename T, typename Visit>
void for_each_window(const LocalInputs<T>& in, int64_t image, const Visit& visit) {
  std::vector<Compute<T>> dots;
  for (int y = 0; y < in.first.sizes[2]; ++y) {
    for (int x = 0; x < in.first.sizes[3]; ++x) {
      const auto at = in.lookup(image, y, x);
      dots.assign(in.window() * in.window(), 0);
      for_each_inside(in, at, [&](int row, int column, int y2, int x2) {
        for (int64_t c = 0; c < in.first.sizes[1]; ++c) {
          dots[row * in.window() + column] +=
              widen(in.first(image, c, y, x)) * widen(in.second(image, c, y2, x2));
        }
      });
      visit(y, x, at, [&](int row, int column) { return dots[row * in.window() + column]; });
    }
  }
}

}  // namespace

template <typename T>
void look_up(const CpuContext& context, const LocalInputs<T>& in, const View<T, 4>& output) {
  const int d = in.diameter();
  context.parallel_for(in.first.sizes[0], 1, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      for_each_window(in, image, [&](int y, int x, const auto& at, const auto& dot) {
        for (int n = 0; n < d * d; ++n) {
          output(image, n, y, x) = narrow<T>(at.blend(n / d, n % d, dot));
        }
      });
    }
  });
}

template <typename T>
void look_up_backward(const CpuContext& context, const LocalInputs<T>& in,
                      const LocalGradients<T>& gradients) {
  using Real = Compute<T>;
  const int d = in.diameter();
  const int64_t channels = in.first.sizes[1];
  const int64_t width = in.second.sizes[3];
  const int64_t pixels = in.second.sizes[2] * width;
  context.parallel_for(in.first.sizes[0], 1, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      std::vector<Real> second(channels * pixels);
      for_each_window(in, image, [&](int y, int x, const auto& at, const auto& dot) {
        const auto grad = [&](int i, int j) -> Real {
          if (i < 0 || j < 0 || i >= d || j >= d) return 0;
          return widen(gradients.of_output(image, i * d + j, y, x));
        };
        std::vector<Real> first(channels);
        for_each_inside(in, at, [&](int row, int column, int y2, int x2) {
          const Real weight = at.grad_of_dot(row, column, grad);
          for (int64_t c = 0; c < channels; ++c) {
            first[c] += weight * widen(in.second(image, c, y2, x2));
            second[c * pixels + y2 * width + x2] += weight * widen(in.first(image, c, y, x));
          }
        });
        for (int64_t c = 0; c < channels && gradients.of_first; ++c) {
          gradients.of_first(image, c, y, x) = narrow<T>(first[c]);
        }
        Real along_x = 0;
        Real along_y = 0;
        for (int n = 0; n < d * d; ++n) {
          along_x += grad(n / d, n % d) * at.slope_x(n / d, n % d, dot);
          along_y += grad(n / d, n % d) * at.slope_y(n / d, n % d, dot);
        }
        gradients.of_coords.set(along_x, image, 0, y, x);
        gradients.of_coords.set(along_y, image, 1, y, x);
      });
      for (int64_t i = 0; i < channels * pixels && gradients.of_second; ++i) {
        gradients.of_second(image, 0, 0, i) = narrow<T>(second[i]);
      }
    }
  });
}

#define INSTANTIATE(T)                                                                \
  template void look_up(const CpuContext&, const LocalInputs<T>&, const View<T, 4>&); \
  template void look_up_backward(const CpuContext&, const LocalInputs<T>&,            \
                                 const LocalGradients<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
