// Numbers a frame's pixels so that any few in a row lie in a compact patch, and so share the pixels
// that they sample. The frame is cut into vertical *strips*, and each is numbered row by row.
#pragma once

#include "kernels/core/frame.h"

namespace encoding_ops::kernels::deformable {

// Stands in for IntDivisor where only the device knows the divisor.
class PlainDivisor {
 public:
  ENCODING_HOST_DEVICE explicit PlainDivisor(int divisor) : divisor_(divisor) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int divisor() const { return static_cast<int>(divisor_); }
  [[nodiscard]] ENCODING_HOST_DEVICE IntDivisor::Result divide(uint32_t value) const {
    return {static_cast<int>(value / divisor_), static_cast<int>(value % divisor_)};
  }

 private:
  uint32_t divisor_;
};

template <int kStripWidth, typename By>
struct StripOrder {
  By height;
  By last_width;  // of the last strip, which may be narrower
  int last_strip;

  ENCODING_HOST_DEVICE static int last_width_of(int width) { return (width - 1) % kStripWidth + 1; }
  ENCODING_HOST_DEVICE static int last_strip_of(int width) { return (width - 1) / kStripWidth; }

  [[nodiscard]] ENCODING_HOST_DEVICE Point pixel_at(unsigned place) const {
    const int strip = height.divide(place / kStripWidth).quotient;
    const int left = strip * kStripWidth;
    const unsigned within = place - left * height.divisor();
    if (strip < last_strip) {
      return {static_cast<int>(within / kStripWidth),
              left + static_cast<int>(within % kStripWidth)};
    }
    const auto [y, x] = last_width.divide(within);
    return {y, left + x};
  }
};

}  // namespace encoding_ops::kernels::deformable
