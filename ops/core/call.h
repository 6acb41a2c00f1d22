// Calls an operator through the dispatcher, given the struct that defines it (operator.h).
#pragma once

#include <string_view>
#include <utility>

#include "ops/core/backend.h"

namespace encoding_ops::ops {

template <typename Op>
inline constexpr std::string_view kNameOf = Op::kSchema.substr(0, Op::kSchema.find('('));

template <typename Op>
const c10::TypedOperatorHandle<SignatureOf<Op>>& handle() {
  static const auto kHandle =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow(c10::str("encoding::", kNameOf<Op>).c_str(), "")
          .template typed<SignatureOf<Op>>();
  return kHandle;
}

template <typename Op, typename... Args>
decltype(auto) call(Args&&... args) {
  return handle<Op>().call(std::forward<Args>(args)...);
}

}  // namespace encoding_ops::ops
