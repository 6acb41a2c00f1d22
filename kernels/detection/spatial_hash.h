// Spares NMS most comparisons when many boxes are kept. A box belongs to the level whose *side* is
// just larger than itself, and there to the cell of its top left corner. A cell is half a side. The
// buckets and their chains are each device's own.
#pragma once

#include "kernels/core/bilinear.h"
#include "kernels/detection/nms.h"

namespace encoding_ops::kernels::detection {

enum class Verdict : uint8_t { kClear, kConflict, kOverBudget };

template <typename Real>
class SpatialHash {
 public:
  // A bit for each level.
  using Levels = unsigned long long;

  // `buckets` is a power of two.
  SpatialHash(NmsRule<Real> rule, int64_t buckets)
      : rule_(rule), last_bucket_(static_cast<uint32_t>(buckets - 1)) {}

  // These take a candidate that is somewhere.
  [[nodiscard]] ENCODING_HOST_DEVICE Levels level_bit_of(const Candidate<Real>& candidate) const {
    return Levels{1} << level_of(side_of(candidate.box));
  }

  [[nodiscard]] ENCODING_HOST_DEVICE uint32_t bucket_of(const Candidate<Real>& candidate) const {
    const int level = level_of(side_of(candidate.box));
    return bucket(level, cell_of(candidate.box.y1, level), cell_of(candidate.box.x1, level),
                  candidate.label);
  }

  // Calls walk(bucket, budget) -> whether it found a conflict, for every bucket that may hold one.
  // Each bucket costs 1 of the budget, and `walk` takes what it spends.
  template <typename Walk>
  [[nodiscard]] ENCODING_HOST_DEVICE Verdict search(const Candidate<Real>& candidate,
                                                    Levels occupied, int budget,
                                                    const Walk& walk) const {
    const Box<Real>& box = candidate.box;
    const Real side = side_of(box);
    // An IoU is at most the ratio of two widths, or of two heights, unless the areas underflow.
    const bool bounds_sizes =
        rule_.iou_threshold > Real{0x1p-10} && box.area(rule_.offset) > Real{0x1p-100};
    const Real ratio = rule_.iou_threshold * Real(0.99);
    // Of two boxes in conflict, one starts at most this share of the other's side after it.
    const Real slack = Real(1.001) - (bounds_sizes ? std::fmin(ratio, Real{1}) : 0);
    const int last = bounds_sizes ? level_of(side / ratio) : kTopLevel;
    for (int level = bounds_sizes ? level_of(side * ratio) : 0; level <= last; ++level) {
      if ((occupied >> level & 1) == 0) continue;
      const Real before = slack * std::ldexp(Real{1}, level - kUnitLevel);
      const int left = cell_of(box.x1 - before, level);
      const int right = cell_of(box.x1 + slack * side, level);
      const int bottom = cell_of(box.y1 + slack * side, level);
      for (int y = cell_of(box.y1 - before, level); y <= bottom; ++y) {
        for (int x = left; x <= right; ++x) {
          if (walk(bucket(level, y, x, candidate.label), budget)) return Verdict::kConflict;
          if (--budget < 0) return Verdict::kOverBudget;
        }
      }
    }
    return Verdict::kClear;
  }

 private:
  static constexpr int kUnitLevel = 32;  // its side is 1
  static constexpr int kTopLevel = 63;   // a single cell, for all that is too large for the others

  // At least `offset`, so that its rounding error is small beside it.
  [[nodiscard]] ENCODING_HOST_DEVICE Real side_of(const Box<Real>& box) const {
    return std::fmax(std::fmax(box.width(rule_.offset), box.height(rule_.offset)), rule_.offset);
  }

  ENCODING_HOST_DEVICE static int level_of(Real side) {
    const Real bounded = std::fmin(std::fmax(side, Real{0x1p-40}), Real{0x1p40});
    return clamp(std::ilogb(bounded) + 1 + kUnitLevel, 0, kTopLevel);
  }

  ENCODING_HOST_DEVICE static int cell_of(Real coordinate, int level) {
    if (level == kTopLevel) return 0;
    return locate(std::ldexp(coordinate, kUnitLevel + 1 - level), -kMaxSide, kMaxSide).cell;
  }

  // Multiplicative hashing, with odd constants whose bits look random.
  [[nodiscard]] ENCODING_HOST_DEVICE uint32_t bucket(int level, int y, int x, int64_t label) const {
    uint64_t mixed = static_cast<uint64_t>(label) * 0xd6e8feb86659fd93U + level;
    mixed = (mixed * 0x9e3779b97f4a7c15U + y) * 0xc2b2ae3d27d4eb4fU + x;
    return static_cast<uint32_t>((mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15U >> 32) & last_bucket_;
  }

  NmsRule<Real> rule_;
  uint32_t last_bucket_;
};

}  // namespace encoding_ops::kernels::detection
