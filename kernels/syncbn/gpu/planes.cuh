// Maps a planar tensor in the order of its memory, which is the fastest. Each thread works out its
// own coefficients, so this suits a pass (sweep.h) that sums nothing and prepares little.
#pragma once

#include <limits>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/syncbn/gpu/walk.h"

namespace encoding_ops::kernels::syncbn {

template <typename Pass>
__global__ void planes_kernel(const Pass pass, const IntDivisor by_length,
                              const IntDivisor by_channels, unsigned slots) {
  using Pack = ThreadVector<typename Pass::Element>;
  const unsigned slot = blockIdx.x * blockDim.x + threadIdx.x;
  if (slot >= slots) return;
  const uint4 bits = reinterpret_cast<const uint4*>(pass.inputs[0])[slot];

  const auto of_plane = [&](int plane) {
    auto c = pass.load(by_channels.divide(plane).remainder);
    pass.prepare(c);
    return c;
  };
  const auto [plane, position] = by_length.divide(slot * Pack::kLanes);
  const auto own = of_plane(plane);
  Coefficients<Pack> c = spread_over_lanes<Pack>(&own, 0);
  if (const int own_lanes = by_length.divisor() - position; own_lanes < Pack::kLanes) {
    c.zip(of_plane(plane + 1), [&](Pack& field, auto next) {
      field = Pack::generate([&](int i) { return i < own_lanes ? field.get(i) : next; });
    });
  }
  const Pack in = Pack::unpack(bits);
  Pack out;
  pass.map(c, &in, &out);
  store_vector(pass.outputs[0] + slot * Pack::kLanes, out.pack(), /*evict_first=*/false);
}

// Returns false, having queued nothing, if the tensors do not suit this kernel.
template <typename Pass>
bool map_planes(const CudaContext& context, const Pass& pass) {
  static_assert(Pass::kInputs == 1 && Pass::kSummedInputs == 0 && Pass::kOutputs == 1);
  constexpr int kLanes = ThreadVector<typename Pass::Element>::kLanes;
  constexpr int kThreads = 256;
  const Geometry& geometry = pass.geometry;
  const int64_t elements = geometry.elements();
  if (geometry.length < kLanes || elements == 0 || elements % kLanes != 0 ||
      elements > std::numeric_limits<int>::max() || !pass.aligned_to(kSlotBytes)) {
    return false;
  }
  const LaunchShape shape{.blocks = ceil_div(elements / kLanes, kThreads), .threads = kThreads};
  return launch(context, planes_kernel<Pass>, shape, pass, IntDivisor(geometry.length),
                IntDivisor(geometry.channels), elements / kLanes);
}

}  // namespace encoding_ops::kernels::syncbn
