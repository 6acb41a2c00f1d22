#include "protocol/request.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <new>
#include <nlohmann/json.hpp>
#include <utility>

#include "protocol/json_scan.h"

namespace encoding_server {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "binary tensors are little-endian");

constexpr size_t kMostDimensions = 16;
constexpr std::align_val_t kAlignment{64};  // torch's, which compiled models count on

struct Kind {
  json::value_t type;
  std::string_view description;
};
constexpr Kind kArray{json::value_t::array, "an array"};
constexpr Kind kBoolean{json::value_t::boolean, "true or false"};
constexpr Kind kCount{json::value_t::number_unsigned, "a whole number from 0 up"};
constexpr Kind kObject{json::value_t::object, "an object"};
constexpr Kind kString{json::value_t::string, "a string"};

// A JSON object, with the name that errors give it.
class Fields {
 public:
  Fields(const json& object, std::string owner) : object_(&object), owner_(std::move(owner)) {
    require(object.is_object(), owner_, " must be a JSON object");
  }

  // Clients that are generated from the protocol's schema send null for what they leave out.
  [[nodiscard]] const json* find(const char* key, Kind kind) const {
    const auto field = object_->find(key);
    if (field == object_->end() || field->is_null()) return nullptr;
    require(field->type() == kind.type, owner_, ": \"", key, "\" must be ", kind.description);
    return &*field;
  }

  [[nodiscard]] const json& get(const char* key, Kind kind) const {
    const json* const field = find(key, kind);
    if (field == nullptr) throw Refusal(Status::kBadRequest, owner_, " has no \"", key, '"');
    return *field;
  }

  [[nodiscard]] const json* parameter(const char* key, Kind kind) const {
    const json* const parameters = find("parameters", kObject);
    return parameters == nullptr ? nullptr : Fields(*parameters, owner_).find(key, kind);
  }

  [[nodiscard]] bool flag(const char* key, bool otherwise) const {
    const json* const value = parameter(key, kBoolean);
    return value == nullptr ? otherwise : value->get<bool>();
  }

  // Ignoring these would give an answer to another question.
  void refuse_other_extensions() const {
    require(parameter("shared_memory_region", kString) == nullptr &&
                parameter("classification", kCount) == nullptr,
            owner_, ": the shared memory and classification extensions are not supported");
  }

 private:
  const json* object_;
  std::string owner_;
};

Datatype datatype_named(const std::string& name, const std::string& owner) {
  std::string known;
  for (const Datatype& datatype : kDatatypes) {
    if (datatype.name == name) return datatype;
    known.append(" ").append(datatype.name);
  }
  throw Refusal(Status::kBadRequest, owner, " has the datatype '", name, "', but needs one of",
                known);
}

Shape shape_within(int64_t max_bytes, const json& sizes, Datatype datatype,
                   const std::string& owner) {
  require(sizes.size() <= kMostDimensions, owner, " has over ", kMostDimensions, " dimensions");
  Shape shape;
  uint64_t room = max_bytes / datatype.bytes();
  for (const json& size : sizes) {
    require(size.is_number_unsigned(), owner, ": each size in \"shape\" must be ",
            kCount.description);
    // A zero does not excuse the other sizes, from which a model may size its results.
    room /= std::max<uint64_t>(size.get<uint64_t>(), 1);
    shape.push_back(size.get<int64_t>());
  }
  if (room == 0) {
    throw Refusal(Status::kTooLarge, owner, " of shape ", sizes.dump(), " is larger than ",
                  max_bytes, " bytes (--max-tensor-bytes)");
  }
  return shape;
}

// An input that has been checked, but has no memory yet.
struct Declaration {
  Tensor tensor;
  std::optional<std::string_view> binary;
};

// Takes the input's bytes, if it has any, off the front of `binary`.
Declaration declare(const json& entry, std::string_view& binary, const Limits& limits) {
  Declaration input;
  Tensor& tensor = input.tensor;
  tensor.name = Fields(entry, "an input").get("name", kString).get<std::string>();
  const std::string owner = concat("input '", tensor.name, "'");
  const Fields fields(entry, owner);
  fields.refuse_other_extensions();
  tensor.datatype = datatype_named(fields.get("datatype", kString).get<std::string>(), owner);
  tensor.shape =
      shape_within(limits.tensor_bytes, fields.get("shape", kArray), tensor.datatype, owner);

  if (const json* const size = fields.parameter("binary_data_size", kCount)) {
    const size_t bytes = tensor.bytes();
    require(fields.find("data", kArray) == nullptr, owner,
            R"( has both "data" and "binary_data_size")");
    require(size->get<size_t>() == bytes, owner, " of shape ", to_text(tensor.shape), " takes ",
            bytes, " bytes, but its \"binary_data_size\" is ", size->get<size_t>());
    require(bytes <= binary.size(), owner, " takes ", bytes, " bytes, but the body has only ",
            binary.size(), " left");
    input.binary = binary.substr(0, bytes);
    binary.remove_prefix(bytes);
  } else {
    const auto found = fields.get("data", kArray).get<Shape>();
    const int64_t count = element_count(tensor.shape);
    require(
        found == tensor.shape || found == Shape{count} || (count == 0 && element_count(found) == 0),
        owner, " has the shape ", to_text(tensor.shape), ", but its data has the shape ",
        to_text(found));
  }
  return input;
}

