#include <vector>

#include "kernels/correlation/correlation.h"

namespace encoding_ops::kernels::correlation {
namespace {

// Calls visit(pixel of the first map, pixel of the second) for each product in one output.
template <typename Visit>
void for_each_product(const Geometry& geometry, int64_t u, int64_t v, int64_t output,
                      const Visit& visit) {
  const auto& [y, x, scale] = geometry;
  for (int64_t i = 0; i < y.kernel; ++i) {
    const int64_t y1 = y.pixel(output / x.outputs, i);
    const int64_t y2 = y1 + y.displacement(u);
    if (std::min(y1, y2) < 0 || std::max(y1, y2) >= y.size) continue;
    for (int64_t j = 0; j < x.kernel; ++j) {
      const int64_t x1 = x.pixel(output % x.outputs, j);
      const int64_t x2 = x1 + x.displacement(v);
      if (std::min(x1, x2) < 0 || std::max(x1, x2) >= x.size) continue;
      visit(y1 * x.size + x1, y2 * x.size + x2);
    }
  }
}

}  // namespace

template <typename T>
void correlate(const CpuContext& context, const ForwardParams<T>& params) {
  const Geometry& g = params.geometry;
  const int64_t patch = g.y.patch * g.x.patch;
  const int64_t outputs = g.y.outputs * g.x.outputs;
  context.parallel_for(params.first.sizes[0] * patch, 1, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin * outputs; n < end * outputs; ++n) {
      const int64_t image = n / outputs / patch;
      const int64_t d = n / outputs % patch;
      Compute<T> sum = 0;
      for_each_product(g, d / g.x.patch, d % g.x.patch, n % outputs, [&](int64_t a, int64_t b) {
        for (int64_t c = 0; c < params.first.sizes[1]; ++c) {
          sum += widen(params.first(image, c, 0, a)) * widen(params.second(image, c, 0, b));
        }
      });
      params.output.data[n] = narrow<T>(sum * static_cast<Compute<T>>(g.scale));
    }
  });
}

template <typename T>
void correlate_backward(const CpuContext& context, const BackwardParams<T>& params) {
  const Geometry& g = params.geometry;
  const int64_t channels = params.first.sizes[1];
  const int64_t pixels = g.y.size * g.x.size;
  const auto scale = static_cast<Compute<T>>(g.scale);
  context.parallel_for(params.first.sizes[0] * channels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t image = plane / channels;
      const int64_t c = plane % channels;
      std::vector<Compute<T>> first(pixels);
      std::vector<Compute<T>> second(pixels);
      for (int64_t d = 0; d < g.y.patch * g.x.patch; ++d) {
        const int64_t u = d / g.x.patch;
        const int64_t v = d % g.x.patch;
        for (int64_t n = 0; n < g.y.outputs * g.x.outputs; ++n) {
          const auto grad =
              widen(params.grad_output(image, u, v, n / g.x.outputs, n % g.x.outputs));
          for_each_product(g, u, v, n, [&](int64_t a, int64_t b) {
            first[a] += grad * widen(params.second(image, c, 0, b));
            second[b] += grad * widen(params.first(image, c, 0, a));
          });
        }
      }
      for (int64_t i = 0; i < pixels; ++i) {
        if (params.grad_first) params.grad_first(image, c, 0, i) = narrow<T>(first[i] * scale);
        if (params.grad_second) params.grad_second(image, c, 0, i) = narrow<T>(second[i] * scale);
      }
    }
  });
}

#define INSTANTIATE(T)                                                 \
  template void correlate(const CpuContext&, const ForwardParams<T>&); \
  template void correlate_backward(const CpuContext&, const BackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
