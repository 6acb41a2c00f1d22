// A list of boxes, laid out for SIMD loads. Each group of 8 is a structure of arrays:
//
//   x1[8] y1[8] x2[8] y2[8]
#pragma once

#include <vector>

#include "kernels/core/integer.h"
#include "kernels/detection/geometry/box.h"

namespace encoding_ops::kernels::detection::cpu {

template <typename Real>
class SoaBoxes {
 public:
  static constexpr int kGroup = 8;  // the lanes of the widest vector

  [[nodiscard]] int64_t size() const { return size_; }

  void push_back(const Box<Real>& box) {
    if (size_ % kGroup == 0) values_.resize(values_.size() + 4 * size_t{kGroup}, NAN);
    Real* const x1 = &values_[offset(size_++)];
    const Real corners[] = {box.x1, box.y1, box.x2, box.y2};
    for (int64_t i = 0; i < 4; ++i) x1[i * kGroup] = corners[i];
  }

  // `first` is a multiple of the vector's width. Lanes past the end are NaN.
  template <typename Vec>
  [[nodiscard]] Box<Vec> load(int64_t first) const {
    const auto corner = [&](int64_t i) { return Vec::load(&values_[offset(first) + i * kGroup]); };
    return {corner(0), corner(1), corner(2), corner(3)};
  }

 private:
  static uint64_t offset(uint64_t index) { return index / kGroup * 4 * kGroup + index % kGroup; }

  std::vector<Real> values_;
  int64_t size_ = 0;
};

}  // namespace encoding_ops::kernels::detection::cpu
