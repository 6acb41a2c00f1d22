// What the kernels of `separable_conv` share. Arithmetic bounds them, so each keeps a *panel* of
// one filter's taps in registers, and uses every value that it reads from shared memory several
// times.
#pragma once

#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/core/gpu/tiles.cuh"
#include "kernels/core/unrolled.h"
#include "kernels/interpolation/separable.h"

namespace encoding_ops::kernels::interpolation::gpu {

// Four of them hold SepConv's 51 taps, and registers would not hold much more.
inline constexpr int kPanelTaps = 13;
inline constexpr int kChannelsPerPass = 3;  // channels at a time

// Calls run(has(tap)), and compiles it a second time for a panel that lacks one tap at most. A tap
// that is missing cannot just have weight zero, which would spread a NaN from outside the window.
template <typename Run>
__device__ __forceinline__ void with_tap_predicate(int taps, const Run& run) {
  if (taps >= kPanelTaps - 1) {
    run([taps](int tap) { return tap < kPanelTaps - 1 || tap < taps; });
  } else {
    run([taps](int tap) { return tap < taps; });
  }
}

// The value, or zero, is there after finish_staging().
template <typename Real, typename T>
__device__ __forceinline__ void copy_to_shared(bool wanted, Real* shared, const T* global) {
  if constexpr (std::is_same_v<Real, T>) {
    cp_async_or_zero(wanted, shared, global);
  } else {
    *shared = widen(load_or_zero(wanted, global));
  }
}

__device__ __forceinline__ void wait_for_copies() {
  cp_async_commit();
  cp_async_wait<0>();
}

}  // namespace encoding_ops::kernels::interpolation::gpu
