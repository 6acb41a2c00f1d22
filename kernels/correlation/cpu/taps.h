// The taps of a run of `resample2d`'s outputs: where they read the input, and with which weights.
#pragma once

#include <limits>

#include "kernels/core/cpu/positions.h"
#include "kernels/correlation/resample.h"

namespace encoding_ops::kernels::correlation::cpu {

// The input's sizes, and the dimension along which the hot loops are vectorized.
struct InputLayout {
  int64_t channels;
  int height;
  int width;
  bool lanes_are_channels;  // otherwise they are adjacent outputs, which gather their taps
  // A tap's offset is its pixel's index times this. It is 1 if lanes are channels, since those
  // loops apply the stride themselves.
  int pixel_stride;
  int64_t image_stride;  // of the offsets, within a stack

  template <typename T>
  explicit InputLayout(const View<T, 4>& input)
      : channels(input.sizes[1]),
        height(static_cast<int>(input.sizes[2])),
        width(static_cast<int>(input.sizes[3])),
        lanes_are_channels(input.strides[3] >= kMaxLanes ||
                           input.strides[2] * height > std::numeric_limits<int32_t>::max()),
        pixel_stride(lanes_are_channels ? 1 : static_cast<int>(input.strides[3])),
        image_stride(int64_t{height} * width * (lanes_are_channels ? 1 : channels)) {}

  [[nodiscard]] Span offsets(Span rows) const {
    if (rows.end > height) return {0, rows.end / height * image_stride};
    return {rows.begin * width * pixel_stride, rows.end * width * pixel_stride};
  }
};

// Taps (resample.h), for a vector of positions.
template <typename Vec>
struct VectorTaps {
  using Real = Vec::Scalar;
  using Ints = IntsOf<Vec>;

  Ints index[2];
  Vec fraction;

  // `shift` is the position within the kernel's box.
  VectorTaps(const Vec& position, int size, int shift) {
    constexpr Real kFar = 0x1p30;
    const SimdLinearTaps<Vec> near(min(max(position, -kFar), kFar));
    unrolled<2>([&](int tap) { index[tap] = min(max(near.cell + tap, 0) + shift, size - 1); });
    fraction = near.fraction + position * 0;  // NaN if the position is not finite
  }

  [[nodiscard]] Vec weight(int tap) const { return tap == 0 ? 1 - fraction : fraction; }
  // Positive unless the border has made both taps one pixel.
  [[nodiscard]] Ints gap() const { return index[1] - index[0]; }
  // Then gives the first all the weight. NaN stays NaN.
  void merge() { fraction = fraction * min(gap(), 1).template cast<Real>(); }
  [[nodiscard]] Ints nearest() const {
    const Ints step = if_nonpositive(0.5F - fraction, 1, 0).template cast<int32_t>();
    return min(index[0] + step, index[1]);
  }
};

// Tap 2 * m + n is in row m and column n of the four around a position. Nearest mode has one tap.
template <typename Real>
struct RunTaps {
  static constexpr int64_t kMaxLength = 256;
  static constexpr int kPrefetchRows = 4;
  static constexpr int kNoOffset = -1;

  alignas(64) Real flow[2][kMaxLength] = {};
  Real fraction[2][kMaxLength] = {};  // as in the flow, x and then y
  Real weight[4][kMaxLength] = {};
  int32_t offset[4][kMaxLength] = {};
  // The offsets that later rows will probably read. The hardware prefetcher cannot follow a flow.
  int32_t prefetch[kMaxLength] = {};
  int64_t size = 0;
  InputLayout layout;
  bool bilinear;

  template <typename Visit>
  void for_each_tap(const Visit& visit) const {
    bilinear ? unrolled<4>(visit) : visit(0);
  }

  // Fills the other arrays from `flow`, for one position within the kernel's box. The last vector
  // is filled past the run's end, which is safe: any flow gives offsets inside the frame.
  //
  // Beyond the border several taps are one pixel, and adding to it again would wait for the last
  // store. So with kMerges the first gets all their weight, and the others kNoOffset.
  template <bool kMerges>
  void locate(const CpuContext& context, const Run& run, int down, int across) {
    size = run.size;
    for_each_vector<Real>(context, size, [=, this, in = layout]<typename Vec>(int64_t i) {
      using Ints = VectorTaps<Vec>::Ints;
      const Coordinates<Vec> from(run, i);
      const auto x = from.column.template cast<Real>();
      const auto y = from.row.template cast<Real>();
      VectorTaps<Vec> columns(x + Vec::load(flow[0] + i), in.width, across);
      VectorTaps<Vec> rows(y + Vec::load(flow[1] + i), in.height, down);
      const Ints origin = from.image * static_cast<int>(in.image_stride);
      const auto offset_of = [&](const Ints& row, const Ints& column) {
        return origin + row * (in.width * in.pixel_stride) + column * in.pixel_stride;
      };
      offset_of(min(rows.index[1] + kPrefetchRows, in.height - 1), columns.index[0])
          .store(prefetch + i);
      if (!bilinear) {
        offset_of(rows.nearest(), columns.nearest()).store(offset[0] + i);
        Vec(1).store(weight[0] + i);
        return;
      }
      columns.fraction.store(fraction[0] + i);
      rows.fraction.store(fraction[1] + i);
      if constexpr (kMerges) {
        columns.merge();
        rows.merge();
      }
      unrolled<4>([&](int tap) {
        Ints at = offset_of(rows.index[tap / 2], columns.index[tap % 2]);
        if (kMerges && tap % 2 == 1) at = if_greater(columns.gap(), 0, at, Ints(kNoOffset));
        if (kMerges && tap / 2 == 1) at = if_greater(rows.gap(), 0, at, Ints(kNoOffset));
        at.store(offset[tap] + i);
        (rows.weight(tap / 2) * columns.weight(tap % 2)).store(weight[tap] + i);
      });
    });
  }

  // Bounds on the rows that a kernel of size 1 reads, without the cost of locate().
  [[nodiscard]] Span reach(const CpuContext& context, const Run& run) const {
    return rows_reached(context, run, flow[1], layout.height);
  }
};

}  // namespace encoding_ops::kernels::correlation::cpu
