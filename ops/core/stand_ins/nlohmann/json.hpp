// torch's functorch headers include this library, but torch does not ship it. They use it only in
// inline functions that we never call, so these declarations are enough to compile them.
#pragma once

#include <string>

namespace nlohmann {

struct json {  // NOLINT(readability-identifier-naming): that library's name
  json() = default;
  template <typename T>
  explicit json(const T& value);

  static json parse(const std::string& text);
  [[nodiscard]] std::string dump() const;
  template <typename T>
  [[nodiscard]] T get() const;
};

}  // namespace nlohmann
