#include "kernels/correlation/channelnorm.h"

namespace encoding_ops::kernels::correlation {
namespace {

// Calls visit(image, pixel, norm).
template <typename T, typename Visit>
void for_each_norm(const CpuContext& context, const View<const T, 3>& input,
                   const Norm<Compute<T>>& norm, const Visit& visit) {
  const int64_t pixels = input.sizes[2];
  context.parallel_for(input.sizes[0] * pixels, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      Compute<T> sum = 0;
      for (int64_t c = 0; c < input.sizes[1]; ++c) {
        sum += norm.term(widen(input(n / pixels, c, n % pixels)));
      }
      visit(n / pixels, n % pixels, norm.of_sum(sum));
    }
  });
}

}  // namespace

template <typename T>
void channel_norm(const CpuContext& context, const NormParams<T>& params) {
  const Norm<Compute<T>> norm{static_cast<Compute<T>>(params.degree)};
  for_each_norm(context, params.input, norm, [&](int64_t image, int64_t pixel, Compute<T> value) {
    params.output(image, pixel) = narrow<T>(value);
  });
}

template <typename T>
void channel_norm_backward(const CpuContext& context, const NormBackwardParams<T>& params) {
  const Norm<Compute<T>> norm{static_cast<Compute<T>>(params.degree)};
  for_each_norm(context, params.input, norm, [&](int64_t image, int64_t pixel, Compute<T> value) {
    for (int64_t c = 0; c < params.input.sizes[1]; ++c) {
      params.grad_input(image, c, pixel) =
          narrow<T>(widen(params.grad_output(image, pixel)) *
                    norm.slope(widen(params.input(image, c, pixel)), value));
    }
  });
}

#define INSTANTIATE(T)                                                 \
  template void channel_norm(const CpuContext&, const NormParams<T>&); \
  template void channel_norm_backward(const CpuContext&, const NormBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
