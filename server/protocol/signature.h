// What a model takes and returns, as far as its file tells.
#pragma once

#include <optional>
#include <string>
#include <vector>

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
  std::string datatype;  // empty if unknown
  std::optional<std::vector<Dimension>> dimensions;

  static TensorSpec named(std::string name) { return {std::move(name), false, {}, {}}; }

  // With -1 for a size that varies, and [-1] if even the rank is unknown.
  [[nodiscard]] Shape shape() const;
};

struct Signature {
  std::string platform;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;  // empty if they are known only after a run
};

// The names for a position are those of Triton's libtorch backend.
inline std::string input_name(size_t position) { return concat("INPUT__", position); }
inline std::string output_name(size_t position) { return concat("OUTPUT__", position); }

template <typename Named>
std::string names_of(const std::vector<Named>& items) {
  std::string names;
  for (const Named& item : items) names += concat(names.empty() ? "'" : ", '", item.name, "'");
  return names.empty() ? "none" : names;
}

// One for each input of the signature. An optional one that was left out is null.
using Arguments = std::vector<const Tensor*>;

// Matches the inputs by name, and checks them. Throws a Refusal.
Arguments bind_inputs(const Signature& signature, const std::vector<Tensor>& inputs);

}  // namespace encoding_server
