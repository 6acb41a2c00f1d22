// Which kernels a pooler takes on the GPU, and how they divide the work. The host knows only
// sizes: reading the rois would synchronise.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/core/gpu/limits.h"
#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels::detection {

struct ForwardSizes {
  int64_t channels;
  int64_t values;      // of the output
  int64_t max_points;  // the samples or pixels of a bin, if its roi covers the map
  bool vectorized;     // forward.cuh would read the map in vectors
};

// How many lanes of subwarp_forward.cuh should share each value, or 0 if forward.cuh should run.
inline unsigned lanes_per_value(const ForwardSizes& sizes) {
  constexpr int64_t kMaxThreads = 1 << 21;  // cheap even if the rois turn out to be small
  constexpr int64_t kMinPointsPerLane = 16;
  const auto lanes = static_cast<unsigned>(std::min(
      {kMaxThreads / sizes.values, sizes.max_points / kMinPointsPerLane, int64_t{kWarpSize}}));
  if (lanes > 1) return std::bit_floor(lanes);
  // A vector saves arithmetic only if it holds several channels. And if they lie in different
  // planes, large bins of them overflow the L1 cache.
  constexpr int64_t kLargeBin = 256;
  const bool by_value = sizes.channels == 1 || (!sizes.vectorized && sizes.max_points >= kLargeBin);
  return by_value && sizes.values <= INT32_MAX ? 1 : 0;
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
// The costs are nanoseconds of an H100, fitted to the benchmark's random shapes.
inline bool prefers_scatter(const BackwardSizes& sizes) {
  if (sizes.channels <= kFewChannels) return true;
  // The scatter's sums would take over 1 GB, which the time saved is not worth.
  constexpr int64_t kMaxElements = 1 << 27;
  if (sizes.pixels * sizes.channels > kMaxElements) return false;
  const auto real = [](int64_t count) { return static_cast<double>(count); };

  const double chunks =
      real(ceil_div(sizes.channels * sizes.element_bytes, int64_t{kWarpSize} * kVectorBytes));
  const double tiles = real(sizes.pixels) / (sizes.element_bytes == 2 ? 8 : 16);
  const double per_tile = 2.4 + 0.25 * real(sizes.regions) / (kWarpSize * kWarpSize);
  const double gather = chunks * (tiles * per_tile + 0.66 * real(sizes.bins));

  const double elements = real(sizes.pixels) * real(sizes.channels);
  const double values = real(sizes.bins) * real(sizes.channels);
  const double terms = values * sizes.terms_per_bin;
  const double touched = std::min(elements, 4 * terms);
  const double scatter =
      10'000 + 0.002 * elements + 0.006 * touched + 0.014 * values + 0.001 * terms;
  return scatter < gather;
}

// Whether roi_pool's gradient is so nearly empty that sparse_gather.cuh should fill it. That visits
// every roi for each value. And if all bins meet in one pixel, one thread adds them up, which must
// take no longer than the other kernels take to write the map.
inline bool is_sparse(int64_t rois, int64_t bins, int64_t pixels, int64_t channels) {
  constexpr int64_t kElementsPerSerialTerm = 4096;
  return bins <= pixels / 4 / rois && bins <= pixels * channels / kElementsPerSerialTerm;
}

// Up to this size, the scatter's sums stay in the L2 cache, and zeroing them all is cheap.
inline constexpr int64_t kMaxZeroedBytes = 20 << 20;

// How many copies the scatter keeps of its `sums`, for a gradient of so many `values`. Zeroing and
// reading the copies must cost little beside the terms.
inline int copies_of_sums(int64_t sums, int64_t sum_bytes, int64_t values) {
  constexpr int64_t kMaxCopies = 8;
  return static_cast<int>(std::clamp<int64_t>(
      std::min(kMaxZeroedBytes / (sums * sum_bytes), 2 * values / sums), 1, kMaxCopies));
}

inline constexpr int kMaxSlices = 1024;  // twice the blocks that an H100 holds
inline constexpr int kSamplesPerSlice = 4;

// How many slices the gather's crowded strips may have in all (strip_split.cuh). Each slice costs a
// block for each chunk of channels, and scratch memory the size of 64 bins' gradients.
inline int slice_capacity(int64_t bins, int64_t chunks) {
  constexpr int kMinBinsPerSlice = 256;
  constexpr int kMinCapacity = 4;
  const int64_t capacity = std::min(bins / kMinBinsPerSlice, kMaxSlices / chunks);
  return capacity < kMinCapacity ? 0 : static_cast<int>(capacity);
}

// A strip with this many samples is crowded. If whole strips already fill the GPU, splitting them
// all would only add work, so it must also stand out from the others.
inline int crowded_samples(int capacity, int64_t strips, int64_t chunks) {
  constexpr int kBlocksToFillGpu = 384;
  const int64_t samples = int64_t{capacity} * kSamplesPerSlice;
  const int64_t above_the_mean = strips * chunks < kBlocksToFillGpu ? 0 : 3 * samples / strips;
  return std::max(2 * kSamplesPerSlice, static_cast<int>(above_the_mean));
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
