// The input's gradient of `separable_conv`. It is a deterministic gather, whereas a scatter
// would take K * K atomics for each value. The *sources* of an input pixel (Y, X) are the output
// pixels p = (Y - j, X - i), whose windows cover it:
//
//   grad_input[c](Y, X) = sum_{j, i} vertical[j](p) * horizontal[i](p) * grad_output[c](p)
//
//   block           a tile of 16 x 32 input pixels (6 x 32 in double), and 3 channels
//   warp            every eighth row of sources: a split of the sum over j
//   lane            one column of the tile, with an accumulator for each row and channel
//   shared memory   one SourceRow for each warp, so the main loop needs no block-wide barrier
//
// A horizontal tap is used by one lane only, so it goes from global memory straight to a register.
// The epilogue adds the warps' partial sums in a fixed order.
#pragma once

#include "kernels/interpolation/gpu/separable/common.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename Real>
inline constexpr int kGatherRows = sizeof(Real) == 4 ? 16 : 6;
inline constexpr int kGatherWarps = 8;
inline constexpr int kGatherThreads = kGatherWarps * kWarpSize;

// A mask of the bits in [begin, end), clipped to a word.
__device__ __forceinline__ unsigned bits_between(int begin, int end) {
  return lowest_bits(max(end, 0)) & ~lowest_bits(max(begin, 0));
}

// In shared memory: 64 adjacent sources of one row, which is enough for kTaps horizontal taps. If
// i0 is the first of those, lane l finds the source of tap i0 + i at column 32 + l - i.
template <typename Real>
struct SourceRow {
  static constexpr int kRows = kGatherRows<Real>;
  static constexpr int kTaps = 2 * kPanelTaps;
  static_assert(kTaps <= kWarpSize);

  Real vertical[kRows][2 * kWarpSize];  // each source's tap for each row of the tile
  Real grad[kChannelsPerPass][2 * kWarpSize];

  // Copies channel `first` + n into to[n], for n in [begin, end). A lane copies the source at `own`
  // and the one 32 columns to its left. Columns outside the map become zero, and channels that the
  // map lacks are left as they are.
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

template <typename Real>
__global__ void __launch_bounds__(kGatherThreads, 2)
    input_gradient_kernel(const BlockTiles tiles, const SeparableInputs<Real> inputs,
                          const AnyMap<const Real> grad_output, const AnyMap<Real> result) {
  using Row = SourceRow<Real>;
  constexpr int kRows = Row::kRows;
  __shared__ Row rows[kGatherWarps];
  // The shuffle tells the compiler that `warp`, and each branch on it, is uniform across the warp.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  Row& row = rows[warp];
  const BlockTile tile = tiles.own();
  const Point sources = frame_of(grad_output);
  const int taps = static_cast<int>(inputs.vertical.size(1));
  const int channel = tile.part * kChannelsPerPass;
  const int column = tile.corner.x + lane_index();

  Real sums[kRows][kChannelsPerPass] = {};
  // Adds the panel of horizontal taps that starts at `first`, for the sources in row `y`.
  // `row_column` is where SourceRow has that tap's source, and `reached` masks the rows of the tile
  // that these sources' windows cover.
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

  // Main loop, over the rows of sources and the horizontal taps that can reach this tile.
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

  // Epilogue: reduce across warps one channel at a time, reusing the shared memory of `vertical`.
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
