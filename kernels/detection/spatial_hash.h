// A hierarchical spatial hash of NMS's kept boxes. It saves most IoU tests if there are many.
//
// Each level is a uniform grid with a *side*, a power of two, and with cells half that wide. A box
// belongs to the first level whose side exceeds its width and its height, and there to the cell of
// its top left corner. Level, cell and label are hashed to a bucket. Boxes with a high IoU are
// alike in size and position, so a search visits a few cells of a few levels.
//
// This class only computes buckets. Each device stores their chains in its own way.
#pragma once

#include "kernels/core/bilinear.h"
#include "kernels/detection/nms.h"

namespace encoding_ops::kernels::detection {

enum class SearchResult : uint8_t { kNotSuppressed, kSuppressed, kOverBudget };

template <typename Real>
class SpatialHash {
 public:
  // A bit for each level.
  using Levels = unsigned long long;

  // `buckets` is a power of two.
  SpatialHash(NmsRule<Real> rule, int64_t buckets)
      : rule_(rule), last_bucket_(static_cast<uint32_t>(buckets - 1)) {}

  // The candidate must have an area, here and below.
  [[nodiscard]] ENCODING_HOST_DEVICE Levels level_bit_of(const Candidate<Real>& candidate) const {
    return Levels{1} << level_of(side_of(candidate.box));
  }

  [[nodiscard]] ENCODING_HOST_DEVICE uint32_t bucket_of(const Candidate<Real>& candidate) const {
    const int level = level_of(side_of(candidate.box));
    return bucket(level, cell_of(candidate.box.y1, level), cell_of(candidate.box.x1, level),
                  candidate.label);
  }

  // Calls search_bucket(bucket, budget) for every bucket that may hold a box that suppresses the
  // candidate, until it returns true. Each bucket costs 1 of the budget, and search_bucket()
  // subtracts 1 for each entry. When the budget runs out, the caller falls back to a linear scan.
  template <typename SearchBucket>
  [[nodiscard]] ENCODING_HOST_DEVICE SearchResult search(const Candidate<Real>& candidate,
                                                         Levels occupied, int budget,
                                                         const SearchBucket& search_bucket) const {
    const Box<Real>& box = candidate.box;
    const Real side = side_of(box);
    // An IoU is at most the ratio of two widths, or of two heights, unless the areas underflow.
    const bool bounds_sizes =
        rule_.iou_threshold > Real{0x1p-10} && box.area(rule_.offset) > Real{0x1p-100};
    const Real ratio = rule_.iou_threshold * Real(0.99);
    // If two boxes have an IoU above the threshold, neither starts more than `reach` times the
    // other's side after the other.
    const Real reach = Real(1.001) - (bounds_sizes ? std::fmin(ratio, Real{1}) : 0);
    const int last = bounds_sizes ? level_of(side / ratio) : kTopLevel;
    for (int level = bounds_sizes ? level_of(side * ratio) : 0; level <= last; ++level) {
      if ((occupied >> level & 1) == 0) continue;
      const Real before = reach * std::ldexp(Real{1}, level - kUnitLevel);
      const int left = cell_of(box.x1 - before, level);
      const int right = cell_of(box.x1 + reach * side, level);
      const int bottom = cell_of(box.y1 + reach * side, level);
      for (int y = cell_of(box.y1 - before, level); y <= bottom; ++y) {
        for (int x = left; x <= right; ++x) {
          if (search_bucket(bucket(level, y, x, candidate.label), budget)) {
            return SearchResult::kSuppressed;
          }
          if (--budget < 0) return SearchResult::kOverBudget;
        }
      }
    }
    return SearchResult::kNotSuppressed;
  }

 private:
  static constexpr int kUnitLevel = 32;  // its side is 1
  static constexpr int kTopLevel = 63;   // a single cell, for boxes too large for the other levels

  // The longer side. It is at least `offset`, so the error of adding `offset` is small beside it.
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
