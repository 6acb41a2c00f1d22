// The kernels of `separable_conv` that read the input: forward, and the gradients of the filters.
//
//   block           a tile of 16 x 32 output pixels (8 x 32 in double)
//   warp            4 consecutive rows of it (2 in double)
//   thread          one column of those rows: its *thread tile*
//   registers       a panel of one filter, or of its gradient, for each pixel of the thread tile
//   shared memory   3 channels of the input under the tile, with the halo that the taps reach
//
// The windows of a thread's pixels are one row apart, so each value that it loads from shared
// memory serves all of them. With one pixel a thread, every multiply-add would need a load. The
// *other* filter, which is not in the panel, is read from global memory one tap at a time.
#pragma once

#include "kernels/interpolation/gpu/separable/common.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename Real>
inline constexpr int kThreadTileRows = 16 / sizeof(Real);
inline constexpr int kConvolveWarps = 4;
inline constexpr int kConvolveThreads = kConvolveWarps * kWarpSize;

// How many taps of the other filter one InputTile covers. In float, that is all of SepConv's.
template <typename Real>
inline constexpr int kChunkTaps = kThreadTileRows<Real> * kPanelTaps;

template <typename Real>
BlockTiles convolve_tiles(const AnyMap<const Real>& filter, int64_t splits) {
  return {filter.size(0),
          frame_of(filter),
          {kConvolveWarps * kThreadTileRows<Real>, kWarpSize},
          splits};
}

template <typename Real>
struct ThreadTile {
  static constexpr int kRows = kThreadTileRows<Real>;

  BlockTile tile;
  Point frame;

  __device__ __forceinline__ explicit ThreadTile(const BlockTiles& tiles)
      : tile(tiles.own()), frame(tiles.frame()) {}

  [[nodiscard]] __device__ static Point in_tile(int p) {
    return {warp_index() * kRows + p, lane_index()};
  }
  [[nodiscard]] __device__ bool has_pixel(int p) const {
    return is_in_frame(tile.corner + in_tile(p), frame);
  }
  [[nodiscard]] __device__ Point pixel(int p) const {
    return nearest_in_frame(tile.corner + in_tile(p), frame);
  }

  // Calls visit(p, i, whether the map has that channel, its address) for each pixel p of the thread
  // tile and each channel `first` + i.
  template <int kCount, typename Map, typename Visit>
  __device__ __forceinline__ void for_each_value(const Map& map, int first,
                                                 const Visit& visit) const {
    const int count = static_cast<int>(map.size(1)) - first;
    const auto from_column = [&](auto* column) {
      unrolled<kRows>([&](int p) {
        auto* at = column + as_index(pixel(p).y) * map.stride(2);
        unrolled<kCount>([&](int i) {
          visit(p, i, i < count, at);
          at += map.stride(1);
        });
      });
    };
    with_element(map, tile.image, first, {0, pixel(0).x}, from_column);
  }

  template <int kCount>
  __device__ __forceinline__ void load(const AnyMap<const Real>& map, int first,
                                       Real (&values)[kRows][kCount]) const {
    for_each_value<kCount>(map, first, [&](int p, int i, bool exists, const auto* at) {
      values[p][i] = widen(load_or_zero(exists, at));
    });
  }

  template <int kCount>
  __device__ __forceinline__ void store(const AnyMap<Real>& map, int first,
                                        const Real (&values)[kRows][kCount]) const {
    for_each_value<kCount>(map, first, [&]<typename T>(int p, int i, bool exists, T* at) {
      store_if(exists && has_pixel(p), at, narrow<T>(values[p][i]));
    });
  }

