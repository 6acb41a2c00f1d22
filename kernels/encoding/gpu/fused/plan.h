// The fused GPU kernel's entry point and launch plan. Host code, but for the plan's accessors.
//
// A block takes a run of *tiles*, each a few positions of one image with all their features. Each
// of its warps owns a *slice* of the features, from loading x to storing dx.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <optional>

#include "kernels/core/gpu/limits.h"
#include "kernels/core/integer.h"
#include "kernels/encoding/encoding.h"

namespace encoding_ops::kernels::encoding {

// Returns false, having queued nothing, if the sizes or the GPU do not suit the kernel.
template <typename T>
bool run_fused(const CudaContext& context, const GpuLimits& gpu, const Params<T>& params);

inline constexpr int kFusedWarps = 8;
inline constexpr int kFusedThreads = kFusedWarps * kWarpSize;
inline constexpr int kFusedCodewords = 32;
inline constexpr int kMaxStages = 3;
// A row of codeword values, and 16 bytes that move the next row to other banks.
inline constexpr int kTablePitch = kFusedCodewords * 4 + 16;

// A warp's slice of kCount vectors of features, as a matrix in shared memory that has the same
// orientation as in global memory.
template <typename T, bool kIsPlanar, int kCount, int kSliceFeatures>
struct SliceLayout {
  using Element = T;
  static constexpr bool kPlanar = kIsPlanar;
  static constexpr int kPositions = kCount;
  static constexpr int kSlice = kSliceFeatures;
  static constexpr int kRows = kPlanar ? kSlice : kPositions;
  static constexpr int kColumns = kPlanar ? kPositions : kSlice;
  static constexpr int kPitch = kColumns * sizeof(T) + 16;
  static constexpr int kBytes = kRows * kPitch;
};

template <typename Stored, int kSlice>
using CodewordLayout = SliceLayout<Stored, false, kFusedCodewords, kSlice>;

// All that the kernel knows at compile time. With kIsExact, the task squares nothing, and c, G and
// any assignments are bfloat16 like x: they go to the tensor cores as they are.
template <typename T, Task kTheTask, bool kPlanar, int kSlice, bool kIsExact = false>
struct FusedShape : SliceLayout<T, kPlanar, 64 / sizeof(T), kSlice> {
  using FusedShape::SliceLayout::kBytes;
  using FusedShape::SliceLayout::kPositions;
  static constexpr Task kTask = kTheTask;
  static constexpr bool kExact = kIsExact;
  static constexpr bool kExactWeights = kExact && kTask != Task::kEncodeBackward;
  static constexpr int kBlocksPerMultiprocessor = kSlice == 16 ? 2 : 1;
  static constexpr int kStageBytes = kFusedWarps * kBytes;
  // Of one warp. c and G pass through the same place on their way in: side by side if exact.
  static constexpr int kDirectionBytes =
      std::max(kSlice * kTablePitch, kExact ? 2 * CodewordLayout<T, kSlice>::kBytes
                                            : CodewordLayout<float, kSlice>::kBytes);

  // Byte offsets in shared memory.
  static constexpr int kRowBytes = kFusedCodewords * 4;
  static constexpr int kCentre = 0;                                          // (D)
  static constexpr int kConstants = kCentre + kFusedWarps * kSlice * 4;      // (warps, K)
  static constexpr int kWarpTotals = kConstants + kFusedWarps * kRowBytes;   // (warps, 3, K)
  static constexpr int kTotals = kWarpTotals + kFusedWarps * 3 * kRowBytes;  // (3, K)
  static constexpr int kWeightSums = kTotals + 3 * kRowBytes;                // (positions)
  static constexpr int kWeights = kWeightSums + kPositions * 4;              // (positions, K)
  static constexpr int kShares = kWeights + kPositions * kTablePitch;        // (positions, K)
  static constexpr int kDirections = kShares + kPositions * kTablePitch;     // (D, K)
  static constexpr int kProjections =
      kDirections + kFusedWarps * kDirectionBytes;  // (warps, positions, K)
  static constexpr int kStages =
      kProjections + (Steps::of(kTask).projects ? kFusedWarps * kPositions * kRowBytes : 0);
};

// A block's tiles. After an image's last one it goes on with the next image's first.
struct Run {
  int image;
  int first_tile;
  int stride;
  int count;
};

struct FusedPlan {
  int tiles_per_image = 0;
  // Work is dealt out in *lots*: an image has one for each tile, and perhaps an empty one, which
  // pays for a block's change to the next image.
  int lots_per_image = 0;
  int lots = 0;
  int share = 0;  // lots per block
  int blocks = 0;
  Divisor by_lots_per_image{1};
  Divisor by_share{1};

  int stages = 0;  // tiles of x in shared memory
  int shared_bytes = 0;

  // Pooled sums pass through *slots* of global memory. Forward, a block has two, for the images
  // that it shares with the blocks before and after. Backward, `turns` blocks add into one.
  int slot_vectors = 0;  // of four floats
  int slots = 0;
  int slots_per_block = 2;  // or one, if no block has two images
  int turns = 1;
  // In the end 2^log2_helpers lanes add up each vector's slots, and a warp takes a *group* of
  // vectors.
  int log2_helpers = 0;
  Divisor by_groups_per_slot{1};

