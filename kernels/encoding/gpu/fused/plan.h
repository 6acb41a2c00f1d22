// The fused GPU kernel's entry point, compile-time traits and launch plan. It is plain C++, so that
// plans are tested without a GPU. kernel.cuh explains the kernel.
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
// Bytes in a row of a shared-memory table: 32 floats, padded against bank conflicts.
inline constexpr int kTablePitch = kFusedCodewords * 4 + 16;

// A warp's kSliceFeatures features of kCount positions or codewords, as a matrix in shared memory.
// It has the same orientation as in global memory, and its rows are padded by 16 bytes.
template <typename T, bool kIsNchw, int kCount, int kSliceFeatures>
struct SliceLayout {
  using Element = T;
  static constexpr bool kNchw = kIsNchw;
  static constexpr int kPositions = kCount;
  static constexpr int kSlice = kSliceFeatures;
  static constexpr int kRows = kNchw ? kSlice : kPositions;
  static constexpr int kColumns = kNchw ? kPositions : kSlice;
  static constexpr int kPitch = kColumns * sizeof(T) + 16;
  static constexpr int kBytes = kRows * kPitch;
};

template <typename Stored, int kSlice>
using CodewordLayout = SliceLayout<Stored, false, kFusedCodewords, kSlice>;

// All that the kernel knows at compile time. That includes the task: if it is only known at run
// time, the main loop spills registers.
//
// kIsExact says that the MMA operands are exact as they are: x, c, G and any given assignments are
// all bfloat16, and the task computes no distance. They then need neither a centre nor a low part.
template <typename T, Task kTheTask, bool kNchw, int kSlice, bool kIsExact = false>
struct FusedTraits : SliceLayout<T, kNchw, 64 / sizeof(T), kSlice> {
  using FusedTraits::SliceLayout::kBytes;
  using FusedTraits::SliceLayout::kPositions;
  static constexpr Task kTask = kTheTask;
  static constexpr bool kExact = kIsExact;
  static constexpr bool kExactWeights = kExact && kTask != Task::kEncodeBackward;
  static constexpr int kBlocksPerMultiprocessor = kSlice == 16 ? 2 : 1;
  static constexpr int kStageBytes = kFusedWarps * kBytes;
  // c and G pass through one warp's *staging buffer* on their way into its registers: side by side
  // with kExact, and otherwise one after the other.
  static constexpr int kStagingBytes =
      kExact ? 2 * CodewordLayout<T, kSlice>::kBytes : CodewordLayout<float, kSlice>::kBytes;
  // The registers hold two (K, D) matrices of 32-bit values. A task that needs a third keeps it in
  // memory, as the *stash* (warp_slice.cuh).
  static constexpr bool kHasStash = is_backward(kTask) && Steps::of(kTask).has_weights && !kExact;
  static constexpr int kStashBytes = kHasStash ? kFusedWarps * kSlice * kFusedCodewords * 4 : 0;

  static constexpr int kRowBytes = kFusedCodewords * 4;  // 32 floats, without padding

  // The layout of shared memory, with K and D padded to the kernel's limits:
  //
  //   centre                (D)                    see centre.h
  //   constants             (warps, K)             each slice's partial sums of them
  //   warp totals, totals   (warps, 3, K), (3, K)  the sums over positions of weighing.cuh
  //   weight sums           (positions)            the tile's weights, summed over codewords
  //   weights, assignments  (positions, K) each    the tile's, as MMA operands
  //   projections           (warps, positions, K)  each slice's partial sums of them
  //   stages                (stages, warps)        slices of x
  //   staging buffers       (warps, K, slice)      over the two above, if there is no other room
  //   stash                 (K, D)                 in global memory, if there is no room
  //
  // SharedPlan places the last three.
  static constexpr int kCentreOffset = 0;
  static constexpr int kConstantsOffset = kCentreOffset + kFusedWarps * kSlice * 4;
  static constexpr int kWarpTotalsOffset = kConstantsOffset + kFusedWarps * kRowBytes;
  static constexpr int kTotalsOffset = kWarpTotalsOffset + kFusedWarps * 3 * kRowBytes;
  static constexpr int kWeightSumsOffset = kTotalsOffset + 3 * kRowBytes;
  static constexpr int kWeightsOffset = kWeightSumsOffset + kPositions * 4;
  static constexpr int kAssignmentsOffset = kWeightsOffset + kPositions * kTablePitch;
  static constexpr int kProjectionsOffset = kAssignmentsOffset + kPositions * kTablePitch;
  static constexpr int kStagesOffset =
      kProjectionsOffset + (Steps::of(kTask).projects ? kFusedWarps * kPositions * kRowBytes : 0);
};

// A block's tiles: `count` of them, `stride` apart. After an image's last tile comes the next
// image's first.
struct TileRange {
  int image;
  int first_tile;
  int stride;
  int count;
};

// The part of the layout of shared memory that depends on how much the GPU has.
struct SharedPlan {
  int stages = 0;
  int staging_offset = 0;
  bool staging_overlaps_stages = false;
  bool staging_overlaps_first_stage = false;
  int stash_offset = 0;  // 0 if the stash is in global memory
  int bytes = 0;
};

