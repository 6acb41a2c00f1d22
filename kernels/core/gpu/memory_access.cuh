// Loads and stores in PTX, where their width or predication must not be left to the compiler, and
// cp.async. A cp.async holds no register while in flight; before sm_80 it is an ordinary copy.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace encoding_ops::kernels {

// A byte offset into shared memory. Unlike a pointer it takes one register.
using SharedAddress = uint32_t;

// All lanes of a warp must call this together, with the same pointer.
__device__ __forceinline__ SharedAddress shared_address(const void* shared) {
  auto address = static_cast<SharedAddress>(__cvta_generic_to_shared(shared));
  // The shuffle hides where the address comes from. Otherwise the compiler would recompute it from
  // a slow special register at each use.
  asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(address));
  return address;
}

// Value is any plain type of 2, 4, 8 or 16 bytes.
template <typename Value = uint4>
__device__ __forceinline__ Value load_shared(SharedAddress from) {
  uint4 bits;
  if constexpr (sizeof(Value) == 16) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "r"(from));
  } else if constexpr (sizeof(Value) == 8) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(bits.x), "=r"(bits.y) : "r"(from));
  } else if constexpr (sizeof(Value) == 4) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(bits.x) : "r"(from));
  } else {
    static_assert(sizeof(Value) == 2);
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits.x) : "r"(from));
  }
  Value value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

template <typename Value>
__device__ __forceinline__ void store_shared(SharedAddress to, Value value) {
  uint4 bits;
  memcpy(&bits, &value, sizeof(value));
  if constexpr (sizeof(Value) == 16) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(bits.x), "r"(bits.y),
                 "r"(bits.z), "r"(bits.w));
  } else if constexpr (sizeof(Value) == 8) {
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(to), "r"(bits.x), "r"(bits.y));
  } else if constexpr (sizeof(Value) == 4) {
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(to), "r"(bits.x));
  } else {
    static_assert(sizeof(Value) == 2);
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(to), "r"(bits.x));
  }
}

// Predicated accesses to one element of global memory. With a plain `if`, the compiler branches
// around each access and its address arithmetic. The predicate is operand %2.
#define ENCODING_PREDICATED(access) "{.reg .pred p; setp.ne.b32 p, %2, 0; @p " access ";}"

template <typename T>
__device__ __forceinline__ void load_if(bool predicate, T& value, const T* global) {
  std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t> bits = 0;
  memcpy(&bits, &value, sizeof(value));
  const int flag = predicate;
  if constexpr (sizeof(T) == 8) {
    asm volatile(ENCODING_PREDICATED("ld.global.u64 %0, [%1]")
                 : "+l"(bits)
                 : "l"(global), "r"(flag));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile(ENCODING_PREDICATED("ld.global.u32 %0, [%1]")
                 : "+r"(bits)
                 : "l"(global), "r"(flag));
  } else {
    asm volatile(ENCODING_PREDICATED("ld.global.u16 %0, [%1]")
                 : "+r"(bits)
                 : "l"(global), "r"(flag));
  }
  memcpy(&value, &bits, sizeof(value));
}

template <typename T>
__device__ __forceinline__ T load_or_zero(bool predicate, const T* global) {
  T value{};
  load_if(predicate, value, global);
  return value;
}

template <typename T>
__device__ __forceinline__ void store_if(bool predicate, T* global, T value) {
  std::conditional_t<sizeof(T) == 8, uint64_t,
                     std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>
      bits;
  memcpy(&bits, &value, sizeof(value));
  const int flag = predicate;
  if constexpr (sizeof(T) == 8) {
    asm volatile(ENCODING_PREDICATED("st.global.u64 [%1], %0")::"l"(bits), "l"(global), "r"(flag)
                 : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile(ENCODING_PREDICATED("st.global.u32 [%1], %0")::"r"(bits), "l"(global), "r"(flag)
                 : "memory");
  } else {
    asm volatile(ENCODING_PREDICATED("st.global.u16 [%1], %0")::"h"(bits), "l"(global), "r"(flag)
                 : "memory");
  }
}

#undef ENCODING_PREDICATED

// Copies 16 aligned bytes. It takes no L2 cache hint: with one, ptxas 13.0 can emit an illegal
// instruction.
__device__ __forceinline__ void cp_async(SharedAddress to, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
#else
  store_shared(to, *static_cast<const uint4*>(global));
#endif
}

// Reads only the first `bytes` of the 16, and fills the rest with zeros. It prefetches the whole
// 128-byte line into L2, for a caller that reads on from there. Needs sm_80: it has no fallback.
__device__ __forceinline__ void cp_async_zfill(SharedAddress to, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(global),
               "r"(bytes)
               : "memory");
}

// Copies one aligned value of 4 or 8 bytes, or writes zero without reading.
template <typename T>
__device__ __forceinline__ void cp_async_or_zero(bool predicate, T* shared, const T* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(
                   static_cast<SharedAddress>(__cvta_generic_to_shared(shared))),
               "l"(global), "n"(sizeof(T)), "r"(predicate ? int{sizeof(T)} : 0)
               : "memory");
#else
  *shared = load_or_zero(predicate, global);
#endif
}

// Commits this thread's copies since the last commit as one group, which may be empty.
__device__ __forceinline__ void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most kPending of this thread's groups, the newest, are still in flight.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// One 16-byte store. The compiler would split a plain one to share code with a scalar path. With
// `evict_first` it is a streaming store, whose line the L2 cache evicts before others.
__device__ __forceinline__ void store_vector(void* global, uint4 bits, bool evict_first) {
  if (evict_first) {
    __stcs(static_cast<uint4*>(global), bits);
  } else {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(bits.x), "r"(bits.y),
                 "r"(bits.z), "r"(bits.w));
  }
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

}  // namespace encoding_ops::kernels
