// Annotations for code that both the host compiler and nvcc compile.
#pragma once

#ifdef __CUDACC__
#define ENCODING_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ENCODING_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define ENCODING_UNROLL _Pragma("unroll")
#define ENCODING_PRAGMA(text) _Pragma(#text)
#define ENCODING_UNROLL_BY(count) ENCODING_PRAGMA(unroll count)
#else
#define ENCODING_UNROLL
#define ENCODING_UNROLL_BY(count)
#endif
