// How resample2d's threads divide an image, and what each reads.
#pragma once

#include <bit>
#include <type_traits>

#include "kernels/core/gpu/channel_chunks.cuh"
#include "kernels/core/gpu/pixel_order.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/correlation/gpu/block_sizes.h"
#include "kernels/correlation/resample.h"

namespace encoding_ops::kernels::correlation {

// What a kernel may assume of its launch, which saves it instructions and registers. All but kAny
// also mean bilinear sampling with a kernel_size of 1.
enum class Tiling : uint8_t {
  kAny,
  kSubwarps,    // tiles, with several lanes for each pixel
  kWholeWarps,  // tiles, in which a warp has 32 pixels
};

// A thread owns one pixel, and all its channels or, in backward, one chunk of them. In NHWC a
// sub-warp may share the pixel, with its lanes taking the channels round-robin so that their
// accesses are coalesced. So it does in any layout if the pixels are too few to fill the GPU.
//
// A warp's tile is about square (4 x 8 pixels at most), which keeps its taps close together. A
// block has 2 x 4 warp tiles. Small frames and NCHW sub-warps get the linear mapping instead.
struct SamplingGrid {
  int log2_subwarp_size;
  bool is_linear;
  TileGrid tiles;
  PixelOrder order;
  ChannelChunks chunks;
  int64_t blocks;

  ENCODING_HOST_DEVICE static Point log2_warp_tile(int log2_lanes) {
    const int log2_pixels = 5 - log2_lanes;
    return {log2_pixels / 2, log2_pixels - log2_pixels / 2};
  }

  // `coalescing` is the number of lanes for a pixel that the layout calls for.
  template <typename T>
  static SamplingGrid of(const View<T, 4>& image, int coalescing, const ChannelChunks& chunks) {
    const bool is_nhwc = image.strides[1] == 1;
    const int64_t images = image.sizes[0] * chunks.count();
    const int lanes =
        chunks.count() > 1 ? 1 : std::max(coalescing, subwarp_size_for_occupancy(image));
    const int log2_lanes = std::countr_zero(static_cast<unsigned>(lanes));
    const Point log2_warp = log2_warp_tile(log2_lanes);
    const Point frame = frame_of(image);
    const Point tile{2 << log2_warp.y, 4 << log2_warp.x};
    const bool is_linear = (!is_nhwc && lanes > 1) || tile_fill(frame, tile) < kMinFillWhenSharing;
    const TileGrid tiles(ceil_div(frame.y, tile.y), ceil_div(frame.x, tile.x));
    const PixelOrder order(images, frame);
    const int64_t blocks =
        is_linear ? ceil_div(order.count() * lanes, kThreads) : images * tiles.per_image();
    return {log2_lanes, is_linear, tiles, order, chunks, blocks};
  }

  // For a kernel without atomics, whose threads take all channels.
  template <typename T>
  static SamplingGrid of(const View<T, 4>& image) {
    return of(image, interleaved_lanes(image), ChannelChunks::whole(image.sizes[1]));
  }

  template <typename T>
  [[nodiscard]] Tiling tiling(const ResampleInputs<T>& inputs) const {
    if (is_linear || !inputs.bilinear || inputs.kernel_size != 1) return Tiling::kAny;
    return log2_subwarp_size == 0 ? Tiling::kWholeWarps : Tiling::kSubwarps;
  }

  [[nodiscard]] __device__ __forceinline__ PixelPlace place_in_line() const {
    return order.place_of((int64_t{blockIdx.x} * kThreads + threadIdx.x) >> log2_subwarp_size);
  }

  [[nodiscard]] __device__ __forceinline__ PixelPlace place_in_tile(Point frame,
                                                                    int log2_lanes) const {
    const auto [image, tile] = tiles.place_of(blockIdx.x);
    const Point log2_warp = log2_warp_tile(log2_lanes);
    const Point warp_tile{2 * tile.y + warp_index() / 4, 4 * tile.x + warp_index() % 4};
    const int within = lane_index() >> log2_lanes;
    const Point at{(warp_tile.y << log2_warp.y) + (within >> log2_warp.x),
                   (warp_tile.x << log2_warp.x) + (within & ((1 << log2_warp.x) - 1))};
    return {
        image, {min(at.y, frame.y - 1), min(at.x, frame.x - 1)}, at.y < frame.y && at.x < frame.x};
  }
};

// A thread takes its channels in batches of this many. A *thin* image of one or two has kernels
// with a batch of its own size, whose fewer registers let more threads be resident.
inline constexpr int kBatchChannels = 4;

struct SamplingThread : PixelPlace {
  int subwarp_size;
  int first_channel;

  __device__ SamplingThread(const SamplingGrid& grid, Point frame, Tiling tiling = Tiling::kAny)
      : PixelPlace(tiling == Tiling::kWholeWarps ? grid.place_in_tile(frame, 0)
                   : tiling == Tiling::kAny && grid.is_linear
                       ? grid.place_in_line()
                       : grid.place_in_tile(frame, grid.log2_subwarp_size)),
        subwarp_size(tiling == Tiling::kWholeWarps ? 1 : 1 << grid.log2_subwarp_size),
        first_channel(static_cast<int>(threadIdx.x) & (subwarp_size - 1)) {}
};

enum class Sampling : uint8_t { kNearest, kBilinear, kBoxSum };

// Calls run(mode) with the sampling mode as a compile-time constant, so that inner loops do not
// branch on it.
template <Tiling kTiling, typename T, typename Run>
__device__ __forceinline__ void dispatch_sampling(const ResampleInputs<T>& inputs, const Run& run) {
  if constexpr (kTiling != Tiling::kAny) {
    run(std::integral_constant<Sampling, Sampling::kBilinear>{});
  } else if (!inputs.bilinear) {
    run(std::integral_constant<Sampling, Sampling::kNearest>{});
  } else if (inputs.kernel_size == 1) {
    run(std::integral_constant<Sampling, Sampling::kBilinear>{});
  } else {
    run(std::integral_constant<Sampling, Sampling::kBoxSum>{});
  }
}

// One output pixel's taps: four, or one in nearest mode. Tap 2 * m + n is in row m and column n.
template <typename T, Sampling kSampling>
class Sampler {
  using Real = Compute<T>;

