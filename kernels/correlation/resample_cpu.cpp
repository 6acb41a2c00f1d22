#include <vector>

#include "kernels/correlation/resample.h"

namespace encoding_ops::kernels::correlation {
namespace {

// Calls visit(y, x, weight, its slope along y, its slope along x) for each read of one output.
template <typename T, typename Visit>
void for_each_read(const ResampleInputs<T>& in, int64_t image, int y, int x, const Visit& visit) {
  using Real = Compute<T>;
  const auto height = static_cast<int>(in.input.sizes[2]);
  const auto width = static_cast<int>(in.input.sizes[3]);
  const auto rows = Taps<Real>::at(y, in.flow.get(image, 1, y, x), height);
  const auto columns = Taps<Real>::at(x, in.flow.get(image, 0, y, x), width);
  if (!in.bilinear) return visit(rows.nearest(), columns.nearest(), 1, 0, 0);
  for (int tap = 0; tap < 4; ++tap) {
    const Real down = rows.weight(tap / 2);
    const Real across = columns.weight(tap % 2);
    for (int i = 0; i < in.kernel_size; ++i) {
      for (int j = 0; j < in.kernel_size; ++j) {
        visit(std::min(rows.index[tap / 2] + i, height - 1),
              std::min(columns.index[tap % 2] + j, width - 1), down * across,
              tap / 2 == 0 ? -across : across, tap % 2 == 0 ? -down : down);
      }
    }
  }
}

}  // namespace

template <typename T>
void resample(const CpuContext& context, const ResampleInputs<T>& in, const View<T, 4>& output) {
  using Real = Compute<T>;
  const auto& sizes = in.input.sizes;
  context.parallel_for(sizes[0] * sizes[1], 1, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t image = plane / sizes[1];
      const int64_t c = plane % sizes[1];
      for (int y = 0; y < sizes[2]; ++y) {
        for (int x = 0; x < sizes[3]; ++x) {
          Real sum = 0;
          for_each_read(in, image, y, x, [&](int row, int column, Real weight, Real, Real) {
            sum += weight * widen(in.input(image, c, row, column));
          });
          output(image, c, y, x) = narrow<T>(sum);
        }
      }
    }
  });
}

template <typename T>
void resample_backward(const CpuContext& context, const ResampleInputs<T>& in,
                       const ResampleGradients<T>& gradients) {
  using Real = Compute<T>;
  const auto& sizes = in.input.sizes;
  const int64_t pixels = sizes[2] * sizes[3];
  context.parallel_for(sizes[0], 1, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      std::vector<Real> sums(sizes[1] * pixels);
      for (int y = 0; y < sizes[2]; ++y) {
        for (int x = 0; x < sizes[3]; ++x) {
          Real along_x = 0;
          Real along_y = 0;
          for_each_read(in, image, y, x, [&](int row, int column, Real weight, Real dy, Real dx) {
            for (int64_t c = 0; c < sizes[1]; ++c) {
              const Real grad = widen(gradients.of_output(image, c, y, x));
              sums[c * pixels + row * sizes[3] + column] += weight * grad;
              along_x += dx * grad * widen(in.input(image, c, row, column));
              along_y += dy * grad * widen(in.input(image, c, row, column));
            }
          });
          gradients.of_flow.set(in.bilinear ? along_x : 0, image, 0, y, x);
          gradients.of_flow.set(in.bilinear ? along_y : 0, image, 1, y, x);
        }
      }
      for (int64_t i = 0; i < sizes[1] * pixels && gradients.of_input; ++i) {
        gradients.of_input(image, i / pixels, 0, i % pixels) = narrow<T>(sums[i]);
      }
    }
  });
}

#define INSTANTIATE(T)                                                                    \
  template void resample(const CpuContext&, const ResampleInputs<T>&, const View<T, 4>&); \
  template void resample_backward(const CpuContext&, const ResampleInputs<T>&,            \
                                  const ResampleGradients<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
