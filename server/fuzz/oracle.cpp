#include "fuzz/oracle.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>
#include <vector>

#include "protocol/request.h"
#include "protocol/response.h"
#include "protocol/signature.h"

namespace encoding_server::fuzz {
namespace {

using nlohmann::json;

constexpr Limits kLimits{.tensor_bytes = 4096};

void expect(bool condition, const char* fault) {
  if (!condition) throw std::logic_error(fault);
}

// `x` may be anything. The others have each kind of size that a package records.
Signature echo_signature() {
  const Dimension count{.symbol = "n", .scale = 1, .least = 1, .most = 100};
  const Dimension twice_and_one{.symbol = "n", .scale = 2, .offset = 1, .least = 3, .most = 201};
  const Dimension two{.symbol = "", .offset = 2};
  return {"echo",
          {TensorSpec::named("x"),
           {"pairs", true, "INT16", std::vector{twice_and_one}},
           {"singles", true, "", std::vector{count, two}}},
          {}};
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the limit on nesting
void flatten(const json& data, json& elements) {
  if (data.is_array()) {
    for (const json& item : data) flatten(item, elements);
  } else {
    elements.push_back(data);
  }
}

bool is_same_element(const json& sent, const json& returned, const std::string& datatype) {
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
  const json entries = json::parse(text).at("inputs");
  const json echoes = json::parse(encode_response("echo", {}, inputs).body).at("outputs");
  expect(entries.size() == echoes.size(), "the number of tensors changed");

  std::string binary_inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const json& entry = entries.at(i);
    const json& echo = echoes.at(i);
    for (const char* key : {"name", "datatype", "shape"}) {
      expect(entry.at(key) == echo.at(key), "a name, a datatype or a shape changed");
    }
    expect(std::cmp_less_equal(inputs[i].bytes(), kLimits.tensor_bytes), "a tensor is too large");
    if (entry.value("data", json()).is_null()) {
      binary_inputs.append(static_cast<const char*>(inputs[i].data.get()), inputs[i].bytes());
      continue;
    }
    json sent = json::array();
    flatten(entry.at("data"), sent);
    const auto datatype = entry.at("datatype").get<std::string>();
    const auto is_same = [&](const json& a, const json& b) {
      return is_same_element(a, b, datatype);
    };
    expect(std::ranges::equal(sent, echo.at("data"), is_same), "an element changed");
  }
  expect(binary_inputs == binary, "the binary data changed");
}

void expect_well_formed(const Reply& reply) {
  const size_t text_bytes = reply.json_length.value_or(reply.body.size());
  const json response = json::parse(reply.body.substr(0, text_bytes));
  size_t bytes = text_bytes;
  for (const json& output : response.at("outputs")) {
    if (!output.contains("data"))
      bytes += output.at("parameters").at("binary_data_size").get<size_t>();
  }
  expect(bytes == reply.body.size(), "the response's sizes do not add up to its body");
}

}  // namespace

std::optional<std::string> refusal_of(std::string_view body, const std::string& json_length) {
  static const Signature kSignature = echo_signature();
  // A string has room to spare, in which the sanitizer would miss a read beyond the end.
  const std::vector<char> storage(body.begin(), body.end());
  try {
    const InferRequest request =
        decode_request({storage.data(), storage.size()}, json_length, kLimits);
    const size_t text_bytes = json_length.empty() ? body.size() : std::stoull(json_length);
    expect_faithful(body.substr(0, text_bytes), body.substr(text_bytes), request.inputs);
    bind_inputs(kSignature, request.inputs);
    expect_well_formed(encode_response("echo", request, request.inputs));
    return std::nullopt;
  } catch (const Refusal& refusal) {
    expect(refusal.status() == Status::kBadRequest || refusal.status() == Status::kTooLarge,
           "a refusal does not blame the request");
    return refusal.what();
  }
}

}  // namespace encoding_server::fuzz
