// Copies from global to shared memory that hold no register while in flight. Before sm_80 they
// are ordinary, synchronous copies.
#pragma once

#include <cstdint>

namespace encoding_ops::kernels {

// Both addresses are 16-byte aligned. With `last_use`, the L2 cache gives this data up first.
__device__ __forceinline__ void copy_async(uint4* shared, const void* global,
                                           [[maybe_unused]] bool last_use) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  if (last_use) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(global), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global)
                 : "memory");
  }
#else
  *shared = *static_cast<const uint4*>(global);
#endif
}

// Closes a group of this thread's copies. A group may be empty.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

}  // namespace encoding_ops::kernels
