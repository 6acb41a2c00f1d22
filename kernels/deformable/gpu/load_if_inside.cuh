// Vector loads that leave their result undefined if `pixel` is negative, which C++ cannot say.
#pragma once

namespace encoding_ops::kernels::deformable {

__device__ __forceinline__ void load_if_inside(uint4& bits, const void* global, int pixel) {
  asm volatile(
      "{.reg .pred p; setp.ge.s32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
      : "l"(global), "r"(pixel));
}

__device__ __forceinline__ void load_if_inside(uint2& bits, const void* global, int pixel) {
  asm volatile("{.reg .pred p; setp.ge.s32 p, %3, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%2];}"
               : "=r"(bits.x), "=r"(bits.y)
               : "l"(global), "r"(pixel));
}

}  // namespace encoding_ops::kernels::deformable