  [[nodiscard]] ENCODING_HOST_DEVICE int shares_in(int count) const {
    return static_cast<int>(static_cast<unsigned>(count) / by_share);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int images_in(int count) const {
    return static_cast<int>(static_cast<unsigned>(count) / by_lots_per_image);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int first_block(int image) const {
    return shares_in(image * lots_per_image);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int last_block(int image) const {
    return shares_in(image * lots_per_image + tiles_per_image - 1);
  }

  // Blocks that lie wholly within one image take its tiles in rotation. What they touch at one
  // time is then adjacent in memory, also where a tile is only a short piece of each row.
  [[nodiscard]] ENCODING_HOST_DEVICE Run run(int block) const {
    const int begin = block * share;
    const int image = images_in(begin);
    const int image_begin = image * lots_per_image;
    const int tile = begin - image_begin;
    if (tile + share <= tiles_per_image) {
      const int earlier = shares_in(tile);
      const int later = shares_in(tiles_per_image - tile) - 1;
      return {image, tile - earlier * share + earlier, earlier + 1 + later, share};
    }
    const int end = clamp(begin + share, 0, lots);
    const int empty = (images_in(end) - image) * (lots_per_image - tiles_per_image);
    const bool skips = tile == tiles_per_image;
    return {skips ? image + 1 : image, skips ? 0 : tile, 1, end - begin - empty};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int forward_slot(int block, bool starts_image) const {
    return block * slots_per_block + (starts_image ? slots_per_block - 1 : 0);
  }
  // From one piece of work to the next, the image or the block goes up, so no two sums are equal.
  [[nodiscard]] ENCODING_HOST_DEVICE static int64_t share_totals_at(int64_t image, int block) {
    return (image + block) * kFusedCodewords;
  }
};

namespace detail {

// Blocks take turns where that keeps their slots below a twelfth of x, so that encode needs little
// more than dx. Each turn is a grid barrier.
inline int turns_for(int64_t slot_bytes_without_turns, int64_t x_bytes) {
  constexpr int64_t kNegligibleBytes = int64_t{4} << 20;
  if (slot_bytes_without_turns <= kNegligibleBytes) return 1;
  return static_cast<int>(std::min<int64_t>(ceil_div(12 * slot_bytes_without_turns, x_bytes), 5));
}

}  // namespace detail

template <typename Shape>
std::optional<FusedPlan> plan_fused(const Sizes& sizes, const GpuLimits& gpu) {
  const int64_t tiles_per_image = ceil_div(sizes.positions, Shape::kPositions);
  const int64_t tiles = sizes.images * tiles_per_image;
  constexpr int kMaxCount = std::numeric_limits<int>::max() / 4;  // the kernel counts in ints
  if (tiles > kMaxCount || sizes.positions > kMaxCount ||
      sizes.images * round_up(sizes.features, 16) > kMaxCount) {
    return {};
  }

  // Each resident block beyond the first costs 1 KB of the system's.
  const auto stages_with = [&](int resident) {
    const int budget = (gpu.shared_bytes_per_block - (resident - 1) * 1024) / resident;
    return (budget - Shape::kStages) / Shape::kStageBytes;
  };
  const int resident =
      stages_with(Shape::kBlocksPerMultiprocessor) >= 2 ? Shape::kBlocksPerMultiprocessor : 1;
  if (stages_with(resident) < 1) return {};
  const int64_t most_blocks = int64_t{resident} * gpu.multiprocessors;

  FusedPlan plan{.tiles_per_image = static_cast<int>(tiles_per_image)};
  plan.share = static_cast<int>(ceil_div(tiles, most_blocks));
  const bool has_slack = plan.share > 1 && tiles + sizes.images - 1 <= plan.share * most_blocks;
  const int empty_lots = has_slack && tiles_per_image % plan.share != 0 ? 1 : 0;
  plan.lots_per_image = plan.tiles_per_image + empty_lots;
  plan.lots = static_cast<int>(sizes.images) * plan.lots_per_image - empty_lots;
  plan.blocks = static_cast<int>(ceil_div(plan.lots, plan.share));
  plan.by_lots_per_image = Divisor(plan.lots_per_image);
  plan.by_share = Divisor(plan.share);
  plan.stages = std::min({stages_with(resident), plan.share, kMaxStages});
  plan.shared_bytes = Shape::kStages + plan.stages * Shape::kStageBytes;

  const bool per_image = !is_backward(Shape::kTask);
  plan.slot_vectors = static_cast<int>(round_up(sizes.features, 16) * kFusedCodewords / 4);
  if (Shape::kTask == Task::kEncodeBackward) {
    const int64_t elements = sizes.images * sizes.positions * sizes.features;
    plan.turns = detail::turns_for(int64_t{16} * plan.slot_vectors * plan.blocks,
                                   elements * sizeof(typename Shape::Element));
  }
  if (plan.lots_per_image % plan.share == 0) plan.slots_per_block = 1;
  plan.slots = per_image ? plan.slots_per_block * plan.blocks
                         : static_cast<int>(ceil_div(plan.blocks, plan.turns));
  const int64_t vectors = (per_image ? sizes.images : 1) * plan.slot_vectors;
  const int64_t helpers = clamp(int64_t{plan.blocks} * kFusedThreads / vectors, 1, kWarpSize / 2);
  plan.log2_helpers = static_cast<int>(std::bit_width(static_cast<uint64_t>(helpers))) - 1;
  plan.by_groups_per_slot = Divisor((plan.slot_vectors << plan.log2_helpers) / kWarpSize);
  return plan;
}

}  // namespace encoding_ops::kernels::encoding
