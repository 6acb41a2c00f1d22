// Not tuned, since `optimize` leaves the CPU to torch's pooling. It lets the GPU's arithmetic be
// tested and sanitized without one.
#include "kernels/syncbn/max_pool.h"

namespace encoding_ops::kernels::syncbn {
namespace {

template <typename Operation>
void run(const CpuContext& context, const Operation& operation, int64_t images) {
  const int elements = operation.image_elements();
  context.parallel_for(images, 1, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      for (int offset = 0; offset < elements; ++offset)
        operation.template compute<1>(image, offset);
    }
  });
}

}  // namespace

template <typename T>
void max_pool(const CpuContext& context, const MaxPoolParams<T>& params) {
  run(context, MaxPooling<T>(params), params.geometry.images);
}

template <typename T>
void max_pool_backward(const CpuContext& context, const MaxPoolBackwardParams<T>& params) {
  run(context, MaxPoolingGradient<T>(params), params.geometry.images);
}

#define INSTANTIATE(T)                                                \
  template void max_pool(const CpuContext&, const MaxPoolParams<T>&); \
  template void max_pool_backward(const CpuContext&, const MaxPoolBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::syncbn
