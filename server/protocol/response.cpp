#include "protocol/response.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <span>

namespace encoding_server {
namespace {

using nlohmann::json;

template <typename T>
json to_json_value(T element) {
  if constexpr (std::is_integral_v<T>) {
    return element;
  } else {
    // JSON has no such numbers. These names are protobuf's, and numpy reads them.
    const auto number = static_cast<double>(element);
    if (std::isnan(number)) return "NaN";
    if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
    return number;
  }
}

json elements_of(const Tensor& tensor) {
  const auto count = static_cast<size_t>(element_count(tensor.shape));
  json::array_t values;
  values.reserve(count);
  visit_elements(tensor, [&](const auto* elements) {
    for (const auto element : std::span(elements, count)) values.push_back(to_json_value(element));
  });
  return values;
}

json describe(const std::vector<TensorSpec>& specs) {
  json entries = json::array();
  for (const TensorSpec& spec : specs) {
    entries.push_back({{"name", spec.name}, {"datatype", spec.datatype}, {"shape", spec.shape()}});
  }
  return entries;
}

struct Choice {
  const Tensor* tensor;
  bool is_binary;
};

std::vector<Choice> choose_outputs(const InferRequest& request,
                                   const std::vector<Tensor>& outputs) {
  std::vector<Choice> choices;
  if (request.outputs.empty()) {
    for (const Tensor& output : outputs) choices.push_back({&output, request.wants_binary});
  }
  for (const RequestedOutput& wanted : request.outputs) {
    const auto output = std::ranges::find(outputs, wanted.name, &Tensor::name);
    require(output != outputs.end(), "the model has no output '", wanted.name,
            "'; its outputs are ", names_of(outputs));
    require(std::ranges::find(choices, &*output, &Choice::tensor) == choices.end(), "output '",
            wanted.name, "' is requested twice");
    choices.push_back({&*output, wanted.is_binary});
  }
  return choices;
}

}  // namespace

Reply server_metadata() {
  const json metadata{{"name", "encoding-server"},
                      {"version", ENCODING_SERVER_VERSION},
                      {"extensions", json::array({"binary_tensor_data"})}};
  return {metadata.dump()};
}

Reply model_metadata(const std::string& model_name, const Signature& signature) {
  const json metadata{{"name", model_name},
                      {"platform", signature.platform},
                      {"inputs", describe(signature.inputs)},
                      {"outputs", describe(signature.outputs)}};
  return {metadata.dump()};
}

Reply encode_response(const std::string& model_name, const InferRequest& request,
                      const std::vector<Tensor>& outputs) {
  json response{{"model_name", model_name}, {"outputs", json::array()}};
  if (request.id) response["id"] = *request.id;

  std::vector<std::string_view> binaries;
  size_t binary_bytes = 0;
  for (const auto& [tensor, is_binary] : choose_outputs(request, outputs)) {
    json entry{
        {"name", tensor->name}, {"datatype", tensor->datatype.name}, {"shape", tensor->shape}};
    if (is_binary) {
      entry["parameters"]["binary_data_size"] = tensor->bytes();
      binaries.emplace_back(static_cast<const char*>(tensor->data.get()), tensor->bytes());
      binary_bytes += tensor->bytes();
    } else {
      entry["data"] = elements_of(*tensor);
    }
    response["outputs"].push_back(std::move(entry));
  }

  Reply reply{response.dump()};
  if (!binaries.empty()) reply.json_length = reply.body.size();
  reply.body.reserve(reply.body.size() + binary_bytes);
  for (const std::string_view bytes : binaries) reply.body += bytes;
  return reply;
}

}  // namespace encoding_server
