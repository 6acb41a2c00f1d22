// Tensors as they travel. Only runtime/ deals in torch's own.
#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <string_view>
#include <type_traits>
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

using Shape = std::vector<int64_t>;

inline int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

inline std::string to_text(const Shape& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += concat(sizes.empty() ? "" : ", ", size);
  return concat('[', sizes, ']');
}

// Dense and row-major, in host memory.
struct Tensor {
  std::string name;
  Datatype datatype;
  Shape shape;
  std::shared_ptr<void> data;

  [[nodiscard]] size_t bytes() const { return element_count(shape) * datatype.bytes(); }
};

// Calls `visitor` with a pointer to the elements, in their own type.
template <typename Visitor>
auto visit_elements(const Tensor& tensor, Visitor visitor) {
  void* const data = tensor.data.get();
  switch (tensor.datatype.scalar_type) {
    case c10::kBool:
      return visitor(static_cast<bool*>(data));
    case c10::kByte:
      return visitor(static_cast<uint8_t*>(data));
    case c10::kChar:
      return visitor(static_cast<int8_t*>(data));
    case c10::kShort:
      return visitor(static_cast<int16_t*>(data));
    case c10::kInt:
      return visitor(static_cast<int32_t*>(data));
    case c10::kLong:
      return visitor(static_cast<int64_t*>(data));
    case c10::kHalf:
      return visitor(static_cast<c10::Half*>(data));
    case c10::kBFloat16:
      return visitor(static_cast<c10::BFloat16*>(data));
    case c10::kFloat:
      return visitor(static_cast<float*>(data));
    case c10::kDouble:
      return visitor(static_cast<double*>(data));
    default:
      throw std::logic_error("a datatype has no element type");
  }
}

}  // namespace encoding_server
