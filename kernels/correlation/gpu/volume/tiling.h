// How a block of the volume's kernels divides its work and its shared memory.
//
// A block owns a *tile* of 16 to 128 *query* pixels. Each query is multiplied with a window of
// *key* pixels in the other map. The windows of neighbours overlap, so a *subtile* of 16 queries
// (the rows of one MMA) is multiplied with the union of its windows, the *key list*, as one dense
// GEMM:
//
//   k k k k k k k k k k
//   k Q Q Q Q Q Q Q Q k    A 2 x 8 subtile with 3 x 3 windows has 4 x 10 keys: those at the
//   k Q Q Q Q Q Q Q Q k    queries' own positions, and a halo. The GEMM gives 16 x 40 dot
//   k k k k k k k k k k    products, and each query keeps 9 of its 40.
//
// A warp owns one subtile. In a tile of fewer than eight subtiles, the warps that share one each
// take a *split* of its key list, dealt out in chunks of 48 keys.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/correlation/gpu/block_sizes.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kSubtilePixels = 16;
inline constexpr int kChunkKeys = 48;
inline constexpr int kChunksPerWarp = 3;  // 72 accumulators for each lane
inline constexpr int kKeysPerWarp = kChunkKeys * kChunksPerWarp;
inline constexpr int kMaxStepsPerStage = 16;

// A *place* is a position within the tile. Pixels are numbered row by row within the tile, and MMA
// rows likewise within their subtile.
struct Tiling {
  int log2_height;
  int log2_width;
  int log2_subtile_width;

  [[nodiscard]] ENCODING_HOST_DEVICE Point extent() const {
    return {1 << log2_height, 1 << log2_width};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Point subtile_extent() const {
    return {kSubtilePixels >> log2_subtile_width, 1 << log2_subtile_width};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int log2_pixels() const { return log2_height + log2_width; }
  [[nodiscard]] ENCODING_HOST_DEVICE int log2_subtiles() const { return log2_pixels() - 4; }
  [[nodiscard]] ENCODING_HOST_DEVICE int pixels() const { return 1 << log2_pixels(); }
  [[nodiscard]] ENCODING_HOST_DEVICE int subtiles() const { return 1 << log2_subtiles(); }
  [[nodiscard]] ENCODING_HOST_DEVICE int log2_splits() const { return 3 - log2_subtiles(); }
  [[nodiscard]] int max_keys() const { return kKeysPerWarp << log2_splits(); }

  [[nodiscard]] ENCODING_HOST_DEVICE Point place_of(int pixel) const {
    return {pixel >> log2_width, pixel & (extent().x - 1)};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Point place_of(int subtile, int mma_row) const {
    const int column = subtile << log2_subtile_width;
    return {(column >> log2_width) * subtile_extent().y + (mma_row >> log2_subtile_width),
            (column & (extent().x - 1)) + (mma_row & (subtile_extent().x - 1))};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int subtile_at(Point place) const {
    const int row = place.y >> (4 - log2_subtile_width);
    return pixel_at({row, place.x}) >> log2_subtile_width;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int mma_row_at(Point place) const {
    return ((place.y << log2_subtile_width) + (place.x & (subtile_extent().x - 1))) %
           kSubtilePixels;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int pixel_at(Point place) const {
    return (place.y << log2_width) + place.x;
  }
};

// An *smem row* holds one pixel's channels for one pipeline stage. Its pitch is an odd number of
// vectors, so that neighbouring rows have no bank conflicts.
ENCODING_HOST_DEVICE constexpr int smem_row_pitch(int steps) {
  return steps * kStepBytes + kVectorBytes;
}

// The staging buffer (staging.cuh) has a row for each query, with an element for each key of its
// subtile. The padding reduces bank conflicts, both among the lanes of an MMA and among adjacent
// pixels.
struct StagingShape {
  int list_width;  // the key list is a rectangle of pixels, numbered row by row
  int list_length;
  int pitch;

  ENCODING_HOST_DEVICE StagingShape(const Tiling& tiling, Point window)
      : list_width(tiling.subtile_extent().x + window.x - 1),
        list_length((tiling.subtile_extent().y + window.y - 1) * list_width),
        pitch((list_length + kChunkKeys - 1) / kChunkKeys * kChunkKeys + 8) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int row_start(int subtile, int mma_row) const {
    return (subtile * kSubtilePixels + mma_row) * pitch + 2 * subtile;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int elements(int subtiles) const {
    return row_start(subtiles, 0);
  }
};

// In the backward kernel, each warp stores the partial sums of its split for one step.
template <typename T>
inline constexpr int kPartialPitch = kStepChannels<T> * (sizeof(T) == 8 ? 8 : 4) + kVectorBytes;
template <typename T>
inline constexpr int kPartialBytes = kWarps * kSubtilePixels * kPartialPitch<T>;

struct SharedNeeds {
  int64_t smem_rows;  // not counting the row of zeros
  int64_t steps;      // that cover all of the block's channels
  int64_t partial_bytes = 0;
  int64_t staging_bytes = 0;
};

// Byte offsets into dynamic shared memory:
//
//   0                  kPixelIndices        partials                  stages               bytes
//   | each warp's keys | smem rows' pixels  | partial sums (backward) | one or two stages  |
//                                           | staging buffer                               |
//
// The staging buffer is never live together with the partial sums or the stages, so it overlays
// them.
struct SharedLayout {
  static constexpr int kPixelIndices = sizeof(int) * kWarps * kKeysPerWarp;

  int partials;
  int stages;
  int bytes;

  // Asks for enough to hold all steps in one stage, but for no more than `budget`. Returns nothing
  // if even a single step does not fit.
  static std::optional<SharedLayout> of(const SharedNeeds& needs, int budget) {
    const int64_t partials =
        kPixelIndices + round_up(needs.smem_rows * int{sizeof(int)}, kVectorBytes);
    const int64_t stages = partials + needs.partial_bytes;
    const auto bytes_with = [&](int pitch) {
      return std::max(stages + (needs.smem_rows + 1) * pitch, partials + needs.staging_bytes);
    };
    if (bytes_with(smem_row_pitch(1)) > budget) return {};
    const int64_t wanted = needs.steps > kMaxStepsPerStage
                               ? budget
                               : bytes_with(smem_row_pitch(static_cast<int>(
                                     std::bit_ceil(static_cast<uint64_t>(needs.steps)))));
    return SharedLayout{static_cast<int>(partials), static_cast<int>(stages),
                        static_cast<int>(std::min<int64_t>(wanted, budget))};
  }
};

struct BlockPlan {
  Tiling tiling;
  SharedLayout shared;
};

}  // namespace encoding_ops::kernels::correlation
