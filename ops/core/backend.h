// The three backends that an operator's run() is instantiated for.
#pragma once

#include <type_traits>

#include "kernels/core/context.h"
#include "ops/core/torch_headers.h"

namespace encoding_ops::ops {

// Shapes only: run() stops after its checks and allocations.
struct Meta {};

template <typename Backend>
inline constexpr bool kComputes = !std::is_same_v<Backend, Meta>;

template <typename Op>
using SignatureOf = std::remove_pointer_t<decltype(&Op::template run<Meta>)>;

// Selects a device and owns the scratch memory of the kernels launched while it lives.
class DeviceScope {
 public:
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 protected:
  explicit DeviceScope(const Tensor& tensor) : guard_(tensor.device()) {}
  ~DeviceScope() = default;
  void fill(kernels::Context& context);

 private:
  c10::DeviceGuard guard_;
  c10::SmallVector<Tensor, 2> scratch_;
};

class Cpu : DeviceScope {
 public:
  explicit Cpu(const Tensor& tensor);
  [[nodiscard]] const kernels::CpuContext& context() const { return context_; }

 private:
  kernels::CpuContext context_;
};

// Uses the current stream of the tensor's device.
class Cuda : DeviceScope {
 public:
  explicit Cuda(const Tensor& tensor);
  [[nodiscard]] const kernels::CudaContext& context() const { return context_; }

 private:
  kernels::CudaContext context_;
};

}  // namespace encoding_ops::ops
