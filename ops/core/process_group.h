// torch's process groups. A torch that was built without torch.distributed simply has none.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace encoding_ops::ops {

struct ProcessGroup {
  std::string name;
  int size;
  bool sums_on_host;  // as gloo does, even for CUDA tensors
  uint64_t id;        // not 0. A later group may get the same name, but never the same id.
};

std::optional<ProcessGroup> find_process_group(const std::string& name);
std::optional<ProcessGroup> default_process_group();

}  // namespace encoding_ops::ops
