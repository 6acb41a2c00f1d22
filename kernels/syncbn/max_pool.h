// The max pooling that follows the first batch norm of most backbones, made for channels-last maps.
//
// A *tap* is one position of the square window, numbered row by row. Forward leaves the winning tap
// of each output in one byte. Backward gathers: each input looks into the few windows that hold it.
// So there are no atomics and nothing to clear, and results repeat bit for bit.
//
// One call of pool() or gather() takes kLanes adjacent channels of one pixel.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/core/context.h"
#include "kernels/core/integer.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::syncbn {

struct Window {
  static constexpr int kMaxSize = 15;  // so that a tap fits a byte

  int size;
  int stride;
  int padding;  // at most half the size, so that every window holds a pixel
};

// Heights and widths are below 2^30. What a kernel writes is dense and channels-last.
template <typename T>
struct MaxPoolParams {
  Window window;
  View<const T, 4> input;
  View<T, 4> output;
  View<uint8_t, 4> argmax;
};

template <typename T>
struct MaxPoolBackwardParams {
  Window window;
  View<const T, 4> grad_output;
  View<const uint8_t, 4> argmax;
  View<T, 4> grad_input;
};

template <typename T>
void max_pool(const CpuContext& context, const MaxPoolParams<T>& params);
template <typename T>
void max_pool(const CudaContext& context, const MaxPoolParams<T>& params);
template <typename T>
void max_pool_backward(const CpuContext& context, const MaxPoolBackwardParams<T>& params);
template <typename T>
void max_pool_backward(const CudaContext& context, const MaxPoolBackwardParams<T>& params);

// Adjacent channels, which move in one access.
template <typename T, int kLanes>
struct alignas(sizeof(T) * kLanes) Channels {
  T values[kLanes];
};

// Numbers the groups of channels of a map in the order of memory.
class Places {
 public:
  struct Place {
    int64_t image;
    int row;
    int column;
    int64_t channel;
  };

  // The map must not be empty.
  template <typename T>
  Places(const View<T, 4>& map, int lanes)
      : lanes_(lanes),
        groups_(map.sizes[1] / lanes),
        height_(map.sizes[2]),
        width_(map.sizes[3]),
        count_(map.sizes[0] * height_ * width_ * groups_),
        by_groups_(groups_),
        by_height_(height_),
        by_width_(width_) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t count() const { return count_; }

  ENCODING_HOST_DEVICE Place operator[](int64_t index) const {
    const int64_t pixel = index / by_groups_;
    const int64_t row = pixel / by_width_;
    const int64_t image = row / by_height_;
    return {image, static_cast<int>(row - image * height_), static_cast<int>(pixel - row * width_),
            (index - pixel * groups_) * lanes_};
  }

 private:
  int lanes_;
  int64_t groups_;
  int64_t height_;
  int64_t width_;
  int64_t count_;
  Divisor by_groups_;
  Divisor by_height_;
  Divisor by_width_;
};

template <int kLanes, typename T>
ENCODING_HOST_DEVICE Channels<T, kLanes> load_channels(const T& first) {
  return *reinterpret_cast<const Channels<T, kLanes>*>(&first);
}

template <int kLanes, typename T>
ENCODING_HOST_DEVICE void store_channels(T& first, const Channels<T, kLanes>& channels) {
  *reinterpret_cast<Channels<T, kLanes>*>(&first) = channels;
}

template <typename Real>
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

// As in torch, the first of equal values wins, and the last NaN wins over all.
template <int kLanes, typename T>
ENCODING_HOST_DEVICE void pool(const MaxPoolParams<T>& p, const Places::Place& at) {
  const auto [size, stride, padding] = p.window;
  const int top = at.row * stride - padding;
  const int left = at.column * stride - padding;
  const int first_row = clamp(-top, 0, size);
  const int first_column = clamp(-left, 0, size);
  const int end_row = clamp(static_cast<int>(p.input.sizes[2]) - top, 0, size);
  const int end_column = clamp(static_cast<int>(p.input.sizes[3]) - left, 0, size);

  Compute<T> best[kLanes];
  int best_tap[kLanes];
  ENCODING_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    best[lane] = -kInfinity<Compute<T>>;
    best_tap[lane] = first_row * size + first_column;
  }
  for (int i = first_row; i < end_row; ++i) {
    for (int j = first_column; j < end_column; ++j) {
      const auto in = load_channels<kLanes>(p.input(at.image, at.channel, top + i, left + j));
      ENCODING_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const Compute<T> value = widen(in.values[lane]);
        const bool wins = value > best[lane] || std::isnan(value);
        best[lane] = wins ? value : best[lane];
        best_tap[lane] = wins ? i * size + j : best_tap[lane];
      }
    }
  }

  Channels<T, kLanes> out;
  Channels<uint8_t, kLanes> taps;
  ENCODING_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    out.values[lane] = narrow<T>(best[lane]);
    taps.values[lane] = static_cast<uint8_t>(best_tap[lane]);
  }
  store_channels(p.output(at.image, at.channel, at.row, at.column), out);
  store_channels(p.argmax(at.image, at.channel, at.row, at.column), taps);
}

template <int kLanes, typename T>
ENCODING_HOST_DEVICE void gather(const MaxPoolBackwardParams<T>& p, const IntDivisor& by_stride,
                                 const Places::Place& at) {
  const auto [size, stride, padding] = p.window;
  // The last window that starts at or before this pixel, and the pixel's place in it.
  const auto [last_row, first_i] = by_stride.divide(at.row + padding);
  const auto [last_column, first_j] = by_stride.divide(at.column + padding);

  Compute<T> sums[kLanes] = {};
  for (int row = last_row, i = first_i; row >= 0 && i < size; --row, i += stride) {
    for (int column = last_column, j = first_j; column >= 0 && j < size; --column, j += stride) {
      if (row >= p.argmax.sizes[2] || column >= p.argmax.sizes[3]) continue;
      const auto taps = load_channels<kLanes>(p.argmax(at.image, at.channel, row, column));
      const auto dy = load_channels<kLanes>(p.grad_output(at.image, at.channel, row, column));
      ENCODING_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        if (taps.values[lane] == i * size + j) sums[lane] += widen(dy.values[lane]);
      }
    }
  }

  Channels<T, kLanes> out;
  ENCODING_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) out.values[lane] = narrow<T>(sums[lane]);
  store_channels(p.grad_input(at.image, at.channel, at.row, at.column), out);
}

}  // namespace encoding_ops::kernels::syncbn
