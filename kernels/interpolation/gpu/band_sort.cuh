// Builds the inverse index of small images in one launch, where the device-wide radix sort takes
// ten. It is a stable counting sort in which no block needs another's results.
//
// A block owns a *band* of 4,096 consecutive cells, and each of its warps 256 of them.
// 1. The block reads all the keys of the images that its band overlaps. It counts those of each of
//    its cells, and those that come before the band.
// 2. A scan turns the counts into the cells' starts.
// 3. Each warp goes in order through the range of keys in which its cells occur, and gives each of
//    its sources the next position of its cell. Under a smooth flow that range is a few rows.
//
// Every band of an image reads all its keys, so the work is quadratic in the image's size.
#pragma once

#include <climits>
#include <cub/block/block_scan.cuh>

#include "kernels/interpolation/gpu/inverse_index.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

inline constexpr int kLog2WarpCells = 8;
inline constexpr int kWarpCells = 1 << kLog2WarpCells;
inline constexpr int kBandWarps = 16;
inline constexpr int kBandThreads = kBandWarps * kWarpSize;
inline constexpr int kBandCells = kBandWarps * kWarpCells;

// A few bands beat the radix sort in any batch. More of them do only while its launches, and not
// the GPU's work, decide its time.
inline bool suits_band_sort(const InverseIndex& index) {
  constexpr int kFewBands = 4;
  constexpr int kMaxPairsOfBands = 512;
  const int64_t bands = ceil_div(index.cells_per_image(), kBandCells);
  return bands <= kFewBands || index.images * bands * bands <= kMaxPairsOfBands;
}

// Calls visit(position, cell) for each lane's key at first + lane, first + lane + step, and so on,
// with several loads in flight. A position from `end` on gets a cell beyond all others.
template <typename Visit>
__device__ __forceinline__ void for_each_key(const uint32_t* cells, int first, int end, int step,
                                             const Visit& visit) {
  constexpr int kLoadsInFlight = 8;
#pragma unroll 1
  for (; first < end; first += kLoadsInFlight * step) {
    uint32_t loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int position = first + i * step + lane_index();
      loaded[i] = INT_MAX;
      load_if(position < end, loaded[i], cells + position);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) visit(first + i * step + lane_index(), loaded[i]);
  }
}

// Of `lanes`, those whose values have the same lowest kBits bits as this lane's.
template <int kBits>
__device__ __forceinline__ unsigned match_bits(unsigned lanes, uint32_t value) {
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    const bool is_set = (value >> bit & 1) != 0;
    const unsigned set = warp_ballot(is_set);
    lanes &= is_set ? set : ~set;
  }
  return lanes;
}

static __global__ void __launch_bounds__(kBandThreads)
    band_sort_kernel(const InverseIndex index, const IntDivisor pixels_per_image,
                     const uint32_t* cells, int* starts, int* pixels) {
  constexpr int kCellsPerThread = kBandCells / kBandThreads;
  using Scan = cub::BlockScan<int, kBandThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct alignas(16) Counts {
    int at[kCellsPerThread];
  };
  alignas(Counts) __shared__ int cursors[kBandCells];  // each cell's count, then its next position
  __shared__ int2 ranges[kBandWarps];                  // of the positions that hold a warp's cells
  __shared__ int band_start;
  __shared__ Scan::TempStorage scan;
  Counts& thread_counts = reinterpret_cast<Counts*>(cursors)[threadIdx.x];

  const uint32_t first_cell = blockIdx.x * kBandCells;
  const auto image_of = [&](uint32_t cell) {
    return min(static_cast<int>(cell / index.cells_per_image()), index.images - 1);
  };
  const int begin = image_of(first_cell) * pixels_per_image.divisor();
  const int end = (image_of(first_cell + kBandCells - 1) + 1) * pixels_per_image.divisor();
  thread_counts = {};
  if (threadIdx.x < kBandWarps) ranges[threadIdx.x] = {end, begin};
  if (threadIdx.x == 0) band_start = begin;
  __syncthreads();

  // Inactive pixels need no positions. They may be most of an image, and all go to one warp.
  const auto is_active = [&](int position, uint32_t cell) {
    return cell != index.inactive_cell(pixels_per_image.divide(position).quotient);
  };
  int before_band = 0;
  const auto count_key = [&](int position, uint32_t cell) {
    before_band += cell < first_cell;
    const uint32_t in_band = cell - first_cell;
    if (warp_ballot(in_band < kBandCells) == 0) return;
    // Only the first lane of a run of equal cells issues an atomic, or crowded ones would queue.
    const uint32_t previous = __shfl_up_sync(kAllLanes, in_band, 1);
    const bool starts_run = lane_index() == 0 || in_band != previous;
    const unsigned later_runs = warp_ballot(starts_run) & ~lowest_bits(lane_index() + 1);
    if (starts_run && in_band < kBandCells)
      atomicAdd(&cursors[in_band], __clz(static_cast<int>(__brev(later_runs))) - lane_index());
    const bool is_listed = in_band < kBandCells && is_active(position, cell);
    const bool follows_listed = (warp_ballot(is_listed) << 1 >> lane_index() & 1) != 0;
    const uint32_t warp = in_band / kWarpCells;
    if (!is_listed || (follows_listed && warp == previous / kWarpCells)) return;
    atomicMin(&ranges[warp].x, position - lane_index());
    atomicMax(&ranges[warp].y, min(position - lane_index() + kWarpSize, end));
  };
  for_each_key(cells, begin + warp_index() * kWarpSize, end, kBandThreads, count_key);
  before_band = sum_lanes<1, kWarpSize>(before_band);
  if (lane_index() == 0) atomicAdd(&band_start, before_band);
  __syncthreads();

  Counts counts = thread_counts;
  Scan(scan).ExclusiveSum(counts.at, counts.at);
#pragma unroll
  for (int& start : counts.at) start += band_start;
  thread_counts = counts;
  __syncwarp();  // from here on, a warp touches only its own cells

  const uint32_t warp_cell = first_cell + warp_index() * kWarpCells;
  int* const warp_cursors = cursors + warp_index() * kWarpCells;
  for (int i = lane_index(); i < kWarpCells && warp_cell + i <= index.cell_count(); i += kWarpSize)
    starts[warp_cell + i] = warp_cursors[i];
  __syncwarp();

  const int2 range = ranges[warp_index()];
  for_each_key(cells, range.x, range.y, kWarpSize, [&](int position, uint32_t cell) {
    const uint32_t own = cell - warp_cell;
    const bool is_member = own < kWarpCells && is_active(position, cell);
    const unsigned members = warp_ballot(is_member);
    if (members == 0) return;
    const unsigned peers = match_bits<kLog2WarpCells>(members, own);
    const int next = is_member ? warp_cursors[own] : 0;
    __syncwarp();
    if (is_member) {
      pixels[next + count_before_lane(peers)] = pixels_per_image.divide(position).remainder;
      if (count_before_lane(peers) == 0) warp_cursors[own] = next + __popc(peers);
    }
    __syncwarp();
  });
}

// From each pixel's cell, fills the two arrays of `index`.
inline void band_sort(const CudaContext& context, const InverseIndex& index, const uint32_t* cells,
                      int* starts, int* pixels) {
  launch(context, band_sort_kernel,
         LaunchShape{.blocks = index.cell_count() / kBandCells + 1, .threads = kBandThreads}, index,
         IntDivisor(index.pixels_per_image()), cells, starts, pixels);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
