// The IoU of two boxes. Files that use it are compiled without fused multiply-adds, so that the CPU
// and the GPU round it alike.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/core/portability.h"

namespace encoding_ops::kernels::detection {

// Value is a scalar or a Simd. `offset` is added to the width and the height. A NaN coordinate
// makes the area NaN, and therefore the IoU too.
template <typename Value>
struct alignas(std::max<size_t>(16, alignof(Value))) Box {
  Value x1, y1, x2, y2;

  [[nodiscard]] ENCODING_HOST_DEVICE Value width(const Value& offset) const {
    return (x2 - x1) + offset;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Value height(const Value& offset) const {
    return (y2 - y1) + offset;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Value area(const Value& offset) const {
    return width(offset) * height(offset);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Value intersection(const Box& other,
                                                        const Value& offset) const {
#ifndef __CUDA_ARCH__
    using std::max, std::min;
#endif
    const Box common{max(x1, other.x1), max(y1, other.y1), min(x2, other.x2), min(y2, other.y2)};
    return max(common.width(offset), Value(0)) * max(common.height(offset), Value(0));
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Value iou(const Box& other, const Value& offset) const {
    const Value common_area = intersection(other, offset);
    return common_area / ((area(offset) + other.area(offset)) - common_area);
  }
};

}  // namespace encoding_ops::kernels::detection
