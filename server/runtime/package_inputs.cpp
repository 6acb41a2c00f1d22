#include "runtime/package_inputs.h"

#include <caffe2/serialize/inline_container.h>

#include <limits>
#include <map>
#include <regex>

namespace encoding_server {
namespace {

// Empty for the archives of torch 2.7 and older, which this reader does not open.
std::string wrapper_source(const std::string& package_path) {
  try {
    caffe2::serialize::PyTorchStreamReader archive(package_path);
    for (const std::string& name : archive.getAllRecords()) {
      if (name.starts_with("data/aotinductor/model/") && name.ends_with(".wrapper.cpp")) {
        const auto [data, size] = archive.getRecord(name);
        return {static_cast<const char*>(data.get()), size};
      }
    }
  } catch (const c10::Error&) {
    return {};
  }
  return {};
}

std::string datatype_of(const std::string& torch_name, const std::string& input) {
  for (const Datatype& datatype : kDatatypes) {
    if (torch_name == c10::toString(datatype.scalar_type)) return std::string(datatype.name);
  }
  throw std::runtime_error(concat(input, " has the dtype ", torch_name, ", which is unsupported"));
}

// The checks' messages are the steadiest part of the generated code.
void read_input(const std::string& source, size_t position, TensorSpec& input) {
  const std::string label = concat("\"input_handles[", position, "]: ");
  const std::regex dtype(R"(unmatched dtype[^(]{0,200}\(at::k(\w+)\))");
  const std::regex limit(R"(([a-z ]+) at (\d+), "\s*<< "expected\D{1,20}(\d+))");
  std::vector<Dimension> dimensions;
  std::map<size_t, int64_t> strides;

  for (size_t at = source.find(label); at != std::string::npos; at = source.find(label, at + 1)) {
    const char* const message = source.c_str() + at + label.size();
    std::cmatch match;
    if (std::regex_search(message, match, dtype, std::regex_constants::match_continuous)) {
      input.datatype = datatype_of(match[1], input.name);
    } else if (std::regex_search(message, match, limit, std::regex_constants::match_continuous)) {
      const size_t axis = std::stoul(match[2]);
      const int64_t value = std::stoll(match[3]);
      while (dimensions.size() <= axis) {
        const std::string symbol = concat(position, '.', dimensions.size());  // shared with none
        dimensions.push_back({symbol, 1, 0, 0, std::numeric_limits<int64_t>::max()});
      }
      if (match[1] == "unmatched dim value") dimensions[axis] = {{}, 0, value};
      // Every varying size gets a bound of 2 or more, though the code serves 0 and 1 as well.
      if (match[1] == "dim value is too small" && value > 2) dimensions[axis].least = value;
      if (match[1] == "dim value is too large") dimensions[axis].most = value;
      if (match[1] == "unmatched stride value") strides[axis] = value;
    }
  }
  if (input.datatype.empty()) return;
  if (!dimensions.empty() && dimensions.back().offset != 1 && strides[dimensions.size() - 1] != 1) {
    throw std::runtime_error(
        concat("the example of ", input.name, " was not contiguous, as requests are"));
  }
  input.dimensions = std::move(dimensions);
}

}  // namespace

void read_expected_inputs(const std::string& package_path, std::vector<TensorSpec>& inputs) {
  const std::string source = wrapper_source(package_path);
  for (size_t position = 0; position < inputs.size(); ++position) {
    read_input(source, position, inputs[position]);
  }
}

}  // namespace encoding_server