void allocate(Tensor& tensor) {
  tensor.data = {operator new(tensor.bytes(), kAlignment),
                 [](void* data) { operator delete(data, kAlignment); }};
}

void copy_binary(std::string_view bytes, const Tensor& tensor) {
  if (tensor.datatype.scalar_type == c10::kBool) {
    require(std::ranges::all_of(bytes, [](unsigned char byte) { return byte <= 1; }), "input '",
            tensor.name, "' is BOOL, so each of its bytes must be 0 or 1");
  }
  std::memcpy(tensor.data.get(), bytes.data(), bytes.size());
}

// Each `store` returns whether the type can hold the value.
bool store(const json& value, bool& element) {
  if (!value.is_boolean()) return false;
  element = value.get<bool>();
  return true;
}

template <typename T>
bool store_integer(const json& value, T& element) {
  if (!value.is_number_integer()) return false;
  element = value.get<T>();
  return value.is_number_unsigned() ? std::in_range<T>(value.get<uint64_t>())
                                    : std::in_range<T>(value.get<int64_t>());
}

std::optional<double> non_finite_named(const json& value) {
  if (value == "NaN") return std::numeric_limits<double>::quiet_NaN();
  if (value == "Infinity") return std::numeric_limits<double>::infinity();
  if (value == "-Infinity") return -std::numeric_limits<double>::infinity();
  return std::nullopt;
}

template <typename T>
bool store(const json& value, T& element) {
  if constexpr (std::is_integral_v<T>) {
    return store_integer(value, element);
  } else {
    const auto number = value.is_number() ? value.get<double>() : non_finite_named(value);
    if (!number) return false;
    element = static_cast<T>(*number);
    return !value.is_number() || std::isfinite(static_cast<double>(element));
  }
}

void fill_from_json(std::string_view text, const std::vector<Tensor>& inputs,
                    const Limits& limits) {
  std::vector<size_t> filled(inputs.size());
  for_each_element(text, limits.nesting, [&](size_t input, const json& value) {
    const Tensor& tensor = inputs[input];
    const size_t index = filled[input]++;
    if (!visit_elements(tensor, [&](auto* elements) { return store(value, elements[index]); })) {
      throw Refusal(Status::kBadRequest, "input '", tensor.name, "' is ", tensor.datatype.name,
                    ", which cannot hold its element ", index, ": ", value.dump());
    }
  });
}

std::vector<Tensor> decode_inputs(const json& entries, std::string_view text,
                                  std::string_view binary, const Limits& limits) {
  std::vector<Declaration> declarations;
  for (const json& entry : entries) declarations.push_back(declare(entry, binary, limits));
  require(binary.empty(), "the body ends with ", binary.size(), " bytes that belong to no input");

  std::vector<Tensor> inputs;
  bool has_json_data = false;
  for (Declaration& input : declarations) {
    allocate(input.tensor);
    if (input.binary) {
      copy_binary(*input.binary, input.tensor);
    } else {
      has_json_data = true;
    }
    inputs.push_back(std::move(input.tensor));
  }
  if (has_json_data) fill_from_json(text, inputs, limits);
  return inputs;
}

std::vector<RequestedOutput> decode_outputs(const json& entries, bool wants_binary) {
  std::vector<RequestedOutput> outputs;
  for (const json& entry : entries) {
    const Fields fields(entry, "an output");
    fields.refuse_other_extensions();
    outputs.push_back(
        {fields.get("name", kString).get<std::string>(), fields.flag("binary_data", wants_binary)});
  }
  return outputs;
}

size_t json_bytes(const std::string& header, size_t body_bytes) {
  if (header.empty()) return body_bytes;
  size_t bytes = 0;
  const char* const end = header.data() + header.size();
  const auto [stop, error] = std::from_chars(header.data(), end, bytes);
  require(error == std::errc() && stop == end && bytes <= body_bytes,
          "Inference-Header-Content-Length must be a number up to the body's ", body_bytes,
          " bytes, but is '", header, "'");
  return bytes;
}

}  // namespace

InferRequest decode_request(std::string_view body, const std::string& json_length,
                            const Limits& limits) {
  const std::string_view text = body.substr(0, json_bytes(json_length, body.size()));
  const json outline = outline_of(text, limits.nesting);
  const Fields fields(outline, "the request");

  InferRequest request;
  if (const json* const id = fields.find("id", kString)) request.id = id->get<std::string>();
  request.wants_binary = fields.flag("binary_data_output", false);
  if (const json* const outputs = fields.find("outputs", kArray)) {
    request.outputs = decode_outputs(*outputs, request.wants_binary);
  }
  request.inputs =
      decode_inputs(fields.get("inputs", kArray), text, body.substr(text.size()), limits);
  return request;
}

}  // namespace encoding_server
