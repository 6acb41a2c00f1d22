// Serves a tile whose windows may lie anywhere. With a smooth flow that takes one pass. Windows
// that are too far from the others, as across a motion boundary, wait for a later one.
#pragma once

#include "kernels/correlation/gpu/lookup_plan.h"
#include "kernels/correlation/gpu/windows.cuh"

namespace encoding_ops::kernels::correlation {

class Passes {
 public:
  // `origin` is that of member lane % 16's window, and `frame` the extent of the listed map.
  __device__ Passes(const Block& block, int box_side, Point frame, Point window, Point origin,
                    bool takes_part)
      : block_(block),
        box_side_(box_side),
        frame_(frame),
        window_(window),
        origin_(origin),
        waits_(takes_part) {}

  // All threads call it together. It has barriers, after which the last pass's memory is free.
  __device__ __forceinline__ bool next() {
    if (!any_waits_) return false;
    choose_members();
    const Note mine{members(chosen_), members(waits_ && !chosen_)};
    __syncthreads();
    if (block_.split() == 0 && lane_index() == 0) {
      store_shared(note_of(block_.group()), box_);
      store_shared(note_of(block_.group()) + sizeof(Box), mine);
    }
    __syncthreads();
    choose_groups();
    waits_ = waits_ && !chosen_;
    return true;
  }

  [[nodiscard]] __device__ bool serves_own_pixel() const { return serves_own_pixel_; }

  [[nodiscard]] __device__ Region region() const {
    return {covered_, unsigned(covered_.top) * frame_.x + covered_.left, unsigned(frame_.x), 1};
  }

  [[nodiscard]] __device__ Windows windows() const {
    const Point origin = chosen_ ? origin_ : Windows::nowhere();
    return {window_, box_, of_lane(origin, Block::member(0)), of_lane(origin, Block::member(1))};
  }

 private:
  struct Note {
    unsigned chosen;
    unsigned waiting;
  };

  __device__ static unsigned members(bool holds) { return __ballot_sync(~0U, holds) & 0xffff; }
  __device__ static Point of_lane(Point point, int lane) {
    return {__shfl_sync(~0U, point.y, lane), __shfl_sync(~0U, point.x, lane)};
  }
  [[nodiscard]] __device__ SharedAddress note_of(int group) const {
    return block_.notes() + group * GroupNote::kBytes;
  }
  [[nodiscard]] __device__ Box box_of_chosen() const {
    return (chosen_ ? Box::at(origin_, window_) : Box::none()).merged_over_lanes<kGroupPixels>();
  }

  // All that wait, or else those near the first of them.
  __device__ __forceinline__ void choose_members() {
    chosen_ = waits_;
    box_ = box_of_chosen();
    if (Windows::listable(box_).area() <= min(block_.tiling().longest_list(), most_slots())) return;
    const Point distance = origin_ - of_lane(origin_, __ffs(members(waits_)) - 1);
    chosen_ = waits_ && 2 * abs(distance.y) <= box_side_ - window_.y &&
              2 * abs(distance.x) <= box_side_ - window_.x;
    box_ = box_of_chosen();
  }

  // As many as there are slots for.
  __device__ __forceinline__ void choose_groups() {
    const Tiling& tiling = block_.tiling();
    const Point own = tiling.place_of(block_.own_pixel());
    covered_ = Box::none();
    any_waits_ = serves_own_pixel_ = false;
#pragma unroll 1
    for (int group = 0; group < tiling.groups(); ++group) {
      const Box box = load_shared<Box>(note_of(group)).clipped(Box::at({0, 0}, frame_));
      const auto note = load_shared<Note>(note_of(group) + sizeof(Box));
      const Box grown = box.area() == 0 ? covered_ : covered_.merged(box);
      const bool fits = grown.area() <= most_slots();
      any_waits_ |= !fits || note.waiting != 0;
      if (fits) {
        covered_ = grown;
        if (group == tiling.group_at(own)) serves_own_pixel_ = note.chosen >> tiling.member_at(own) & 1;
      } else if (group == block_.group()) {
        chosen_ = false;
        box_ = Box::none();
      }
    }
  }

  [[nodiscard]] __device__ int most_slots() const { return block_.plan.listed_slots; }

  const Block& block_;
  int box_side_;
  Point frame_;
  Point window_;
  Point origin_;
  bool waits_;
  bool any_waits_ = true;
  bool chosen_;
  bool serves_own_pixel_;
  Box box_;      // of this warp's group
  Box covered_;  // by the block, within the frame
};

}  // namespace encoding_ops::kernels::correlation