 public:
  static constexpr int kTaps = kSampling == Sampling::kNearest ? 1 : 4;
  static constexpr bool kSumsBoxes = kSampling == Sampling::kBoxSum;

  __device__ Sampler(const ResampleInputs<T>& inputs, int64_t image, Point pixel)
      : inputs_(inputs),
        y_(Taps<Real>::at(pixel.y, inputs.flow.get(image, 1, pixel.y, pixel.x), frame().y)),
        x_(Taps<Real>::at(pixel.x, inputs.flow.get(image, 0, pixel.y, pixel.x), frame().x)) {}

  [[nodiscard]] __device__ Real weight(int tap) const {
    return kTaps == 1 ? 1 : y_.weight(tap / 2) * x_.weight(tap % 2);
  }

  // The pixel under a bilinear tap.
  [[nodiscard]] __device__ Point pixel(int tap) const {
    // A run-time index would move the arrays to local memory.
    return {tap / 2 == 0 ? y_.index[0] : y_.index[1], tap % 2 == 0 ? x_.index[0] : x_.index[1]};
  }

  // Another lane's sampler. All lanes of a warp call this together.
  [[nodiscard]] __device__ __forceinline__ Sampler of_lane(int lane) const {
    const auto shuffle = [lane](Taps<Real>& taps) {
      taps = {{__shfl_sync(kAllLanes, taps.index[0], lane),
               __shfl_sync(kAllLanes, taps.index[1], lane)},
              __shfl_sync(kAllLanes, taps.fraction, lane)};
    };
    Sampler result = *this;
    shuffle(result.y_);
    shuffle(result.x_);
    return result;
  }

  // Calls visit(pixel) with each pixel that the tap sums.
  template <typename Visit>
  __device__ __forceinline__ void for_each_pixel(int tap, const Visit& visit) const {
    if constexpr (kSampling == Sampling::kNearest) {
      visit(Point{y_.nearest(), x_.nearest()});
    } else if constexpr (kSampling == Sampling::kBilinear) {
      visit(pixel(tap));
    } else {
#pragma unroll 1
      for (int i = 0; i < inputs_.kernel_size; ++i) {
#pragma unroll 1
        for (int j = 0; j < inputs_.kernel_size; ++j) {
          visit(Point{min(y_.index[tap / 2] + i, frame().y - 1),
                      min(x_.index[tap % 2] + j, frame().x - 1)});
        }
      }
    }
  }

  // Calls visit(tap, weight). Beyond the border, two or four taps are one pixel, and come as one.
  template <typename Visit>
  __device__ __forceinline__ void for_each_distinct_tap(const Visit& visit) const {
    const bool one_row = y_.index[0] == y_.index[1];
    const bool one_column = x_.index[0] == x_.index[1];
    const auto along = [](const Taps<Real>& taps, bool is_one, int tap) {
      return is_one ? taps.weight(0) + taps.weight(1) : taps.weight(tap);
    };
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if ((one_row && tap / 2 == 1) || (one_column && tap % 2 == 1)) continue;
      visit(tap, kTaps == 1 ? 1 : along(y_, one_row, tap / 2) * along(x_, one_column, tap % 2));
    }
  }

  // Values stay in their stored type until they are used. Widening one at once would wait for its
  // load, and delay the next load.
  struct Values {
    std::conditional_t<kSampling == Sampling::kBoxSum, Real, T> stored[kTaps];

    [[nodiscard]] __device__ Real operator[](int tap) const { return widen(stored[tap]); }
  };

  template <typename Load>
  [[nodiscard]] __device__ __forceinline__ Values read(const T* plane, const Load& load) const {
    Values values{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      for_each_pixel(tap, [&](Point at) {
        const T value = load(plane + (at.y * frame().x + at.x) * inputs_.input.strides[3]);
        if constexpr (kSampling == Sampling::kBoxSum) {
          values.stored[tap] += widen(value);
        } else {
          values.stored[tap] = value;
        }
      });
    }
    return values;
  }

  [[nodiscard]] __device__ __forceinline__ Real blend(const Values& values) const {
    Real sum = weight(0) * values[0];
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) sum += weight(tap) * values[tap];
    return sum;
  }
  [[nodiscard]] __device__ Real slope_x(const Values& v) const {
    return y_.weight(0) * (v[1] - v[0]) + y_.weight(1) * (v[3] - v[2]);
  }
  [[nodiscard]] __device__ Real slope_y(const Values& v) const {
    return x_.weight(0) * (v[2] - v[0]) + x_.weight(1) * (v[3] - v[1]);
  }

 private:
  [[nodiscard]] __device__ Point frame() const { return frame_of(inputs_.input); }

  const ResampleInputs<T>& inputs_;
  Taps<Real> y_;
  Taps<Real> x_;
};

}  // namespace encoding_ops::kernels::correlation
