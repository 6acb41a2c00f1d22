// Not tuned, since `optimize` leaves the CPU to torch's pooling. It lets the GPU's arithmetic be
// tested and sanitized without one.
#include "kernels/syncbn/max_pool.h"

namespace encoding_ops::kernels::syncbn {
namespace {

template <typename Visit>
void for_each_place(const CpuContext& context, const Places& places, const Visit& visit) {
  constexpr int64_t kGrain = 4096;
  context.parallel_for(places.count(), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) visit(places[index]);
  });
}

}  // namespace

template <typename T>
void max_pool(const CpuContext& context, const MaxPoolParams<T>& params) {
  for_each_place(context, Places(params.output, 1),
                 [&](const Places::Place& at) { pool<1>(params, at); });
}

template <typename T>
void max_pool_backward(const CpuContext& context, const MaxPoolBackwardParams<T>& params) {
  const IntDivisor by_stride(params.window.stride);
  for_each_place(context, Places(params.grad_input, 1),
                 [&](const Places::Place& at) { gather<1>(params, by_stride, at); });
}

#define INSTANTIATE(T)                                                \
  template void max_pool(const CpuContext&, const MaxPoolParams<T>&); \
  template void max_pool_backward(const CpuContext&, const MaxPoolBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::syncbn
