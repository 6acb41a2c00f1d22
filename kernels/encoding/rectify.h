// rectify: parameters, launchers and the factor. It makes up for the taps of a convolution that
// fell on zero padding:
//
//   result[n, c, y, x] = source[n, c, y, x] * factor(y, x)
//   factor = (taps in a whole window, or 1 with `average`) / (taps inside the input)
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/context.h"
#include "kernels/core/integer.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::encoding {

// One axis of the convolution.
class Axis {
 public:
  // This extent is the true one only for kernel 3 or dilation 1. It is kept because trained
  // networks depend on it.
  Axis(int64_t input, int64_t output, int64_t kernel, int64_t stride, int64_t padding,
       int64_t dilation)
      : input_(input),
        stride_(stride),
        padding_(padding),
        extent_(kernel + 2 * (dilation - 1)),
        dilation_(dilation),
        by_dilation_(dilation),
        whole_taps_(ceil_div(extent_, dilation)),
        inner_begin_(std::min(ceil_div(padding, stride), output)) {
    const int64_t last_start = input + padding - extent_;
    inner_size_ =
        last_start < 0 ? 0 : clamp(last_start / stride + 1, inner_begin_, output) - inner_begin_;
    border_size_ = output - inner_size_;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t whole_taps() const { return whole_taps_; }

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t taps(int64_t index) const {
    if (is_inner(index)) return whole_taps_;
    const int64_t start = index * stride_ - padding_;
    const int64_t inside = clamp(start + extent_, 0, input_) - clamp(start, 0, input_);
    return ((inside < 1 ? 1 : inside) + dilation_ - 1) / by_dilation_;
  }

  // *Inner* outputs have their whole window inside the input. The rest are the *border*.
  [[nodiscard]] ENCODING_HOST_DEVICE bool is_inner(int64_t index) const {
    return static_cast<uint64_t>(index - inner_begin_) < static_cast<uint64_t>(inner_size_);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t inner_size() const { return inner_size_; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t border_size() const { return border_size_; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t inner(int64_t n) const { return inner_begin_ + n; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t border(int64_t n) const {
    return n < inner_begin_ ? n : n + inner_size_;
  }

 private:
  int64_t input_;
  int64_t stride_;
  int64_t padding_;
  int64_t extent_;
  int64_t dilation_;
  Divisor by_dilation_;
  int64_t whole_taps_;
  int64_t inner_begin_;
  int64_t inner_size_;
  int64_t border_size_;
};

struct Pixel {
  int64_t y;
  int64_t x;
};

struct Window {
  Axis rows;
  Axis columns;
  bool average = false;

  template <typename Real>
  [[nodiscard]] ENCODING_HOST_DEVICE Real factor(const Pixel& pixel) const {
    const int64_t whole = average ? 1 : rows.whole_taps() * columns.whole_taps();
    return static_cast<Real>(whole) / static_cast<Real>(rows.taps(pixel.y) * columns.taps(pixel.x));
  }
};

// Enumerates the pixels whose factor may differ from 1 without `average`: first the border rows in
// full, then the two ends of each inner row.
class Border {
 public:
  explicit Border(const Window& window)
      : window_(window),
        width_(window.columns.inner_size() + window.columns.border_size()),
        in_border_rows_(window.rows.border_size() * width_),
        by_width_(width_),
        by_ends_(std::max<int64_t>(window.columns.border_size(), 1)) {}

  [[nodiscard]] int64_t size() const {
    return in_border_rows_ + window_.rows.inner_size() * window_.columns.border_size();
  }

  ENCODING_HOST_DEVICE Pixel operator[](int64_t n) const {
    if (n < in_border_rows_) {
      const int64_t row = n / by_width_;
      return {window_.rows.border(row), n - row * width_};
    }
    n -= in_border_rows_;
    const int64_t row = n / by_ends_;
    return {window_.rows.inner(row),
            window_.columns.border(n - row * window_.columns.border_size())};
  }

 private:
  Window window_;
  int64_t width_;
  int64_t in_border_rows_;
  Divisor by_width_;
  Divisor by_ends_;
};

template <typename T>
struct RectifyParams {
  Window window;
  View<T, 4> result;  // (N, C, Ho, Wo), not empty, contiguous or channels-last
  const T* source;    // laid out alike; it may be the result itself

  // The adjacent elements that belong to one pixel: C in NHWC, and 1 in NCHW.
  [[nodiscard]] int64_t inner_channels() const {
    return result.strides[1] == 1 ? result.sizes[1] : 1;
  }
  // After how many elements the factors repeat.
  [[nodiscard]] int64_t period() const {
    return inner_channels() * result.sizes[2] * result.sizes[3];
  }
  [[nodiscard]] int64_t elements() const {
    return result.sizes[0] * result.sizes[1] * result.sizes[2] * result.sizes[3];
  }
};

template <typename T>
void rectify(const CpuContext& context, const RectifyParams<T>& params);
template <typename T>
void rectify(const CudaContext& context, const RectifyParams<T>& params);

// Scales only the border, in place and with any strides. Without `average`, other factors are 1.
template <typename T>
void rectify_border(const CpuContext& context, const Window& window, const View<T, 4>& output);
template <typename T>
void rectify_border(const CudaContext& context, const Window& window, const View<T, 4>& output);

}  // namespace encoding_ops::kernels::encoding
