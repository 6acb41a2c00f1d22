// Between the protocol's tensors and torch's.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "runtime/model.h"

namespace encoding_server {

// A copy on the CPU too: it is aligned, and the model may write to it.
inline at::Tensor to_device(const Tensor& tensor, c10::Device device) {
  const auto bytes = static_cast<int64_t>(tensor.byte_count());
  const at::Tensor source = at::from_blob(const_cast<void*>(tensor.data.get()), {bytes}, at::kByte);
  return source.to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true)
      .view(tensor.datatype.scalar_type)
      .view(tensor.shape);
}

// The names, datatypes and shapes, with no data.
inline std::vector<Tensor> describe(const std::vector<Output>& outputs) {
  std::vector<Tensor> tensors;
  for (const auto& [name, value] : outputs) {
    const auto* const datatype =
        std::ranges::find(kDatatypes, value.scalar_type(), &Datatype::scalar_type);
    require(datatype != kDatatypes.end(), Status::kInternalError, "output '", name,
            "' has the dtype ", value.scalar_type(), ", which the server cannot send");
    tensors.push_back({name, *datatype, value.sizes().vec()});
  }
  return tensors;
}

// Always a copy, since even a contiguous tensor's memory may not hold its values: torch negates
// lazily.
inline std::shared_ptr<const void> to_host(const at::Tensor& tensor) {
  const auto owner =
      std::make_shared<at::Tensor>(at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor));
  return {owner, owner->const_data_ptr()};
}

}  // namespace encoding_server
