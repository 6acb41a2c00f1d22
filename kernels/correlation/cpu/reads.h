// Where a run of outputs of `resample2d` reads its input, and with which weights.
#pragma once

#include <limits>

#include "kernels/core/cpu/positions.h"
#include "kernels/correlation/resample.h"

namespace encoding_ops::kernels::correlation::cpu {

// The input's sizes, and how the hot loops go over it.
struct Frame {
  int64_t channels;
  int height;
  int width;
  bool lanes_are_channels;  // or else outputs, which gather their values
  int unit;                 // a *place* is a pixel's number times this: for gathers, its offset

  template <typename T>
  explicit Frame(const View<T, 4>& input)
      : channels(input.sizes[1]),
        height(static_cast<int>(input.sizes[2])),
        width(static_cast<int>(input.sizes[3])),
        lanes_are_channels(input.strides[3] >= kMaxLanes ||
                           input.strides[2] * height > std::numeric_limits<int32_t>::max()),
        unit(lanes_are_channels ? 1 : static_cast<int>(input.strides[3])) {}

  [[nodiscard]] Span places(Span rows) const {
    return {rows.begin * width * unit, rows.end * width * unit};
  }
};

// Taps (resample.h), for a vector of positions.
template <typename Vec>
struct VectorTaps {
  using Real = Vec::Scalar;
  using Ints = IntsOf<Vec>;

  Ints index[2];
  Vec fraction;

  // `shift` is the offset within the kernel.
  VectorTaps(const Vec& position, int size, int shift) {
    constexpr Real kFar = 0x1p30;
    const SimdLinearTaps<Vec> near(min(max(position, -kFar), kFar));
    unrolled<2>([&](int tap) { index[tap] = min(max(near.cell + tap, 0) + shift, size - 1); });
    fraction = near.fraction + position * 0;  // NaN if the position is not finite
  }

  [[nodiscard]] Vec weight(int tap) const { return tap == 0 ? 1 - fraction : fraction; }
  [[nodiscard]] Ints nearest() const {
    const Ints step = if_nonpositive(0.5F - fraction, 1, 0).template cast<int32_t>();
    return min(index[0] + step, index[1]);
  }
};

// Tap 2 * m + n is in row m and column n of the four around a position. Nearest mode has one tap.
template <typename Real>
struct Reads {
  static constexpr int64_t kLongest = 256;
  static constexpr int kRowsAhead = 4;

  alignas(64) Real flow[2][kLongest] = {};
  Real fraction[2][kLongest] = {};  // as in the flow, x and then y
  Real weight[4][kLongest] = {};
  int32_t place[4][kLongest] = {};
  // What later rows will probably read. The hardware's prefetcher cannot follow a flow.
  int32_t ahead[kLongest] = {};
  int64_t size = 0;
  Frame frame;
  bool bilinear;

  template <typename Visit>
  void for_each_tap(const Visit& visit) const {
    bilinear ? unrolled<4>(visit) : visit(0);
  }

  // Fills the other arrays from `flow`, for one offset within the kernel. The last vector is filled
  // whole, which is safe: any flow gives places inside the frame.
  void locate(const CpuContext& context, const Run& run, int down, int across) {
    size = run.size;
    for_each_vector<Real>(context, size, [=, this, in = frame]<typename Vec>(int64_t i) {
      using Ints = VectorTaps<Vec>::Ints;
      const auto x = columns_of<Vec>(run, i).template cast<Real>();
      const auto y = static_cast<Real>(run.y);
      const VectorTaps<Vec> columns(x + Vec::load(flow[0] + i), in.width, across);
      const VectorTaps<Vec> rows(y + Vec::load(flow[1] + i), in.height, down);
      const auto put = [&](const Ints& row, const Ints& column, int32_t* places) {
        (row * (in.width * in.unit) + column * in.unit).store(places + i);
      };
      put(min(rows.index[1] + kRowsAhead, in.height - 1), columns.index[0], ahead);
      if (!bilinear) {
        put(rows.nearest(), columns.nearest(), place[0]);
        Vec(1).store(weight[0] + i);
        return;
      }
      columns.fraction.store(fraction[0] + i);
      rows.fraction.store(fraction[1] + i);
      unrolled<4>([&](int tap) {
        put(rows.index[tap / 2], columns.index[tap % 2], place[tap]);
        (rows.weight(tap / 2) * columns.weight(tap % 2)).store(weight[tap] + i);
      });
    });
  }

  // Bounds on the rows that a kernel of size 1 reads, without the cost of locate().
  [[nodiscard]] Span reach(const CpuContext& context, const Run& run) const {
    return rows_reached(context, run, flow[1], frame.height);
  }
};

}  // namespace encoding_ops::kernels::correlation::cpu
