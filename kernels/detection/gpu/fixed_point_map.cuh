// The gradient of one level's map while it is scattered: a FixedPointSum for each element, in NHWC
// order, so that the channels of a pixel share a memory transaction.
//
// This is block floating point. A *segment* is 32 consecutive pixels of one image and channel, and
// has the exponent of its largest term. A segment without terms has none, and its sums are neither
// cleared nor read, so a few rois on a large map cost little more than writing the result.
#pragma once

#include <bit>
#include <limits>

#include "kernels/core/gpu/fixed_point_sum.cuh"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/integer.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::detection {

inline constexpr unsigned kSegmentPixels = 32;

// One channel of one image.
template <typename Real>
struct FixedPointPlane {
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;

  int* exponents;  // one more than a term's biased exponent, or 0 for no terms
  FixedPointSum<Real>* sums;
  unsigned channels;
  int log2_terms;

  // The first pass shows every term to the plane, and the second adds it.
  __device__ __forceinline__ void include(unsigned pixel, Real term) const {
    int biased;
    if constexpr (std::is_same_v<Real, float>) {
      biased = __float_as_int(fabsf(term)) >> 23;
    } else {
      biased = __double2hiint(fabs(term)) >> 20;
    }
    const int exponent = isfinite(term) ? biased + 1 : 1;
    if (exponent > *exponent_of(pixel)) atomicMax(exponent_of(pixel), exponent);
  }
  __device__ __forceinline__ void add(unsigned pixel, Real term) const {
    sum_of(pixel).add(term, {__ldg(exponent_of(pixel)) - kBias, log2_terms});
  }

  __device__ __forceinline__ void clear(unsigned pixel) const {
    if (__ldg(exponent_of(pixel)) != 0) sum_of(pixel) = {};
  }
  [[nodiscard]] __device__ __forceinline__ Real value(unsigned pixel) const {
    const int exponent = __ldg(exponent_of(pixel));
    return exponent == 0 ? 0 : sum_of(pixel).value({exponent - kBias, log2_terms});
  }

  [[nodiscard]] __device__ FixedPointPlane advanced(unsigned channel) const {
    return {exponents + channel, sums + channel, channels, log2_terms};
  }

 private:
  [[nodiscard]] __device__ int* exponent_of(unsigned pixel) const {
    return exponents + uint64_t{pixel / kSegmentPixels} * channels;
  }
  [[nodiscard]] __device__ FixedPointSum<Real>& sum_of(unsigned pixel) const {
    return sums[uint64_t{pixel} * channels];
  }
};

template <typename Real>
struct FixedPointMap {
  FixedPointPlane<Real> first;
  unsigned pixels;  // of one image

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t sums_per_image() const {
    return int64_t{pixels} * first.channels;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t exponents_per_image() const {
    return int64_t{(pixels + kSegmentPixels - 1) / kSegmentPixels} * first.channels;
  }

  // At channel 0.
  [[nodiscard]] __device__ FixedPointPlane<Real> plane(int image) const {
    return {first.exponents + image * exponents_per_image(), first.sums + image * sums_per_image(),
            first.channels, first.log2_terms};
  }
};

// How the two element-wise kernels below cover a map. A block owns all channels of a power of two
// of pixels, and its threads follow the order of the memory that they write.
class ElementGrid {
 public:
  static constexpr int kThreads = 256;

  ElementGrid(int64_t images, unsigned pixels, unsigned channels, bool channels_last)
      : pixels_(pixels),
        channels_last_(channels_last),
        log2_block_pixels_(
            std::bit_width(std::clamp(kBlockElements / channels, 1U, std::bit_ceil(pixels)) / 2)),
        blocks_per_image_(ceil_div(pixels, int64_t{1} << log2_block_pixels_)),
        channels_(channels),
        images_(images) {}

  [[nodiscard]] LaunchShape shape() const {
    return LaunchShape{.blocks = images_ * blocks_per_image_.divisor(), .threads = kThreads};
  }

  [[nodiscard]] __device__ int image() const {
    return blocks_per_image_.divide(blockIdx.x).quotient;
  }

  // Calls use(pixel, channel) for this thread's elements of image().
  template <typename Use>
  __device__ __forceinline__ void for_each(const Use& use) const {
    const unsigned first = blocks_per_image_.divide(blockIdx.x).remainder << log2_block_pixels_;
    const unsigned elements = channels_.divisor() << log2_block_pixels_;
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < elements; i += kThreads) {
      const auto [quotient, remainder] = channels_.divide(i);
      const unsigned pixel = first + (channels_last_ ? quotient : i % (1U << log2_block_pixels_));
      if (pixel < pixels_) use(pixel, channels_last_ ? remainder : i >> log2_block_pixels_);
    }
  }

 private:
  static constexpr unsigned kBlockElements = 4096;

  unsigned pixels_;
  bool channels_last_;
  int log2_block_pixels_;
  IntDivisor blocks_per_image_;
  IntDivisor channels_;
  int64_t images_;
};

template <typename Real>
__global__ void __launch_bounds__(ElementGrid::kThreads)
    clear_segments_kernel(const FixedPointMap<Real> map, const ElementGrid grid) {
  const FixedPointPlane<Real> plane = map.plane(grid.image());
  grid.for_each([&](unsigned pixel, unsigned channel) { plane.advanced(channel).clear(pixel); });
}

template <typename T>
__global__ void __launch_bounds__(ElementGrid::kThreads)
    round_sums_kernel(const FixedPointMap<Compute<T>> map, const ElementGrid grid, T* result,
                      unsigned pixel_stride, unsigned channel_stride) {
  const FixedPointPlane<Compute<T>> plane = map.plane(grid.image());
  T* const image = result + grid.image() * map.sums_per_image();
  grid.for_each([&](unsigned pixel, unsigned channel) {
    image[uint64_t{pixel} * pixel_stride + uint64_t{channel} * channel_stride] =
        narrow<T>(plane.advanced(channel).value(pixel));
  });
}

// Zeroes the sums of the segments that have an exponent.
template <typename Real>
void clear_segments(const CudaContext& context, const FixedPointMap<Real>& map, int64_t images) {
  const ElementGrid grid(images, map.pixels, map.first.channels, /*channels_last=*/true);
  launch(context, clear_segments_kernel<Real>, grid.shape(), map, grid);
}

// Writes all of `result`, which is contiguous or channels-last.
template <typename T>
void round_sums(const CudaContext& context, const FixedPointMap<Compute<T>>& map,
                const View<T, 4>& result) {
  const bool channels_last = result.strides[1] == 1;
  const ElementGrid grid(result.sizes[0], map.pixels, map.first.channels, channels_last);
  launch(context, round_sums_kernel<T>, grid.shape(), map, grid, result.data,
         channels_last ? map.first.channels : 1, channels_last ? 1 : map.pixels);
}

}  // namespace encoding_ops::kernels::detection
