// What a kernel gets from its caller besides tensors: threads or a stream, and scratch memory.
#pragma once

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
};

}  // namespace encoding_ops::kernels
