#include "protocol/request.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "protocol/json_scan.h"

namespace encoding_server {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "binary tensors are little-endian");

constexpr size_t kMostDimensions = 16;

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
  require(room > 0, Status::kTooLarge, owner, " of shape ", sizes, " is larger than ", max_bytes,
          " bytes (--max-tensor-bytes)");
  return shape;
}

// Points the tensor at the front of `binary`, and takes those bytes off.
void take_binary(Tensor& tensor, std::string_view& binary) {
  require(tensor.byte_count() <= binary.size(), "input '", tensor.name, "' takes ",
          tensor.byte_count(), " bytes, but the body has only ", binary.size(), " left");
  tensor.data = {std::shared_ptr<void>(), binary.data()};  // the body owns them
  binary.remove_prefix(tensor.byte_count());
  require(tensor.datatype.scalar_type != c10::kBool ||
              std::ranges::all_of(tensor.bytes(), [](unsigned char byte) { return byte <= 1; }),
          "input '", tensor.name, "' is BOOL, so each of its bytes must be 0 or 1");
}

// Checks an input. It has no data yet if that is in the JSON.
Tensor declare(const json& entry, std::string_view& binary, const Limits& limits) {
  Tensor tensor;
  tensor.name = Fields(entry, "an input").get("name", kString).get<std::string>();
  const std::string owner = concat("input '", tensor.name, "'");
  const Fields fields(entry, owner);
  fields.refuse_other_extensions();
  tensor.datatype = datatype_named(fields.get("datatype", kString).get<std::string>(), owner);
  tensor.shape =
      shape_within(limits.tensor_bytes, fields.get("shape", kArray), tensor.datatype, owner);

  if (const json* const size = fields.parameter("binary_data_size", kCount)) {
    require(fields.find("data", kArray) == nullptr, owner,
            R"( has both "data" and "binary_data_size")");
    require(size->get<size_t>() == tensor.byte_count(), owner, " of shape ",
            c10::IntArrayRef(tensor.shape), " takes ", tensor.byte_count(),
            " bytes, but its \"binary_data_size\" is ", *size);
    take_binary(tensor, binary);
  } else {
    const auto found = fields.get("data", kArray).get<Shape>();
    const bool is_flat = found == Shape{tensor.numel()};
    const bool is_empty = tensor.numel() == 0 && c10::multiply_integers(found) == 0;
    require(found == tensor.shape || is_flat || is_empty, owner, " has the shape ",
            c10::IntArrayRef(tensor.shape), ", but its data has the shape ",
            c10::IntArrayRef(found));
  }
  return tensor;
}

// Whether the type can hold the value.
template <typename T>
bool store(const json& value, T& element) {
  if constexpr (std::is_same_v<T, bool>) {
    element = value == true;
    return value.is_boolean();
  } else if constexpr (std::is_integral_v<T>) {
    if (!value.is_number_integer()) return false;
    element = value.get<T>();
    return value.is_number_unsigned() ? std::in_range<T>(value.get<uint64_t>())
                                      : std::in_range<T>(value.get<int64_t>());
  } else {
    const bool is_number = value.is_number();
    if (!is_number && value != "NaN" && value != "Infinity" && value != "-Infinity") return false;
    element = static_cast<T>(is_number ? value.get<double>() : std::stod(value.get<std::string>()));
    return !is_number || std::isfinite(static_cast<double>(element));
  }
}

void fill_from_json(std::string_view text, std::vector<Tensor>& inputs, const Limits& limits) {
  if (std::ranges::all_of(inputs, [](const Tensor& input) { return input.data != nullptr; }))
    return;
  std::vector<char*> storage(inputs.size());
  std::vector<size_t> filled(inputs.size());
  scan_json(text, limits.nesting, [&](size_t input, const json& value) {
    Tensor& tensor = inputs[input];
    const size_t index = filled[input]++;
    if (index == 0) {
      const auto owner = std::make_shared<std::vector<char>>(tensor.byte_count());
      storage[input] = owner->data();
      tensor.data = {owner, owner->data()};
    }
    visit_type(tensor.datatype, [&](auto element) {
      require(store(value, element), "input '", tensor.name, "' is ", tensor.datatype.name,
              ", which cannot hold its element ", index, ": ", value);
      std::memcpy(storage[input] + index * sizeof(element), &element, sizeof(element));
    });
  });
}

// Triton's raw binary request has no JSON: the body is the data of the model's only input.
InferRequest decode_raw(std::string_view body, const Signature& signature, const Limits& limits) {
  const std::vector<TensorSpec>& specs = signature.inputs;
  require(specs.size() == 1 && !specs[0].datatype.empty() &&
              std::ranges::count(specs[0].shape(), -1) <= 1,
          "a raw binary request needs a package with one input, in which at most one size varies");
  const std::string owner = concat("input '", specs[0].name, "'");
  Tensor input{specs[0].name, datatype_named(specs[0].datatype, owner), specs[0].shape()};
  const size_t step = std::abs(input.numel()) * input.datatype.bytes();
  std::ranges::replace(input.shape, -1, static_cast<int64_t>(step == 0 ? 0 : body.size() / step));
  shape_within(limits.tensor_bytes, std::vector<uint64_t>(input.shape.begin(), input.shape.end()),
               input.datatype, owner);
  require(input.byte_count() == body.size(), owner, " has the shape ",
          c10::IntArrayRef(specs[0].shape()), ", which ", body.size(), " bytes of ",
          input.datatype.name, " do not fill");
  take_binary(input, body);
  return {std::nullopt, {std::move(input)}, {}, /*wants_binary=*/true};
}

RequestedOutput decode_output(const json& entry, bool wants_binary) {
  const Fields fields(entry, "an output");
  fields.refuse_other_extensions();
  return {fields.get("name", kString).get<std::string>(), fields.flag("binary_data", wants_binary)};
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
                            const Signature& signature, const Limits& limits) {
  const std::string_view text = body.substr(0, json_bytes(json_length, body.size()));
  if (text.empty() && !json_length.empty()) return decode_raw(body, signature, limits);
  const json outline = scan_json(text, limits.nesting);
  const Fields fields(outline, "the request");

  InferRequest request;
  if (const json* const id = fields.find("id", kString)) request.id = id->get<std::string>();
  request.wants_binary = fields.flag("binary_data_output", false);
  if (const json* const outputs = fields.find("outputs", kArray)) {
    for (const json& entry : *outputs)
      request.outputs.push_back(decode_output(entry, request.wants_binary));
  }
  std::string_view binary = body.substr(text.size());
  for (const json& entry : fields.get("inputs", kArray))
    request.inputs.push_back(declare(entry, binary, limits));
  require(binary.empty(), "the body ends with ", binary.size(), " bytes that belong to no input");
  fill_from_json(text, request.inputs, limits);
  return request;
}

}  // namespace encoding_server
