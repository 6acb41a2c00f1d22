// Where attention and convolution take their samples.
//
// In each image, every *query* samples each *head* of a map at some *points* of each *level*. For a
// convolution the queries are the output's pixels, the heads its offset groups, and the points the
// positions in its window; it has one level.
//
// Both structs have `sizes`, and these members:
//
//   kSummed                     whether a query's samples of one head are summed into one row
//   level(l)
//   query_at(place)             a permutation of the queries, in which neighbours sample alike
//   row(index)                  the sample's row among the results, or their gradients
//   (index, level)              the sample
//   store(index, level, ...)    writes the gradients of its position and scale, if they are wanted
#pragma once

#include <cmath>

#include "kernels/core/aligned_array.h"
#include "kernels/core/any_view.h"
#include "kernels/deformable/sample.h"
#include "kernels/deformable/strip_order.h"

namespace encoding_ops::kernels::deformable {

// One image and head has fewer than 2^31 samples.
struct SampleSizes {
  int64_t images;
  int queries;
  int heads;
  int levels;
  int points;
};

struct SampleIndex {
  int64_t image;
  int query;
  int head;
  int level;
  int point;
};

template <typename Real>
struct AttentionSamples {
  static constexpr bool kSummed = true;

  SampleSizes sizes;
  int pixels;             // of all levels
  const int64_t* shapes;  // (levels, 2)
  const int64_t* starts;  // (levels)
  // These four are dense and flattened, and each location is aligned as a whole.
  AnyView<const Real, 1> locations;
  AnyView<const Real, 1> weights;
  AnyView<Real, 1> grad_locations;
  AnyView<Real, 1> grad_weights;

  // One that does not lie within the pixels has none.
  [[nodiscard]] ENCODING_HOST_DEVICE Level level(int index) const {
    const uint64_t height = shapes[int64_t{2} * index];
    const uint64_t width = shapes[int64_t{2} * index + 1];
    const uint64_t first = starts[index];
    const uint64_t all = pixels;
    if (height > kMaxSide || width > kMaxSide || first > all) return {};
    const Level level{static_cast<int>(first), {static_cast<int>(height), static_cast<int>(width)}};
    return int64_t{level.frame.y} * level.frame.x <= pixels - level.first ? level : Level{};
  }

  // As many queries as pixels are taken to be an encoder's, one at each pixel. A wrong guess costs
  // only locality.
  [[nodiscard]] ENCODING_HOST_DEVICE int query_at(int place) const {
    using Order = StripOrder<8, PlainDivisor>;
    if (sizes.queries != pixels) return place;
    for (int index = 0, first = 0; index < sizes.levels; ++index) {
      const auto [height, width] = level(index).frame;
      if (height * width > pixels - first) break;
      if (place - first < height * width) {
        const Order order{PlainDivisor(height), PlainDivisor(Order::last_width_of(width)),
                          Order::last_strip_of(width)};
        const Point at = order.pixel_at(place - first);
        return first + at.y * width + at.x;
      }
      first += height * width;
    }
    return place;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t row(const SampleIndex& index) const {
    return (index.image * sizes.queries + index.query) * sizes.heads + index.head;
  }

  ENCODING_HOST_DEVICE Sample<Real> operator()(const SampleIndex& index, const Level& level) const {
    Real x = 0;
    Real y = 0;
    Real weight = 0;
    const auto load_location = [&]<typename T>(const T* from) {
      const auto pair = AlignedArray<T, 2>::load(from);
      x = widen(pair.at[0]);
      y = widen(pair.at[1]);
    };
    locations.with_pointer(load_location, 2 * number(index));
    weights.with_pointer([&](const auto* from) { weight = widen(*from); }, number(index));
    return Sample<Real>::at(taps_at(y, level.frame.y), taps_at(x, level.frame.x), weight,
                            level.frame);
  }

  ENCODING_HOST_DEVICE void store(const SampleIndex& index, const Level& level,
                                  const SampleGradient<Real>& gradient) const {
    const auto store_location = [&]<typename T>(T* to) {
      const AlignedArray<T, 2> pair{{narrow<T>(gradient.x * static_cast<Real>(level.frame.x)),
                                     narrow<T>(gradient.y * static_cast<Real>(level.frame.y))}};
      pair.store(to);
    };
    grad_locations.with_pointer(store_location, 2 * number(index));
    grad_weights.with_pointer([&]<typename T>(T* to) { *to = narrow<T>(gradient.scale); },
                              number(index));
  }

  // Of the sample, in `weights`.
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t number(const SampleIndex& index) const {
    return row(index) * (sizes.levels * sizes.points) + (index.level * sizes.points + index.point);
  }

 private:
  // The position is location * size - 1/2. Rounding it would cost a wide map's fraction several
  // bits, so the fraction comes from the exact product.
  ENCODING_HOST_DEVICE static LinearTaps<Real> taps_at(Real location, int size) {
    const auto scale = static_cast<Real>(size);
    const int cell = locate(std::fma(location, scale, Real{-0.5}), -3, size + 1).cell;
    const Real fraction = std::fma(location, scale, Real{-0.5} - static_cast<Real>(cell));
    return fraction < 0 ? LinearTaps<Real>{cell - 1, fraction + 1}
                        : LinearTaps<Real>{cell, fraction};
  }
};

// The padded input's sides are at most kMaxSide, so that an offset's whole pixels can be added.
struct Window {
  Point size;
  Point stride;
  Point padding;
  Point dilation;
};

template <typename Real>
struct ConvolutionSamples {
  static constexpr bool kSummed = false;
  using Order = StripOrder<16, IntDivisor>;