struct FusedPlan {
  int tiles_per_image = 0;
  // Each block gets an equal range of work *units*. An image has a unit for each tile, and perhaps
  // one of padding, which accounts for the time that a block takes to change images.
  int units_per_image = 0;
  int units = 0;
  int units_per_block = 0;
  int blocks = 0;
  Divisor by_units_per_image{1};
  Divisor by_units_per_block{1};

  SharedPlan shared{};

  // A *partial* is a (K, D) partial sum in global memory. Forward, a block has two, for the images
  // that it shares with the blocks before and after it. Backward, a block group has one.
  int vectors_per_partial = 0;  // of four floats
  int partials = 0;
  int partials_per_block = 2;  // or one, if no block has parts of two images
  int blocks_per_group = 1;
  // In the final reduction a warp takes a *chunk* of adjacent vectors, and this many of its lanes
  // share the partials of each vector.
  int log2_lanes_per_vector = 0;
  Divisor by_chunks_per_partial{1};

  [[nodiscard]] bool splits_images() const { return units_per_block % units_per_image != 0; }

  [[nodiscard]] ENCODING_HOST_DEVICE int blocks_in(int count) const {
    return static_cast<int>(static_cast<unsigned>(count) / by_units_per_block);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int images_in(int count) const {
    return static_cast<int>(static_cast<unsigned>(count) / by_units_per_image);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int first_block(int image) const {
    return blocks_in(image * units_per_image);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int last_block(int image) const {
    return blocks_in(image * units_per_image + tiles_per_image - 1);
  }

  // Blocks that lie wholly within one image interleave their tiles. What they access at one time is
  // then adjacent in memory, even in NCHW, where a tile is a short segment of each row.
  [[nodiscard]] ENCODING_HOST_DEVICE TileRange range(int block) const {
    const int begin = block * units_per_block;
    const int image = images_in(begin);
    const int image_begin = image * units_per_image;
    const int tile = begin - image_begin;
    if (tile + units_per_block <= tiles_per_image) {
      const int earlier = blocks_in(tile);
      const int later = blocks_in(tiles_per_image - tile) - 1;
      return {image, tile - earlier * units_per_block + earlier, earlier + 1 + later,
              units_per_block};
    }
    const int end = clamp(begin + units_per_block, 0, units);
    const int padding = (images_in(end) - image) * (units_per_image - tiles_per_image);
    const bool starts_on_padding = tile == tiles_per_image;
    return {starts_on_padding ? image + 1 : image, starts_on_padding ? 0 : tile, 1,
            end - begin - padding};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int forward_partial(int block, bool starts_image) const {
    return block * partials_per_block + (starts_image ? partials_per_block - 1 : 0);
  }
  // Where a block writes its K assignment totals of an image (aggregate_backward.cuh). Along the
  // batch, each new pair has a later image or a later block, so image + block is unique.
  [[nodiscard]] ENCODING_HOST_DEVICE static int64_t assignment_totals_offset(int64_t image,
                                                                             int block) {
    return (image + block) * kFusedCodewords;
  }
};

namespace detail {

// With a partial for each block, encode's backward pass could need much more memory than dx alone.
// Block groups bring the partials down towards a twelfth of x. The blocks of a group take turns, so
// their number is limited.
inline int blocks_per_group_for(int64_t ungrouped_bytes, int64_t x_bytes) {
  constexpr int64_t kNegligibleBytes = int64_t{4} << 20;
  if (ungrouped_bytes <= kNegligibleBytes) return 1;
  return static_cast<int>(std::min<int64_t>(ceil_div(12 * ungrouped_bytes, x_bytes), 4));
}

// Fits a block that can use `wanted_stages` into `budget` bytes. Two stages come first, then the
// stash, then staging buffers of their own, and then a third stage.
template <typename Traits>
std::optional<SharedPlan> plan_shared(int budget, int wanted_stages) {
  constexpr int kStagingBytes = kFusedWarps * Traits::kStagingBytes;
  const auto stages_in = [](int bytes) {
    return (bytes - Traits::kStagesOffset) / Traits::kStageBytes;
  };
  const auto suffices = [&](int bytes, int stages) {
    return stages_in(bytes) >= stages && bytes - kStagingBytes >= Traits::kProjectionsOffset;
  };
  if (!suffices(budget, 1)) return {};

  const int enough = std::min(wanted_stages, 2);
  const int stash_bytes = suffices(budget - Traits::kStashBytes, enough) ? Traits::kStashBytes : 0;
  const int room = budget - stash_bytes;
  const int beside_staging = stages_in(room - kStagingBytes);
  const int stages =
      std::min(beside_staging >= enough ? beside_staging : stages_in(room), wanted_stages);
  const int stages_end = Traits::kStagesOffset + stages * Traits::kStageBytes;
  const int staging_offset = std::min(stages_end, room - kStagingBytes);
  const int end = staging_offset + kStagingBytes;
  return SharedPlan{
      .stages = stages,
      .staging_offset = staging_offset,
      .staging_overlaps_stages = staging_offset < stages_end,
      .staging_overlaps_first_stage = staging_offset < Traits::kStagesOffset + Traits::kStageBytes,
      .stash_offset = stash_bytes > 0 ? end : 0,
      .bytes = end + stash_bytes};
}

}  // namespace detail

template <typename Traits>
std::optional<FusedPlan> plan_fused(const Sizes& sizes, const GpuLimits& gpu) {
  const int64_t tiles_per_image = ceil_div(sizes.positions, Traits::kPositions);
  const int64_t tiles = sizes.images * tiles_per_image;
  constexpr int kMaxCount = std::numeric_limits<int>::max() / 4;  // the kernel counts in ints
  if (tiles > kMaxCount || sizes.positions > kMaxCount ||
      sizes.images * round_up(sizes.features, 16) > kMaxCount) {
    return {};
  }

  // The driver reserves 1 KB for each resident block, and the limit accounts for only the first.
  const auto budget_with = [&](int resident) {
    return ((gpu.shared_bytes_per_block - (resident - 1) * 1024) / resident) / 16 * 16;
  };
  const std::optional<SharedPlan> at_full_occupancy =
      detail::plan_shared<Traits>(budget_with(Traits::kBlocksPerMultiprocessor), 2);
  // With few tiles, the setup of a second resident block costs more than the block gains.
  const bool fills_gpu = tiles > int64_t{4} * gpu.multiprocessors;
  const int resident = fills_gpu && at_full_occupancy && at_full_occupancy->stages == 2
                           ? Traits::kBlocksPerMultiprocessor
                           : 1;
  const int64_t max_blocks = int64_t{resident} * gpu.multiprocessors;

  FusedPlan plan{.tiles_per_image = static_cast<int>(tiles_per_image)};
  plan.units_per_block = static_cast<int>(ceil_div(tiles, max_blocks));
  // Blocks that take whole images need no second kernel to add up E, which is worth a few tiles.
  const bool per_image = !is_backward(Traits::kTask);
  constexpr int kTilesPerLaunch = Traits::kSlice == 16 ? 3 : 1;
  const int64_t in_whole_images = round_up(plan.units_per_block, tiles_per_image);
  const bool takes_whole_images = per_image && Steps::of(Traits::kTask).pools &&
                                  in_whole_images - plan.units_per_block <= kTilesPerLaunch;
  if (takes_whole_images) plan.units_per_block = static_cast<int>(in_whole_images);
  const bool has_slack = !takes_whole_images && plan.units_per_block > 1 &&
                         tiles + sizes.images - 1 <= plan.units_per_block * max_blocks;
  const int padding_units = has_slack && tiles_per_image % plan.units_per_block != 0 ? 1 : 0;
  plan.units_per_image = plan.tiles_per_image + padding_units;
  plan.units = static_cast<int>(sizes.images) * plan.units_per_image - padding_units;
  plan.blocks = static_cast<int>(ceil_div(plan.units, plan.units_per_block));
  plan.by_units_per_image = Divisor(plan.units_per_image);
  plan.by_units_per_block = Divisor(plan.units_per_block);

  const int wanted_stages = std::min(plan.units_per_block, kMaxStages);
  std::optional<SharedPlan> shared =
      detail::plan_shared<Traits>(budget_with(resident), wanted_stages);
  if (!shared) return {};
  // The next image's G would overwrite any of its tiles that were fetched ahead.
  if (shared->staging_overlaps_stages && Steps::of(Traits::kTask).has_gradient &&
      plan.tiles_per_image < shared->stages) {
    shared = detail::plan_shared<Traits>(budget_with(resident), plan.tiles_per_image);
  }
  plan.shared = shared.value_or(SharedPlan{});

  plan.vectors_per_partial = static_cast<int>(round_up(sizes.features, 16) * kFusedCodewords / 4);
  if (Traits::kTask == Task::kEncodeBackward) {
    const int64_t elements = sizes.images * sizes.positions * sizes.features;
    plan.blocks_per_group =
        detail::blocks_per_group_for(int64_t{16} * plan.vectors_per_partial * plan.blocks,
                                     elements * sizeof(typename Traits::Element));
  }
  if (takes_whole_images || plan.units_per_image % plan.units_per_block == 0)
    plan.partials_per_block = 1;
  plan.partials = per_image ? plan.partials_per_block * plan.blocks
                            : static_cast<int>(ceil_div(plan.blocks, plan.blocks_per_group));
  const int64_t vectors = (per_image ? sizes.images : 1) * plan.vectors_per_partial;
  const int64_t lanes_per_vector =
      clamp(int64_t{plan.blocks} * kFusedThreads / vectors, 1, kWarpSize / 2);
  plan.log2_lanes_per_vector =
      static_cast<int>(std::bit_width(static_cast<uint64_t>(lanes_per_vector))) - 1;
  plan.by_chunks_per_partial =
      Divisor((plan.vectors_per_partial << plan.log2_lanes_per_vector) / kWarpSize);
  return plan;
}

}  // namespace encoding_ops::kernels::encoding
