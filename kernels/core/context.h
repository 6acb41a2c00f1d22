// What a kernel gets from its caller besides tensors: threads or a stream, and scratch memory.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <functional>

struct CUstream_st;

namespace encoding_ops::kernels {

struct Context {
  // Uninitialised memory on the kernel's device. It lives as long as the context, and on CUDA
  // until the work queued on the stream by then has finished.
  std::function<void*(size_t bytes)> allocate;
  // The results must repeat bit for bit.
  bool deterministic = false;
  // Take the paths meant for the oldest supported hardware, so that tests can reach them.
  bool portable = false;

  template <typename T>
  [[nodiscard]] T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(sizeof(T) * static_cast<size_t>(count)));
  }
};

struct CpuContext : Context {
  using Range = std::function<void(int64_t begin, int64_t end)>;
  // Covers [0, count) with calls of `body`, on several threads if count exceeds `grain`.
  void (*parallel_for)(int64_t count, int64_t grain, const Range& body) = nullptr;
};

struct CudaContext : Context {
  int device = 0;
  CUstream_st* stream = nullptr;
  // A block gets no more shared memory than this, so that tests can take a smaller GPU's paths.
  int max_shared_bytes = INT_MAX;
  // Whether kernels of other streams, such as NCCL's, are expected to hold a part of the GPU.
  bool (*shares_gpu)() = [] { return false; };
};

}  // namespace encoding_ops::kernels
