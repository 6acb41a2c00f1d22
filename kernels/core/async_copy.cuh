// Copies from global to shared memory that hold no register while in flight. Before sm_80 they
// are ordinary, synchronous copies.
#pragma once

#include <cstdint>

namespace encoding_ops::kernels {

// A byte offset into shared memory. Unlike a pointer it takes one register.
using SharedAddress = uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* shared) {
  auto address = static_cast<SharedAddress>(__cvta_generic_to_shared(shared));
  // Opaque, or the compiler derives it from a slow special register at each use.
  asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(address));
  return address;
}

__device__ __forceinline__ uint4 load_shared(SharedAddress from) {
  uint4 bits;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "r"(from));
  return bits;
}

__device__ __forceinline__ void store_shared(SharedAddress to, uint4 bits) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(bits.x), "r"(bits.y),
               "r"(bits.z), "r"(bits.w));
}

// Copies 16 aligned bytes. With `last_use`, the L2 cache gives this data up first.
__device__ __forceinline__ void copy_async(SharedAddress to, const void* global,
                                           [[maybe_unused]] bool last_use) {
#if __CUDA_ARCH__ >= 800
  if (last_use) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(global), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  }
#else
  store_shared(to, *static_cast<const uint4*>(global));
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
