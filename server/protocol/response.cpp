#include "protocol/response.h"

#include <cmath>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>

namespace encoding_server {
namespace {

using nlohmann::json;

constexpr int64_t kLongestNumber = 25;  // -2.2250738585072014e-308, and a comma
constexpr int64_t kLongestKeys = 100;   // and punctuation, of one output

template <typename T>
json to_json_value(T element) {
  if constexpr (std::is_integral_v<T>) return element;
  // JSON has no such numbers. These names are protobuf's, and numpy reads them.
  const auto number = static_cast<double>(element);
  if (std::isnan(number)) return "NaN";
  if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
  return number;
}

// One at a time, since an array of JSON values would take as much memory again as its text.
void append_elements(const Tensor& tensor, std::string& text) {
  const std::string_view bytes = tensor.bytes();
  visit_type(tensor.datatype, [&](auto element) {
    for (size_t at = 0; at < bytes.size(); at += sizeof(element)) {
      std::memcpy(&element, &bytes[at], sizeof(element));
      text.append(at == 0 ? "" : ",").append(to_json_value(element).dump());
    }
  });
}

json describe(const std::vector<TensorSpec>& specs) {
  json entries = json::array();
  for (const TensorSpec& spec : specs) {
    entries.push_back({{"name", spec.name}, {"datatype", spec.datatype}, {"shape", spec.shape()}});
  }
  return entries;
}

// Goes by the shapes alone, so each element in JSON counts at its longest.
void check_size(const std::vector<ChosenOutput>& outputs, int64_t max_bytes) {
  double bytes = 0;  // an expanded tensor can overflow an integer
  for (const auto& [position, tensor, is_binary] : outputs) {
    const int64_t width = is_binary ? tensor.datatype.bytes() : kLongestNumber;
    bytes += static_cast<double>(tensor.numel()) * static_cast<double>(width);
    bytes += static_cast<double>(kLongestKeys + tensor.name.size() +
                                 kLongestNumber * tensor.shape.size());
    require(bytes <= static_cast<double>(max_bytes), Status::kTooLarge, "output '", tensor.name,
            "' takes the response over ", max_bytes, " bytes (--max-response-bytes)",
            is_binary ? "" : "; binary data is smaller");
  }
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

std::vector<ChosenOutput> choose_outputs(const InferRequest& request,
                                         const std::vector<Tensor>& outputs, const Limits& limits) {
  std::vector<ChosenOutput> chosen;
  std::map<std::string_view, size_t> unchosen;
  for (size_t i = 0; i < outputs.size(); ++i) {
    unchosen[outputs[i].name] = i;
    if (request.outputs.empty()) chosen.push_back({i, outputs[i], request.wants_binary});
  }
  for (const auto& [name, is_binary] : request.outputs) {
    const auto found = unchosen.extract(name);
    if (!found) {
      require(std::ranges::count(outputs, name, &Tensor::name) == 0, "output '", name,
              "' is requested twice");
      throw Refusal(Status::kBadRequest, "the model has no output '", name, "'; its outputs are ",
                    names_of(outputs));
    }
    chosen.push_back({found.mapped(), outputs[found.mapped()], is_binary});
  }
  check_size(chosen, limits.response_bytes);
  return chosen;
}

Reply encode_response(const std::string& model_name, const InferRequest& request,
                      const std::vector<ChosenOutput>& outputs) {
  Reply reply{request.id ? concat(R"({"id":)", json(*request.id), ',') : "{"};
  std::string& body = reply.body;
  body += concat(R"("model_name":)", json(model_name), R"(,"outputs":[)");
  std::optional<size_t> binary_bytes;
  for (const auto& [position, tensor, is_binary] : outputs) {
    json entry{{"name", tensor.name}, {"datatype", tensor.datatype.name}, {"shape", tensor.shape}};
    if (body.back() != '[') body += ',';
    if (is_binary) {
      entry["parameters"]["binary_data_size"] = tensor.byte_count();
      binary_bytes = binary_bytes.value_or(0) + tensor.byte_count();
      body += entry.dump();
    } else {
      body += R"({"data":[)";
      append_elements(tensor, body);
      body += "]," + entry.dump().substr(1);
    }
  }
  body += "]}";

  if (binary_bytes) reply.json_length = body.size();
  body.reserve(body.size() + binary_bytes.value_or(0));
  for (const ChosenOutput& output : outputs) {
    if (output.is_binary) body += output.tensor.bytes();
  }
  return reply;
}

}  // namespace encoding_server
