// How resample2d's threads divide an image, and what each reads.
#pragma once

#include <bit>
#include <type_traits>

#include "kernels/core/gpu/warp.cuh"
#include "kernels/correlation/gpu/block_sizes.h"
#include "kernels/correlation/resample.h"

namespace encoding_ops::kernels::correlation {

// A thread owns one pixel. In NHWC a sub-warp does, and its lanes take the channels round-robin, so
// that their accesses are coalesced. A warp's tile is about square (4 x 8 pixels at most), which
// keeps its taps close together. A block has 2 x 4 warp tiles.
struct SamplingGrid {
  int log2_subwarp_size;
  int log2_warp_height;
  int log2_warp_width;
  TileGrid tiles;
  int64_t blocks;

  template <typename T>
  static SamplingGrid of(const View<T, 4>& image) {
    const auto max_lanes = static_cast<uint64_t>(clamp(image.sizes[1] / 2, 1, kWarpSize));
    const int log2_subwarp_size = image.strides[1] == 1 ? std::bit_width(max_lanes) - 1 : 0;
    const int log2_height = (5 - log2_subwarp_size) / 2;
    const int log2_width = 5 - log2_subwarp_size - log2_height;
    const TileGrid tiles(ceil_div(image.sizes[2], 2 << log2_height),
                         ceil_div(image.sizes[3], 4 << log2_width));
    return {log2_subwarp_size, log2_height, log2_width, tiles, image.sizes[0] * tiles.per_image()};
  }
};

struct SamplingThread {
  int64_t image;
  Point pixel;  // clamped to the frame, so that it is safe to read even without has_pixel
  bool has_pixel;
  int first_channel;
  int subwarp_size;

  __device__ SamplingThread(const SamplingGrid& grid, Point frame) {
    const auto place = grid.tiles.place_of(blockIdx.x);
    const Point warp_tile{2 * place.tile.y + warp_index() / 4, 4 * place.tile.x + warp_index() % 4};
    const int within = lane_index() >> grid.log2_subwarp_size;
    const Point at{
        (warp_tile.y << grid.log2_warp_height) + (within >> grid.log2_warp_width),
        (warp_tile.x << grid.log2_warp_width) + (within & ((1 << grid.log2_warp_width) - 1))};
    image = place.image;
    pixel = {min(at.y, frame.y - 1), min(at.x, frame.x - 1)};
    has_pixel = at.y < frame.y && at.x < frame.x;
    subwarp_size = 1 << grid.log2_subwarp_size;
    first_channel = threadIdx.x & (subwarp_size - 1);
  }
};

enum class Sampling : uint8_t { kNearest, kBilinear, kBoxSum };

// Calls run(mode) with the sampling mode as a compile-time constant, so that inner loops do not
// branch on it.
template <typename T, typename Run>
__device__ __forceinline__ void dispatch_sampling(const ResampleInputs<T>& inputs, const Run& run) {
  if (!inputs.bilinear) {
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
    return {y_.index[tap / 2], x_.index[tap % 2]};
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
