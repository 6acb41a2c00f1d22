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

// Cheap, because the answer may be a tenth of a second old. So no result may depend on it.
bool in_job_of_several_ranks();

}  // namespace encoding_ops::ops