  Window window;
  Point input_frame;
  AnyMap<const Real> offset;  // (B, heads * points * 2, H, W) of the output, y first
  AnyMap<const Real> mask;    // (B, heads * points, H, W), or absent
  AnyMap<Real> grad_offset;
  AnyMap<Real> grad_mask;

  Point frame{static_cast<int>(offset.size(2)), static_cast<int>(offset.size(3))};
  SampleSizes sizes{.images = offset.size(0),
                    .queries = frame.y * frame.x,
                    .heads = static_cast<int>(offset.size(1) / 2 / window.size.y / window.size.x),
                    .levels = 1,
                    .points = window.size.y * window.size.x};
  IntDivisor width{frame.x};
  IntDivisor window_width{window.size.x};
  Order order{IntDivisor(frame.y), IntDivisor(Order::last_width_of(frame.x)),
              Order::last_strip_of(frame.x)};

  [[nodiscard]] ENCODING_HOST_DEVICE Level level(int /*index*/) const { return {0, input_frame}; }

  [[nodiscard]] ENCODING_HOST_DEVICE int query_at(int place) const {
    const Point at = order.pixel_at(place);
    return at.y * frame.x + at.x;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t row(const SampleIndex& index) const {
    const int64_t query = index.image * sizes.queries + index.query;
    return (query * sizes.points + index.point) * sizes.heads + index.head;
  }

  // The pixel that a point of this output pixel's window would read without its offset.
  [[nodiscard]] ENCODING_HOST_DEVICE Point base(Point at, int point) const {
    const auto [down, right] = window_width.divide(point);
    return Point{at.y * window.stride.y + down * window.dilation.y,
                 at.x * window.stride.x + right * window.dilation.x} -
           window.padding;
  }

  // The offset is split before the base is added, so its fraction keeps all its bits.
  [[nodiscard]] ENCODING_HOST_DEVICE Sample<Real> moved(Point base, Real dy, Real dx,
                                                        Real scale) const {
    constexpr int kFar = 1 << 30;
    LinearTaps<Real> y = locate(dy, -kFar, kFar);
    LinearTaps<Real> x = locate(dx, -kFar, kFar);
    y.cell += base.y;
    x.cell += base.x;
    return Sample<Real>::at(y, x, scale, input_frame);
  }

  ENCODING_HOST_DEVICE Sample<Real> operator()(const SampleIndex& index,
                                               const Level& /*level*/) const {
    const auto [y, x] = width.divide(index.query);
    const int channel = index.head * sizes.points + index.point;
    Real down = 0;
    Real right = 0;
    Real scale = 1;
    const auto load_offset = [&](const auto* from) {
      down = widen(from[0]);
      right = widen(from[offset.stride(1)]);
    };
    offset.with_pointer(load_offset, index.image, 2 * channel, y, x);
    mask.with_pointer([&](const auto* from) { scale = widen(*from); }, index.image, channel, y, x);
    return moved(base({y, x}, index.point), down, right, scale);
  }

  ENCODING_HOST_DEVICE void store(const SampleIndex& index, const Level& /*level*/,
                                  const SampleGradient<Real>& gradient) const {
    const auto [y, x] = width.divide(index.query);
    store(index.image, index.head * sizes.points + index.point, Point{y, x}, gradient);
  }

  // `channel` is the mask's.
  ENCODING_HOST_DEVICE void store(int64_t image, int channel, Point at,
                                  const SampleGradient<Real>& gradient) const {
    const auto store_offset = [&]<typename T>(T* to) {
      to[0] = narrow<T>(gradient.y);
      to[grad_offset.stride(1)] = narrow<T>(gradient.x);
    };
    grad_offset.with_pointer(store_offset, image, 2 * channel, at.y, at.x);
    grad_mask.with_pointer([&]<typename T>(T* to) { *to = narrow<T>(gradient.scale); }, image,
                           channel, at.y, at.x);
  }
};

}  // namespace encoding_ops::kernels::deformable
