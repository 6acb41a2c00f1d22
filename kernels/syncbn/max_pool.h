// The max pooling that follows the first batch norm of most backbones, for channels-last maps.
//
// A *tap* is one position of the square window, numbered row by row. Forward leaves the winning tap
// of each output in one byte. Backward gathers: each input looks into the few windows that hold it.
// So there are no atomics and nothing to clear, and results repeat bit for bit.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/core/aligned_array.h"
#include "kernels/core/context.h"
#include "kernels/core/dtypes.h"
#include "kernels/core/integer.h"

namespace encoding_ops::kernels::syncbn {

// Every tensor is dense NHWC and not empty. An image has fewer than 2^30 elements, so that offsets
// within it take 32 bits: with 64, the index arithmetic would limit a GPU before memory does.
struct PoolGeometry {
  static constexpr int kMaxSize = 15;  // so that a tap fits a byte

  struct Sides {
    int height;
    int width;
  };

  int size;
  int stride;
  int padding;  // at most half the size, so that every window holds a pixel
  int64_t images;
  int channels;
  Sides input;
  Sides output;

  [[nodiscard]] ENCODING_HOST_DEVICE int image_elements(Sides sides) const {
    return sides.height * sides.width * channels;
  }
};

template <typename T>
struct MaxPoolParams {
  PoolGeometry geometry;
  const T* input;
  T* output;
  uint8_t* argmax;
};

template <typename T>
struct MaxPoolBackwardParams {
  PoolGeometry geometry;
  const T* grad_output;
  const uint8_t* argmax;
  T* grad_input;
};

template <typename T>
void max_pool(const CpuContext& context, const MaxPoolParams<T>& params);
template <typename T>
void max_pool(const CudaContext& context, const MaxPoolParams<T>& params);
template <typename T>
void max_pool_backward(const CpuContext& context, const MaxPoolBackwardParams<T>& params);
template <typename T>
void max_pool_backward(const CudaContext& context, const MaxPoolBackwardParams<T>& params);

// Finds the pixel and the channel of an offset within an image.
class PixelFinder {
 public:
  struct Place {
    int row;
    int column;
    int channel;
  };

  PixelFinder(int width, int channels) : by_width_(width), by_channels_(channels) {}

  ENCODING_HOST_DEVICE Place operator()(int offset) const {
    const auto [pixel, channel] = by_channels_.divide(offset);
    const auto [row, column] = by_width_.divide(pixel);
    return {row, column, channel};
  }

 private:
  IntDivisor by_width_;
  IntDivisor by_channels_;
};

// Each of these two computes kLanes adjacent elements of its result, at an offset within an image.

template <typename T>
class MaxPooling {
  using Real = Compute<T>;
  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

 public:
  explicit MaxPooling(const MaxPoolParams<T>& params)
      : p_(params), find_(params.geometry.output.width, params.geometry.channels) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int image_elements() const {
    return p_.geometry.image_elements(p_.geometry.output);
  }

  // As in torch, the first of equal values wins, and the last NaN wins over all.
  template <int kLanes>
  ENCODING_HOST_DEVICE void compute(int64_t image, int offset) const {
    const PoolGeometry& g = p_.geometry;
    const auto [row, column, channel] = find_(offset);
    const int top = row * g.stride - g.padding;
    const int left = column * g.stride - g.padding;
    const int first_i = clamp(-top, 0, g.size);
    const int first_j = clamp(-left, 0, g.size);
    const int end_i = clamp(g.input.height - top, 0, g.size);
    const int end_j = clamp(g.input.width - left, 0, g.size);
    const T* const input = p_.input + image * g.image_elements(g.input) + channel;

    Real best[kLanes];
    int best_tap[kLanes];
    ENCODING_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      best[lane] = -kInfinity;
      best_tap[lane] = first_i * g.size + first_j;
    }
    for (int i = first_i; i < end_i; ++i) {
      for (int j = first_j; j < end_j; ++j) {
        const int at = ((top + i) * g.input.width + left + j) * g.channels;
        const auto in = AlignedArray<T, kLanes>::load(input + at);
        ENCODING_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          const Real value = widen(in.at[lane]);
          const bool is_greater = value > best[lane];
          const bool is_nan = std::isnan(value);
          best[lane] = is_greater || is_nan ? value : best[lane];
          best_tap[lane] = is_greater || is_nan ? i * g.size + j : best_tap[lane];
        }
      }
    }

    AlignedArray<T, kLanes> out;
    AlignedArray<uint8_t, kLanes> taps;
    ENCODING_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      out.at[lane] = narrow<T>(best[lane]);
      taps.at[lane] = static_cast<uint8_t>(best_tap[lane]);
    }
    out.store(p_.output + image * image_elements() + offset);
    taps.store(p_.argmax + image * image_elements() + offset);
  }

 private:
  MaxPoolParams<T> p_;
  PixelFinder find_;
};

template <typename T>
class MaxPoolingGradient {
 public:
  explicit MaxPoolingGradient(const MaxPoolBackwardParams<T>& params)
      : p_(params),
        find_(params.geometry.input.width, params.geometry.channels),
        by_stride_(params.geometry.stride) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int image_elements() const {
    return p_.geometry.image_elements(p_.geometry.input);
  }

  template <int kLanes>
  ENCODING_HOST_DEVICE void compute(int64_t image, int offset) const {
    const PoolGeometry& g = p_.geometry;
    const auto [y, x, channel] = find_(offset);
    // The last window that starts at or before this pixel, and the pixel's tap in it.
    const auto [last_row, first_i] = by_stride_.divide(y + g.padding);
    const auto [last_column, first_j] = by_stride_.divide(x + g.padding);
    const int64_t start = image * g.image_elements(g.output) + channel;

    Compute<T> sums[kLanes] = {};
    for (int row = last_row, i = first_i; row >= 0 && i < g.size; --row, i += g.stride) {
      for (int column = last_column, j = first_j; column >= 0 && j < g.size;
           --column, j += g.stride) {
        if (row >= g.output.height || column >= g.output.width) continue;
        const int at = (row * g.output.width + column) * g.channels;
        const auto taps = AlignedArray<uint8_t, kLanes>::load(p_.argmax + start + at);
        const auto dy = AlignedArray<T, kLanes>::load(p_.grad_output + start + at);
        ENCODING_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          if (taps.at[lane] == i * g.size + j) sums[lane] += widen(dy.at[lane]);
        }
      }
    }

    AlignedArray<T, kLanes> out;
    ENCODING_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) out.at[lane] = narrow<T>(sums[lane]);
    out.store(p_.grad_input + image * image_elements() + offset);
  }

 private:
  MaxPoolBackwardParams<T> p_;
  PixelFinder find_;
  IntDivisor by_stride_;
};

}  // namespace encoding_ops::kernels::syncbn
