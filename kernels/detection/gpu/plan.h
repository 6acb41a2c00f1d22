// Which kernels a pooler takes on the GPU, and how they divide the work. The host knows only
// sizes: reading the rois would synchronise.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "kernels/core/gpu/limits.h"
#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels::detection {

inline int tuning(const char* name, int fallback) {
  const char* const value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : fallback;
}

// How many lanes should share each of `values` outputs, whose bins have at most `max_points`
// samples or pixels. Returns 0 if forward.cuh should run instead of subwarp_forward.cuh.
inline unsigned lanes_per_value(int64_t values, int64_t max_points) {
  if (const int forced = tuning("DET_LANES", 0)) return std::max(forced, 0);
  constexpr int64_t kMaxThreads = 1 << 21;  // cheap even if the rois turn out to be small
  constexpr int64_t kMinPointsPerLane = 16;
  const auto lanes = static_cast<unsigned>(
      std::min({kMaxThreads / values, max_points / kMinPointsPerLane, int64_t{kWarpSize}}));
  return lanes < 2 ? 0 : std::bit_floor(lanes);
}

struct BackwardSizes {
  int64_t channels;
  int element_bytes;
  int64_t pixels;     // of all images and levels
  int64_t bins;       // of all rois
  int64_t regions;    // that the gather would index
  int terms_per_bin;  // an estimate of how many pixels each adds to
};

// With this many channels or fewer, at least 28 of the gather's 32 lanes would be idle.
inline constexpr int kFewChannels = 16;

// Whether scatter.cuh should be faster than gather.cuh. The gather pays for each warp, however few
// of its lanes have channels, and every tile searches all regions. The scatter pays for each term.
// The costs are nanoseconds of a whole H100.
inline bool prefers_scatter(const BackwardSizes& sizes) {
  if (const int forced = tuning("DET_PATH", 0)) return forced == 1;
  if (sizes.channels <= kFewChannels) return true;
  const auto real = [](int64_t count) { return static_cast<double>(count); };

  const double chunks =
      real(ceil_div(sizes.channels * sizes.element_bytes, int64_t{kWarpSize} * kVectorBytes));
  const double tiles = real(sizes.pixels) / (sizes.element_bytes == 2 ? 8 : 16);
  const double per_tile = 1.7 + 0.25 * real(sizes.regions) / (kWarpSize * kWarpSize);
  const double gather = chunks * (tiles * per_tile + 0.4 * real(sizes.bins));

  const double elements = real(sizes.pixels) * real(sizes.channels);
  const double terms = real(sizes.bins) * real(sizes.channels) * sizes.terms_per_bin;
  const double touched = std::min(elements, 16 * terms);
  const double scatter = 10'000 + elements / 700 + terms / 200 + touched / 100;
  return scatter < gather;
}

// How many slices the gather's crowded strips may have in all (strip_split.cuh). Each slice costs a
// block for each chunk of channels, and scratch memory the size of 64 bins' gradients.
inline constexpr int kMaxSlices = 1024;  // twice the blocks that an H100 holds

inline int slice_capacity(int64_t bins, int64_t chunks) {
  const int kMinBinsPerSlice = tuning("DET_SLICE", 256);
  constexpr int kMinCapacity = 4;
  const int64_t capacity = std::min(bins / kMinBinsPerSlice, kMaxSlices / chunks);
  return capacity < kMinCapacity ? 0 : static_cast<int>(capacity);
}

// `rows` cut into as few bands as have at most `max_rows` each, all but the last of equal height.
struct RowBands {
  RowBands(int rows, int max_rows)
      : count(static_cast<int>(ceil_div(rows, max_rows))),
        height(static_cast<int>(ceil_div(rows, count))) {}

  int count;
  int height;
};

}  // namespace encoding_ops::kernels::detection
