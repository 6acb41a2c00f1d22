// Maps an NCHW tensor with one thread per vector. Going through memory in order is faster than
// going channel by channel, as sweep.cuh does.
//
// There is no shared memory and no barrier: each thread computes the coefficients of the one or two
// channels in its vector. So it suits only a pass (sweep.h) that sums nothing and has a cheap
// prepare().
#pragma once

#include <limits>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/gpu/vectors.h"
#include "kernels/syncbn/sweep.h"

namespace encoding_ops::kernels::syncbn {

template <typename Pass>
__global__ void elementwise_kernel(const Pass pass, const IntDivisor by_length,
                                   const IntDivisor by_channels, unsigned num_vectors) {
  using Vec = ThreadVector<typename Pass::Element>;
  const unsigned vector = blockIdx.x * blockDim.x + threadIdx.x;
  if (vector >= num_vectors) return;
  const uint4 bits = reinterpret_cast<const uint4*>(pass.inputs[0])[vector];

  const auto coefficients_of = [&](int row) {
    auto c = pass.load(by_channels.divide(row).remainder);
    pass.prepare(c);
    return c;
  };
  const auto [row, position] = by_length.divide(vector * Vec::kLanes);
  const auto own = coefficients_of(row);
  Coefficients<Vec> c = vectorize<Vec>(&own, 0);
  if (const int own_elements = by_length.divisor() - position; own_elements < Vec::kLanes) {
    c.zip(coefficients_of(row + 1), [&](Vec& field, auto next) {
      field = Vec::generate([&](int i) { return i < own_elements ? field.get(i) : next; });
    });
  }
  const Vec in = Vec::unpack(bits);
  Vec out;
  pass.map(c, &in, &out);
  store_vector(pass.outputs[0] + vector * Vec::kLanes, out.pack(), /*evict_first=*/false);
}

// Returns false, having queued nothing, if the tensors do not suit this kernel.
template <typename Pass>
bool try_map_elementwise(const CudaContext& context, const Pass& pass) {
  static_assert(Pass::kInputs == 1 && Pass::kSummedInputs == 0 && Pass::kOutputs == 1);
  constexpr int kVecSize = ThreadVector<typename Pass::Element>::kLanes;
  constexpr int kThreads = 256;
  const Geometry& geometry = pass.geometry;
  const int64_t elements = geometry.elements();
  if (geometry.length < kVecSize || elements == 0 || elements % kVecSize != 0 ||
      elements > std::numeric_limits<int>::max() || !pass.aligned_to(kVectorBytes)) {
    return false;
  }
  const LaunchShape shape{.blocks = ceil_div(elements / kVecSize, kThreads), .threads = kThreads};
  return launch(context, elementwise_kernel<Pass>, shape, pass, IntDivisor(geometry.length),
                IntDivisor(geometry.channels), elements / kVecSize);
}

}  // namespace encoding_ops::kernels::syncbn
