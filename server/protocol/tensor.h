// Tensors as they travel. Only runtime/ deals in torch's own.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/accumulate.h>

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "refusal.h"

namespace encoding_server {

struct Datatype {
  std::string_view name;  // in the protocol
  c10::ScalarType scalar_type;

  [[nodiscard]] int64_t bytes() const {
    return static_cast<int64_t>(c10::elementSize(scalar_type));
  }
};

inline constexpr std::array<Datatype, 10> kDatatypes{{
    {"BOOL", c10::kBool},
    {"UINT8", c10::kByte},
    {"INT8", c10::kChar},
    {"INT16", c10::kShort},
    {"INT32", c10::kInt},
    {"INT64", c10::kLong},
    {"FP16", c10::kHalf},
    {"BF16", c10::kBFloat16},
    {"FP32", c10::kFloat},
    {"FP64", c10::kDouble},
}};

inline Datatype datatype_named(const std::string& name, const std::string& owner) {
  std::string known;
  for (const Datatype& datatype : kDatatypes) {
    if (datatype.name == name) return datatype;
    known.append(" ").append(datatype.name);
  }
  throw Refusal(Status::kBadRequest, owner, " has the datatype '", name, "', but needs one of",
                known);
}

using Shape = std::vector<int64_t>;

// Dense and row-major, in host memory. The data may lie in a request's body, and so be unaligned.
struct Tensor {
  std::string name;
  Datatype datatype;
  Shape shape;
  std::shared_ptr<const void> data = nullptr;

  [[nodiscard]] std::string_view bytes() const {
    return {static_cast<const char*>(data.get()), byte_count()};
  }
  [[nodiscard]] int64_t numel() const { return c10::multiply_integers(shape); }
  [[nodiscard]] size_t byte_count() const { return numel() * datatype.bytes(); }
};

// Calls `visitor` with a zero of the datatype's C++ type.
void visit_type(Datatype datatype, const auto& visitor) {
  [&]<typename... T>(T... zeros) {
    ((c10::CppTypeToScalarType<T>::value == datatype.scalar_type ? visitor(zeros) : void()), ...);
  }(false, uint8_t{}, int8_t{}, int16_t{}, int32_t{}, int64_t{}, c10::Half{}, c10::BFloat16{}, 0.0F,
    0.0);
}

}  // namespace encoding_server
