// The input's gradient, as a gather. A block takes a tile of it, with a column in each lane. Its
// warps share out the rows of *sources*, the pixels whose windows reach the tile, and add their
// sums in a fixed order at the end.
#pragma once

#include "kernels/interpolation/gpu/separable/common.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename Real>
inline constexpr int kGatherRows = sizeof(Real) == 4 ? 16 : 6;
inline constexpr int kGatherWarps = 8;
inline constexpr int kGatherThreads = kGatherWarps * kWarpSize;

__device__ __forceinline__ unsigned bits_between(int begin, int end) {
  return lowest_bits(max(end, 0)) & ~lowest_bits(max(begin, 0));
}

// In shared memory, for one warp: 64 sources in a row. The last 32 are in the lanes' own columns,
// less the first tap.
template <typename Real>
struct SourceRow {
  static constexpr int kRows = kGatherRows<Real>;
  static constexpr int kTaps = 2 * kPanelTaps;  // that it serves
  static_assert(kTaps <= kWarpSize);

  Real vertical[kRows][2 * kWarpSize];  // the tap for each row of the tile
  Real grad[kChannelsPerPass][2 * kWarpSize];

  // Copies channel `first` + n into to[n], for n from `begin` to `end`. Columns outside the map
  // are zero, and channels that it lacks are left as they are.
  __device__ __forceinline__ static void load(const AnyMap<const Real>& map, int image, int first,
                                              Point own, int begin, int end,
                                              Real (*to)[2 * kWarpSize]) {
    const auto width = static_cast<unsigned>(map.size(3));
    const bool has_left = as_index(own.x - kWarpSize) < width;
    const bool has_right = as_index(own.x) < width;
    const int end_of_map = min(end, static_cast<int>(map.size(1)) - first);
    const auto copy = [&](const auto* right) {
      const auto* left = right - kWarpSize * map.stride(3);
#pragma unroll 4
      for (int n = begin; n < end_of_map; ++n, left += map.stride(1), right += map.stride(1)) {
        copy_to_shared(has_left, &to[n][lane_index()], left);
        copy_to_shared(has_right, &to[n][kWarpSize + lane_index()], right);
      }
    };
    map.with_pointer(copy, image, first + begin, own.y, own.x);
  }
};

// A block takes kColours channels.
template <typename Real>
__global__ void __launch_bounds__(kGatherThreads, 2)
    input_gradient_kernel(const BlockTiles tiles, const SeparableInputs<Real> inputs,
                          const AnyMap<const Real> grad_output, const AnyMap<Real> result) {
  using Row = SourceRow<Real>;
  constexpr int kRows = Row::kRows;
  __shared__ Row rows[kGatherWarps];
  // The compiler cannot tell otherwise that a warp takes its branches together.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  Row& row = rows[warp];
  const BlockTile tile = tiles.own();
  const Point sources = frame_of(grad_output);
  const int taps = static_cast<int>(inputs.vertical.size(1));
  const int channel = tile.part * kChannelsPerPass;
  const int column = tile.corner.x + lane_index();

  Real sums[kRows][kChannelsPerPass] = {};
  // For the tile's rows that are `reached`, and the sources `first` columns to the left and
  // more.
  const auto add_panel = [&](int y, int first, int row_column, unsigned reached) {
    Real horizontal[kPanelTaps] = {};
    const unsigned exists =
        bits_between(column - first - sources.x + 1, min(column - first + 1, taps - first));
    const auto load_taps = [&]<typename T>(const T* from) {
      const int64_t step = (inputs.horizontal.stride(1) - inputs.horizontal.stride(3)) * sizeof(T);
      unrolled<kPanelTaps>([&](int i) {
        horizontal[i] = widen(load_or_zero((exists >> i & 1) != 0, from));
        from = plus_bytes(from, step);
      });
    };
    inputs.horizontal.with_pointer(load_taps, tile.image, first, y, column - first);
    wait_for_copies();
    __syncwarp();
    with_tap_predicate(taps - first, [&](const auto& has) {
      Real factors[kPanelTaps][kChannelsPerPass];
      unrolled<kPanelTaps>([&](int i) {
        unrolled<kChannelsPerPass>([&](int c) {
          factors[i][c] = has(i) ? horizontal[i] * row.grad[c][row_column - i] : 0;
        });
      });
      unrolled<kRows>([&](int t) {
        if ((reached >> t & 1) == 0) return;
        unrolled<kPanelTaps>([&](int i) {
          const Real vertical = has(i) ? row.vertical[t][row_column - i] : 0;
          unrolled<kChannelsPerPass>([&](int c) { sums[t][c] += vertical * factors[i][c]; });
        });
      });
    });
  };

  const int first_tap = max(tile.corner.x - sources.x + 1, 0) / Row::kTaps * Row::kTaps;
  const int end_tap = min(taps, tile.corner.x + kWarpSize);
  const int end_y = min(tile.corner.y + kRows, sources.y);
  for (int y = max(tile.corner.y - taps + 1, 0) + warp; y < end_y; y += kGatherWarps) {
    const int top_tap = tile.corner.y - y;
    const int begin = max(-top_tap, 0);
    const int end = min(taps - top_tap, kRows);
    for (int i0 = first_tap; i0 < end_tap; i0 += Row::kTaps) {
      __syncwarp();
      Row::load(inputs.vertical, tile.image, top_tap, {y, column - i0}, begin, end, row.vertical);
      Row::load(grad_output, tile.image, channel, {y, column - i0}, 0, kChannelsPerPass, row.grad);
#pragma unroll 1
      for (int i = 0; i < min(Row::kTaps, end_tap - i0); i += kPanelTaps)
        add_panel(y, i0 + i, kWarpSize + lane_index() - i, bits_between(begin, end));
    }
  }

  unrolled<kChannelsPerPass>([&](int c) {
    __syncthreads();
    unrolled<kRows>([&](int t) { row.vertical[t][lane_index()] = sums[t][c]; });
    __syncthreads();
    for (int t = warp; t < kRows; t += kGatherWarps) {
      Real total = 0;
      unrolled<kGatherWarps>([&](int other) { total += rows[other].vertical[t][lane_index()]; });
      const Point at{tile.corner.y + t, column};
      if (channel + c >= result.size(1) || !is_in_frame(at, tiles.frame())) continue;
      result.with_pointer([&]<typename T>(T* to) { *to = narrow<T>(total); }, tile.image,
                          channel + c, at.y, at.x);
    }
  });
}

}  // namespace encoding_ops::kernels::interpolation::gpu
