// The tensor-core instructions of sm_80 and later, one function each. fragment.cuh builds on them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/core/dtypes.h"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {

// Loads four 8x8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTransposed>
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&words)[4], SharedAddress row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
  }
}

// Stores four such matrices as the quadrants of a 16x16 one: top left, bottom left, top right,
// bottom right. Before sm_90, which added stmatrix, it uses plain stores.
template <int kPitchBytes>
__device__ __forceinline__ void stmatrix_x4(SharedAddress corner, const uint32_t (&words)[4]) {
  const int lane = lane_index();
#if __CUDA_ARCH__ >= 900
  const SharedAddress row = corner + lane % 16 * kPitchBytes + lane / 16 * 16;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
#else
  const SharedAddress first = corner + lane / 4 * kPitchBytes + lane % 4 * 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) store_shared(first + i % 2 * 8 * kPitchBytes + i / 2 * 16, words[i]);
#endif
}

// accumulator (16x8) += a (16x16) * b (16x8)
__device__ __forceinline__ void mma_bfloat16(float* accumulator, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// The same for either 16-bit type.
template <typename T>
__device__ __forceinline__ void mma_16_bit(float* accumulator, uint4 a, uint2 b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    mma_bfloat16(accumulator, a, b);
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  }
}

// accumulator (16x8) += a (16x8) * b (8x8). The low 13 bits of each operand are ignored.
__device__ __forceinline__ void mma_tf32(float* accumulator, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Rounds to nearest, ties away from zero. The asm is volatile so that it is not hoisted out of a
// loop, where both parts of a loop-invariant operand would then occupy registers.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm volatile("add.u32 %0, %1, 0x1000;" : "=r"(bits) : "r"(__float_as_uint(value)));
  return bits & 0xffffe000U;
}

// The low part that goes with an unrounded float: what mma_tf32 truncates from it. The asm is
// volatile for the same reason.
__device__ __forceinline__ uint32_t tf32_low_part(uint32_t bits) {
  uint32_t high_bits;
  asm volatile("and.b32 %0, %1, 0xffffe000;" : "=r"(high_bits) : "r"(bits));
  return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high_bits));
}
__device__ __forceinline__ uint2 tf32_low_part(uint2 b) {
  return {tf32_low_part(b.x), tf32_low_part(b.y)};
}
__device__ __forceinline__ uint4 tf32_low_part(uint4 a) {
  return {tf32_low_part(a.x), tf32_low_part(a.y), tf32_low_part(a.z), tf32_low_part(a.w)};
}

// One lane's registers of an MMA operand: uint4 for A, uint2 for B. Floats are split into a high
// and a low TF32 part, for 3xTF32. 16-bit values have only the high part.
template <typename T, typename Words>
struct Operand {
  Words leading;  // the high part
  Words rest;     // the low part

  Operand() = default;
  __device__ __forceinline__ Operand(Words words) : leading(words) {
    if constexpr (std::is_same_v<T, float>) {
      constexpr int kCount = sizeof(Words) / sizeof(float);
      float high_parts[kCount];
      float low_parts[kCount];
      memcpy(low_parts, &words, sizeof(words));
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        high_parts[i] = __uint_as_float((__float_as_uint(low_parts[i]) + 0x1000) & 0xffffe000U);
        low_parts[i] -= high_parts[i];
      }
      memcpy(&leading, high_parts, sizeof(words));
      memcpy(&rest, low_parts, sizeof(words));
    }
  }
};

// accumulator (16x8) += a[0] * b[0] + a[1] * b[1] + ...
// A product takes one MMA for 16-bit operands and three for floats (3xTF32, small terms first). If
// only B is 16-bit, pass it widened: it is exact in TF32, so two MMAs suffice.
template <typename A, typename B, int kCount>
__device__ __forceinline__ void mma_accumulate(float* accumulator,
                                               const Operand<A, uint4> (&a)[kCount],
                                               const Operand<B, uint2> (&b)[kCount]) {
  if constexpr (sizeof(A) == 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) mma_16_bit<A>(accumulator, a[i].leading, b[i].leading);
  } else {
    // Tensor cores truncate when they accumulate, which would bias a long sum. So they start from
    // zero, and ordinary additions carry the running total.
    float products[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      mma_tf32(products, a[i].rest, b[i].leading);
      if constexpr (sizeof(B) == 4) mma_tf32(products, a[i].leading, b[i].rest);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) mma_tf32(products, a[i].leading, b[i].leading);
#pragma unroll
    for (int i = 0; i < 4; ++i) accumulator[i] += products[i];
  }
}

}  // namespace encoding_ops::kernels