  // The main loop, over `count` taps of the other filter. Calls visit(step, weights, has) for each
  // row or column of the input that they cover: weights[p] is pixel p's tap there, if has(p). Pixel
  // p meets row `step` at tap `step` - p, so there are kRows - 1 more steps along rows. Each step's
  // taps are loaded during the step before.
  template <bool kAlongRows, typename T, typename Visit>
  __device__ __forceinline__ void for_each_step(const View<const T, 4>& filter, int first,
                                                int count, const Visit& visit) const {
    const auto has = [count](int step, int p) {
      return static_cast<unsigned>(kAlongRows ? step - p : step) < static_cast<unsigned>(count);
    };
    const T* from[kRows] = {};
    T next[kRows] = {};
    const auto fetch = [&](int step) {
      unrolled<kRows>([&](int p) {
        load_if(has(step, p), next[p], from[p]);
        from[p] += filter.strides[1];
      });
    };
    unrolled<kRows>([&](int p) {
      from[p] = &filter(tile.image, kAlongRows ? first - p : first, pixel(p).y, pixel(p).x);
    });
    fetch(0);
    // One step is too short to hide the latency of DRAM. So along rows, each lane also prefetches a
    // later tap of one of its pixels into L2.
    constexpr int kPrefetchDistance = 6;
    const Point prefetch_pixel = pixel(lane_index() % kRows);
    const T* prefetch_from = &filter(tile.image, first + 1, prefetch_pixel.y, prefetch_pixel.x);
    const auto prefetch_tap = [&](int tap) {
      if (kAlongRows && tap < count) prefetch_to_l2(prefetch_from);
      prefetch_from += filter.strides[1];
    };
    unrolled<kPrefetchDistance>([&](int n) { prefetch_tap(n + 1); });
#pragma unroll(kAlongRows ? 1 : 2)
    for (int step = 0; step < (kAlongRows ? count + kRows - 1 : count); ++step) {
      Real weights[kRows];
      unrolled<kRows>([&](int p) { weights[p] = widen(next[p]); });
      fetch(step + 1);
      prefetch_tap(step + 1 + kPrefetchDistance);
      visit(step, weights, [&](int p) { return has(step, p); });
    }
  }
};

// In shared memory: a tile of the input with the halo of up to kDown x kAcross taps, laid out as
// [channel][row][column]. Adjacent lanes read adjacent columns, so there are no bank conflicts.
template <typename Real, int kDown, int kAcross>
class InputTile {
  static constexpr int kTileRows = kConvolveWarps * kThreadTileRows<Real>;
  static constexpr int kRows = kTileRows + kDown - 1;
  static constexpr int kColumns = kWarpSize + kAcross - 1;

 public:
  // All threads call this together. Whatever lies outside the input becomes zero.
  __device__ __forceinline__ void load(const AnyMap<const Real>& input, const BlockTile& tile,
                                       int first_channel, Point first_tap, Point taps) {
    const Point corner = tile.corner + first_tap;
    const Point frame = frame_of(input);
    const int columns = min(frame.x - corner.x, kWarpSize + taps.x - 1);
    const int channels = static_cast<int>(input.size(1)) - first_channel;
    const auto copy = [&](const auto* first) {
#pragma unroll 2
      for (unsigned cell = threadIdx.x; cell < as_index((kTileRows + taps.y - 1) * kColumns);
           cell += kConvolveThreads) {
        const Point at{static_cast<int>(cell / kColumns), static_cast<int>(cell % kColumns)};
        const bool exists = at.y < frame.y - corner.y && at.x < columns;
        const auto* const from = first + offset_in_plane(input, at);
        unrolled<kChannelsPerPass>([&](int c) {
          copy_to_shared(exists && c < channels, &values_[c][cell], from + c * input.stride(1));
        });
      }
    };
    __syncthreads();
    with_element(input, tile.image, first_channel, corner, copy);
    wait_for_copies();
    __syncthreads();
  }

  // The offsets count from the first tap of this thread's top pixel.
  [[nodiscard]] __device__ __forceinline__ Real at(int c, int down, int across) const {
    const Point own = ThreadTile<Real>::in_tile(0);
    return values_[c][(own.y + down) * kColumns + own.x + across];
  }

 private:
  Real values_[kChannelsPerPass][kRows * kColumns];
};

