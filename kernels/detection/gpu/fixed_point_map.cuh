// The gradient of one level's map while it is scattered: a FixedPointSum for each element, in NHWC
// order, so that the channels of a pixel share a memory transaction.
//
// This is block floating point. A *segment* is 32 consecutive pixels of one image and channel, and
// has the exponent of its largest term. A segment without terms has none, and its sums are neither
// cleared nor read, so a few rois on a large map cost little more than writing the result.
//
// Atomics on one cache line serialise. So a small map with many terms has several copies of its
// sums, to which the blocks add in turn.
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
  [[nodiscard]] __device__ int exponent(unsigned pixel) const { return __ldg(exponent_of(pixel)); }
  __device__ __forceinline__ void add(unsigned pixel, Real term, int exponent) const {
    sum_of(pixel).add(term, {exponent - kBias, log2_terms});
  }

  __device__ __forceinline__ void clear(unsigned pixel) const {
    if (exponent(pixel) != 0) sum_of(pixel) = {};
  }
  [[nodiscard]] __device__ __forceinline__ Real value(unsigned pixel, int copies,
                                                      int64_t copy_stride) const {
    const int stored = exponent(pixel);
    Real total = 0;
    for (int copy = 0; stored != 0 && copy < copies; ++copy) {
      total += (&sum_of(pixel))[copy * copy_stride].value({stored - kBias, log2_terms});
    }
    return total;
  }

  // Whether any channel has terms in the segments of those pixels. The whole block calls this, at
  // channel 0.
  [[nodiscard]] __device__ __forceinline__ bool has_terms(unsigned first, unsigned last) const {
    bool found = false;
    const int* const end = exponent_of(last) + channels;
    for (const int* at = exponent_of(first) + threadIdx.x; at < end; at += blockDim.x) {
      found |= __ldg(at) != 0;
    }
    return __syncthreads_or(found);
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
  int copies = 1;
  int64_t copy_stride = 0;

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
        log2_block_pixels_(log2_block_pixels(images, pixels, channels)),
        blocks_per_image_(ceil_div(pixels, int64_t{1} << log2_block_pixels_)),
        channels_(channels),
        images_(images) {}

  [[nodiscard]] LaunchShape shape() const {
    return LaunchShape{.blocks = images_ * blocks_per_image_.divisor(), .threads = kThreads};
  }

  [[nodiscard]] __device__ int image() const {
    return blocks_per_image_.divide(blockIdx.x).quotient;
  }

  [[nodiscard]] __device__ unsigned first_pixel() const {
    return blocks_per_image_.divide(blockIdx.x).remainder << log2_block_pixels_;
  }
  [[nodiscard]] __device__ unsigned last_pixel() const {
    return min(first_pixel() + (1U << log2_block_pixels_), pixels_) - 1;
  }

  // Calls use(pixel, channel) for this thread's elements of image().
  template <typename Use>
  __device__ __forceinline__ void for_each(const Use& use) const {
    const unsigned first = first_pixel();
    const unsigned elements = channels_.divisor() << log2_block_pixels_;
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < elements; i += kThreads) {
      const auto [quotient, remainder] = channels_.divide(i);
      const unsigned pixel = first + (channels_last_ ? quotient : i % (1U << log2_block_pixels_));
      if (pixel < pixels_) use(pixel, channels_last_ ? remainder : i >> log2_block_pixels_);
    }
  }

 private:
  // A thread takes up to 16 elements, or fewer if the blocks would then be few.
  static int log2_block_pixels(int64_t images, unsigned pixels, unsigned channels) {
    constexpr int kEnoughBlocks = 1024;
    const auto elements = static_cast<unsigned>(
        std::clamp<int64_t>(images * pixels * channels / kEnoughBlocks, kThreads, 16 * kThreads));
    return std::bit_width(std::clamp(elements / channels, 1U, std::bit_ceil(pixels))) - 1;
  }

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
  if (!plane.has_terms(grid.first_pixel(), grid.last_pixel())) return;
  grid.for_each([&](unsigned pixel, unsigned channel) { plane.advanced(channel).clear(pixel); });
}

template <typename T>
__global__ void __launch_bounds__(ElementGrid::kThreads)
    round_sums_kernel(const FixedPointMap<Compute<T>> map, const ElementGrid grid, T* result,
                      unsigned pixel_stride, unsigned channel_stride) {
  const FixedPointPlane<Compute<T>> plane = map.plane(grid.image());
  T* const image = result + grid.image() * map.sums_per_image();
  const auto element = [&](unsigned pixel, unsigned channel) -> T& {
    return image[uint64_t{pixel} * pixel_stride + uint64_t{channel} * channel_stride];
  };
  if (plane.has_terms(grid.first_pixel(), grid.last_pixel())) {
    grid.for_each([&](unsigned pixel, unsigned channel) {
      element(pixel, channel) =
          narrow<T>(plane.advanced(channel).value(pixel, map.copies, map.copy_stride));
    });
  } else {
    grid.for_each([&](unsigned pixel, unsigned channel) { element(pixel, channel) = T{}; });
  }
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
