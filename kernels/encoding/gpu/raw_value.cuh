// A value of a MixedView, as loaded. It is widened at its use, since widening it at once would
// stall on the load.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/core/dtypes.h"

namespace encoding_ops::kernels::encoding {

template <typename T>
class RawValue {
  using Real = Compute<T>;

 public:
  __device__ void set(Real value) { memcpy(&bits_, &value, sizeof(value)); }
  template <typename Narrow>
  __device__ void set(Narrow value) {
    bits_ = value.bits;
  }

  [[nodiscard]] __device__ Real get(bool is_narrow) const {
    if constexpr (sizeof(T) == 2) {
      if (is_narrow) return widen_from_pair<T>(bits_, 0);
    }
    Real value;
    memcpy(&value, &bits_, sizeof(value));
    return value;
  }

 private:
  std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t> bits_ = 0;
};

}  // namespace encoding_ops::kernels::encoding