// output[c] = sum_j vertical[j] * (sum_i horizontal[i] * input[c](y + j, x + i)). A block owns
// three channels of its tile. The panel holds horizontal taps, and each step adds one row of the
// input.
template <typename T>
__global__ void __launch_bounds__(kConvolveThreads, 4)
    convolve_kernel(const BlockTiles tiles, const AnyMap<const Compute<T>> input,
                    const View<const T, 4> vertical, const AnyMap<const Compute<T>> horizontal,
                    const AnyMap<Compute<T>> output) {
  using Real = Compute<T>;
  constexpr int kRows = kThreadTileRows<Real>;
  __shared__ InputTile<Real, kChunkTaps<Real>, kPanelTaps> input_tile;
  const ThreadTile<Real> thread(tiles);
  const int taps = static_cast<int>(vertical.sizes[1]);
  const int channel = thread.tile.part * kChannelsPerPass;

  Real sums[kRows][kChannelsPerPass] = {};
  for (int i0 = 0; i0 < taps; i0 += kPanelTaps) {
    Real panel[kRows][kPanelTaps] = {};
    thread.load(horizontal, i0, panel);
    for (int j0 = 0; j0 < taps; j0 += kChunkTaps<Real>) {
      const Point count{min(kChunkTaps<Real>, taps - j0), min(kPanelTaps, taps - i0)};
      input_tile.load(input, thread.tile, channel, {j0, i0}, count);
      with_tap_predicate(count.x, [&](const auto& has_column) {
        const auto add_row = [&](int row, const auto& weights, const auto& has_row) {
          unrolled<kChannelsPerPass>([&](int c) {
            Real row_sums[kRows] = {};
            unrolled<kPanelTaps>([&](int i) {
              const Real value = has_column(i) ? input_tile.at(c, row, i) : 0;
              unrolled<kRows>([&](int p) { row_sums[p] += panel[p][i] * value; });
            });
            unrolled<kRows>([&](int p) {
              if (has_row(p)) sums[p][c] += weights[p] * row_sums[p];
            });
          });
        };
        thread.template for_each_step<true>(vertical, j0, count.y, add_row);
      });
    }
  }
  thread.store(output, channel, sums);
}

// For kHorizontal, and likewise with the axes swapped:
//
//   grad_horizontal[i] = sum_{c, j} grad_output[c] * vertical[j] * input[c](y + j, x + i)
//
// A block owns one panel of the gradient for its tile, and loops over all channels. Taps past the
// end of the filter are computed but not stored, so they need no predicate.
template <typename T, bool kHorizontal>
__global__ void __launch_bounds__(kConvolveThreads, 4)
    filter_gradient_kernel(const BlockTiles tiles, const AnyMap<const Compute<T>> input,
                           const View<const T, 4> other, const AnyMap<const Compute<T>> grad_output,
                           const AnyMap<Compute<T>> result) {
  using Real = Compute<T>;
  constexpr int kRows = kThreadTileRows<Real>;
  constexpr int kChunk = kChunkTaps<Real>;
  __shared__ InputTile<Real, kHorizontal ? kChunk : kPanelTaps, kHorizontal ? kPanelTaps : kChunk>
      input_tile;
  const ThreadTile<Real> thread(tiles);
  const int taps = static_cast<int>(other.sizes[1]);
  const int first = thread.tile.part * kPanelTaps;
  const auto oriented = [](int own, int others) {
    return kHorizontal ? Point{others, own} : Point{own, others};
  };

  Real sums[kRows][kPanelTaps] = {};
  for (int channel = 0; channel < input.size(1); channel += kChannelsPerPass) {
    Real grad[kRows][kChannelsPerPass] = {};
    thread.load(grad_output, channel, grad);
    const auto add_step = [&](int step, const auto& weights, const auto& has) {
      unrolled<kChannelsPerPass>([&](int c) {
        constexpr int kValues = kHorizontal ? kPanelTaps : kPanelTaps + kRows - 1;
        Real values[kValues];
        unrolled<kValues>([&](int t) {
          values[t] = kHorizontal ? input_tile.at(c, step, t) : input_tile.at(c, t, step);
        });
        unrolled<kRows>([&](int p) {
          if (kHorizontal && !has(p)) return;
          const Real factor = weights[p] * grad[p][c];
          unrolled<kPanelTaps>(
              [&](int t) { sums[p][t] += factor * values[kHorizontal ? t : t + p]; });
        });
      });
    };
    for (int chunk = 0; chunk < taps; chunk += kChunk) {
      const int count = min(kChunk, taps - chunk);
      input_tile.load(input, thread.tile, channel, oriented(first, chunk),
                      oriented(kPanelTaps, count));
      thread.template for_each_step<kHorizontal>(other, chunk, count, add_step);
    }
  }
  thread.store(result, first, sums);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
