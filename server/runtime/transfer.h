// Between the protocol's tensors and torch's.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "protocol/tensor.h"

namespace encoding_server {

// On the CPU the result shares the memory, and keeps it alive.
inline at::Tensor to_device(const Tensor& tensor, c10::Device device) {
  const auto owner = [data = tensor.data](void* /*data*/) {};
  return at::from_blob(tensor.data.get(), tensor.shape, owner,
                       at::TensorOptions(tensor.datatype.scalar_type))
      .to(device);
}

inline Tensor to_host(std::string name, const at::Tensor& tensor) {
  const auto* const datatype =
      std::ranges::find(kDatatypes, tensor.scalar_type(), &Datatype::scalar_type);
  if (datatype == kDatatypes.end()) {
    throw Refusal(Status::kInternalError, "output '", name, "' has the dtype ",
                  tensor.scalar_type(), ", which the server cannot send");
  }
  const auto owner = std::make_shared<at::Tensor>(tensor.contiguous().cpu());
  return {std::move(name), *datatype, owner->sizes().vec(), {owner, owner->data_ptr()}};
}

}  // namespace encoding_server
