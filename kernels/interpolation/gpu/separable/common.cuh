// What the kernels of `separable_conv` share. They are compute-bound, so all use register tiling: a
// thread keeps a *panel* of 13 taps in registers, and each value that it reads from shared memory
// feeds several multiply-adds.
#pragma once

#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/core/gpu/tiles.cuh"
#include "kernels/core/unrolled.h"
#include "kernels/interpolation/separable.h"

namespace encoding_ops::kernels::interpolation::gpu {

// Four panels cover SepConv's 51 taps, and a much larger one would not fit in registers.
inline constexpr int kPanelTaps = 13;
inline constexpr int kChannelsPerPass = 3;  // an RGB image takes one pass

// Calls run(has), where has(tap) says whether a panel of `taps` taps includes that one. A panel
// that lacks at most one tap gets its own copy of the code, with only the last tap predicated.
// Giving a missing tap weight zero would not do: it would spread a NaN from outside the window.
template <typename Run>
__device__ __forceinline__ void with_tap_predicate(int taps, const Run& run) {
  if (taps >= kPanelTaps - 1) {
    run([taps](int tap) { return tap < kPanelTaps - 1 || tap < taps; });
  } else {
    run([taps](int tap) { return tap < taps; });
  }
}

// Copies one element, or zero if `predicate` is false. It uses cp.async unless the element must be
// widened, so call wait_for_copies() before reading it.
template <typename Real, typename T>
__device__ __forceinline__ void copy_to_shared(bool predicate, Real* shared, const T* global) {
  if constexpr (std::is_same_v<Real, T>) {
    cp_async_or_zero(predicate, shared, global);
  } else {
    *shared = widen(load_or_zero(predicate, global));
  }
}

__device__ __forceinline__ void wait_for_copies() {
  cp_async_commit();
  cp_async_wait<0>();
}

}  // namespace encoding_ops::kernels::interpolation::gpu
