// The scatter of scatter.cuh as a gather, which gives the same bits on every run. These are its
// terms; ordered_gather.cuh has the kernels. A thread owns up to four packs of a target pixel's
// channels, and recomputes the weight of each source that reaches it.
#pragma once

#include "kernels/interpolation/gpu/ordered_gather.cuh"
#include "kernels/interpolation/gpu/stencils.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// The total weight of the taps of `source` that lie in `preimage`.
template <typename Stencil>
__device__ __forceinline__ auto weight_between(const Stencil& stencil, int image, Point source,
                                               Rectangle preimage) {
  using Real = typename Stencil::Real;
  const auto landing = stencil.land(source, stencil.flow.load(image, source), true);
  const Point first = preimage.first - window_origin(stencil, landing);
  const Point last = preimage.last - window_origin(stencil, landing);
  Real sum = 0;
#pragma unroll 1
  for (int j = max(first.y, 0); j <= min(last.y, stencil.side() - 1); ++j) {
#pragma unroll 1
    for (int i = max(first.x, 0); i <= min(last.x, stencil.side() - 1); ++i) {
      Real weights[Stencil::kSide][Stencil::kSide] = {};
      const Panel tap{{j, i}, {1, 1}};
      stencil.load_weights(image, source, tap, weights);
      stencil.finish_weights(image, landing, tap, weights);
      sum += weights[0][0];
    }
  }
  return sum;
}

// Bilinear weights are separable, so they need no loop.
template <typename Real>
__device__ __forceinline__ Real weight_between(const BilinearStencil<Real>& stencil, int image,
                                               Point source, Rectangle preimage) {
  const auto landing = stencil.flow.land(image, source, true);
  const auto along = [](const LinearTaps<Real>& taps, int first, int last) {
    return (taps.cell >= first ? taps.weight(0) : 0) + (taps.cell < last ? taps.weight(1) : 0);
  };
  return along(landing.y, preimage.first.y, preimage.last.y) *
         along(landing.x, preimage.first.x, preimage.last.x);
}

template <typename Stencil, typename T, int kPacks>
struct StencilTerms {
  using Real = Compute<T>;
  static constexpr int kVecSize = kPackSize<T>;
  static constexpr int kChannels = kPacks * kVecSize;

  Stencil stencil;
  PackMap<const T, false> values;  // if absent, one channel of ones, which sums the weights
  PackMap<T, false> result;

  __device__ __forceinline__ void add(Real (&sums)[kChannels], const TileThread& target,
                                      Point source) const {
    add_pixel(sums, target, source, [&] {
      return weight_between(stencil, target.image, source, clamp_preimage(stencil, target.pixel));
    });
  }

  __device__ __forceinline__ void finish(Real (&sums)[kChannels], const TileThread& target) const {
    if (Stencil::kCopiesInactive &&
        !stencil.land(target.pixel, stencil.flow.load(target.image, target.pixel), true).is_active)
      add_pixel(sums, target, target.pixel, [] { return Real{1}; });
    T* const to = result.address(target.image, target.first_channel, target.pixel);
    for_each_pack(target, [&](int n, int remaining) {
      ChannelPack<Real> pack;
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) pack.at[i] = sums[n * kVecSize + i];
      result.store(result.after_packs(to, n), remaining, pack);
    });
  }

 private:
  // Calls visit(n, the channels that remain from there) for each of the thread's packs.
  template <typename Visit>
  __device__ __forceinline__ static void for_each_pack(const TileThread& target,
                                                       const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kPacks; ++n) {
      const int remaining = target.end_channel - target.first_channel - n * kVecSize;
      if (n > 0 && remaining <= 0) break;
      visit(n, remaining);
    }
  }

  // The values' loads are issued before weigh() waits for the flow's.
  template <typename Weigh>
  __device__ __forceinline__ void add_pixel(Real (&sums)[kChannels], const TileThread& target,
                                            Point source, const Weigh& weigh) const {
    const T* const from = values.address(target.image, target.first_channel, source);
    ChannelPack<T> packs[kPacks];
    for_each_pack(target, [&](int n, int remaining) {
      packs[n] = values.load(values.after_packs(from, n), remaining, static_cast<bool>(values));
    });
    const Real weight = weigh();
    if (!values) {
      sums[0] += weight;
      return;
    }
    for_each_pack(target, [&](int n, int /*remaining*/) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) sums[n * kVecSize + i] += weight * widen(packs[n].at[i]);
    });
  }
};

// The total weight that lands on each pixel.
template <typename Stencil, typename Real>
void sum_weights(const CudaContext& context, const Stencil& stencil, const InverseIndex& index,
                 const View<Real, 4>& result) {
  ordered_gather(context, index,
                 StencilTerms<Stencil, Real, 1>{stencil, View<const Real, 4>{}, result}, 1);
}

template <typename Stencil, typename T>
void deterministic_scatter(const CudaContext& context, const Stencil& stencil,
                           const InverseIndex& index, const View<const T, 4>& values,
                           const View<T, 4>& result) {
  const int64_t channels = result.sizes[1];
  // An RGB image needs only one pack, which raises the occupancy.
  if constexpr (std::is_same_v<T, float>) {
    if (channels <= kPackSize<T>)
      return ordered_gather(context, index, StencilTerms<Stencil, T, 1>{stencil, values, result},
                            channels);
  }
  const int lanes = interleaved_lanes(result, /*channels_per_lane=*/8);
  ordered_gather(context, index,
                 StencilTerms<Stencil, T, 4>{stencil, {values, lanes}, {result, lanes}}, channels,
                 lanes);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
