// Annotations for code that both the host compiler and nvcc compile.
#pragma once

#ifdef __CUDACC__
#define ENCODING_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ENCODING_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define ENCODING_UNROLL _Pragma("unroll")
#else
#define ENCODING_UNROLL
#endif
