// What a model takes and returns, as far as its file tells.
#pragma once

#include <map>

#include "protocol/tensor.h"

namespace encoding_server {

// The size is `scale * symbol + offset`, which with no symbol is fixed.
struct Dimension {
  std::string symbol;
  int64_t scale = 0;
  int64_t offset = 0;
  int64_t least = 0;
  int64_t most = 0;
};

struct TensorSpec {
  std::string name;
  bool is_optional = false;
  bool is_list = false;  // of any number of tensors
  std::string datatype;  // empty for a script, whose dimensions are unknown too
  std::vector<Dimension> dimensions;

  // With -1 for a size that varies, and [-1] if even the rank is unknown.
  [[nodiscard]] Shape shape() const;
};

// Relations that compiled code relies on: each one's text, and its symbols, numbers and binary
// operators in postfix order.
using Guards = std::map<std::string, std::vector<std::string>>;

struct Signature {
  std::string platform;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;  // empty if they are known only after a run
  Guards guards;
};

// Numbered inputs and outputs are named as in Triton's libtorch backend.
inline std::string output_name(size_t position) { return concat("OUTPUT__", position); }

std::string names_of(const auto& items) {
  std::string names;
  for (const auto& item : items) names += concat(names.empty() ? "'" : ", '", item.name, "'");
  return names.empty() ? "none" : names;
}

// For each input of the signature: its tensor, a list's tensors, or none if it was left out.
using Arguments = std::vector<std::vector<const Tensor*>>;

// Matches the inputs by name or number, and checks them. Throws a Refusal.
Arguments bind_inputs(const Signature& signature, const std::vector<Tensor>& inputs);

}  // namespace encoding_server
