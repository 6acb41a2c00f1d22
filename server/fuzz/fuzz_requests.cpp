// A libFuzzer target, over models that return their inputs. A request must be refused as the
// client's mistake, or come back unchanged.
#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>

#include "protocol/response.h"

namespace encoding_server {
namespace {

using nlohmann::json;

constexpr Limits kLimits{.tensor_bytes = 4096};

void expect(bool condition, const char* fault) {
  if (!condition) throw std::logic_error(fault);
}

// A script's, with a list, and two packages', with each kind of size that they record.
std::vector<Signature> signatures() {
  const Dimension count{.symbol = "n", .scale = 1, .least = 1, .most = 100};
  const Dimension twice_and_one{.symbol = "n", .scale = 2, .offset = 1, .least = 3, .most = 201};
  const Dimension two{.symbol = "", .offset = 2};
  const TensorSpec pairs{"pairs", false, false, "INT16", std::vector{twice_and_one}};
  const TensorSpec singles{"singles", false, false, "UINT8", std::vector{count, two}};
  return {{"", {{"x"}, {"list", true, true}, {"other", true, true}}},
          {"", {pairs, singles}, {}, {{"n < 9", {"n", "8", "<="}}}},
          {"", {singles}}};
}

Reply echo(const InferRequest& request) {
  return encode_response("echo", request, choose_outputs(request, request.inputs, kLimits));
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the limit on nesting
void flatten(const json& data, json& elements) {
  if (data.is_array()) {
    for (const json& item : data) flatten(item, elements);
  } else {
    elements.push_back(data);
  }
}

bool is_same_element(const json& datatype, const json& sent, const json& returned) {
  if (!returned.is_number_float()) {
    return sent == returned && (sent < 0) == (returned < 0);  // == wraps between the two integers
  }
  if (!sent.is_number()) return false;
  const auto exact = sent.get<double>();
  const double error = std::abs(returned.get<double>() - exact);
  // bfloat16 has the fewest digits, and float16 the largest subnormals.
  return datatype == "FP64" ? error == 0 : error <= std::abs(exact) * 0x1p-7 + 0x1p-24;
}

// Compares with a plain parse of the text, which shares no code with the decoder's two passes.
void expect_faithful(std::string_view text, std::string_view binary,
                     const std::vector<Tensor>& inputs) {
  expect(text.find('\0') == std::string_view::npos, "JSON with a zero byte was accepted");
  if (!json::accept(text) && text.find("NaN") != text.find("Infinity")) return;  // a bare one
  const json entries = json::parse(text).at("inputs");
  const json echoes = json::parse(echo({{}, inputs, {}}).body).at("outputs");
  expect(entries.size() == echoes.size(), "the number of tensors changed");

  std::string binary_inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const json& entry = entries.at(i);
    const json& echo = echoes.at(i);
    for (const char* key : {"name", "datatype", "shape"}) {
      expect(entry.at(key) == echo.at(key), "a name, a datatype or a shape changed");
    }
    expect(inputs[i].byte_count() <= size_t{kLimits.tensor_bytes}, "a tensor is too large");
    if (entry.value("data", json()).is_null()) {
      binary_inputs += inputs[i].bytes();
      continue;
    }
    json sent = json::array();
    flatten(entry.at("data"), sent);
    const auto is_same = std::bind_front(is_same_element, entry.at("datatype"));
    expect(std::ranges::equal(sent, echo.at("data"), is_same), "an element changed");
  }
  expect(binary_inputs == binary, "the binary data changed");
}

void expect_well_formed(const Reply& reply) {
  const size_t text_bytes = reply.json_length.value_or(reply.body.size());
  const json response = json::parse(reply.body.substr(0, text_bytes));
  size_t bytes = text_bytes;
  for (const json& output : response.at("outputs")) {
    bytes += output.value("parameters", json::object()).value("binary_data_size", size_t{0});
  }
  expect(bytes == reply.body.size(), "the response's sizes do not add up to its body");
}

void attempt(std::string_view body, const std::string& json_length,
             const Signature& signature) try {
  const InferRequest request = decode_request(body, json_length, signature, kLimits);
  const size_t text_bytes = json_length.empty() ? body.size() : std::stoull(json_length);
  if (text_bytes == 0) {
    expect(request.inputs.at(0).bytes() == body, "a raw request changed");
  } else {
    expect_faithful(body.substr(0, text_bytes), body.substr(text_bytes), request.inputs);
  }
  size_t bound = 0;
  for (const auto& argument : bind_inputs(signature, request.inputs)) bound += argument.size();
  expect(bound == request.inputs.size(), "an input was ignored");
  expect_well_formed(echo(request));
} catch (const Refusal& refusal) {
  expect(refusal.status() == Status::kBadRequest || refusal.status() == Status::kTooLarge,
         "a refusal does not blame the request");
}

}  // namespace
}  // namespace encoding_server

// The first byte picks the model. A tab ends the JSON, so that no mutation has to fix its length.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto kSignatures = encoding_server::signatures();
  if (size == 0) return 0;
  std::vector<char> body(data + 1, data + size);
  const auto tab = std::ranges::find(body, '\t');
  const std::string json_length = tab == body.end() ? "" : std::to_string(tab - body.begin());
  if (tab != body.end()) body.erase(tab);
  body.shrink_to_fit();  // or the sanitizer would miss a read just beyond the end
  encoding_server::attempt({body.data(), body.size()}, json_length,
                           kSignatures[data[0] % kSignatures.size()]);
  return 0;
}
