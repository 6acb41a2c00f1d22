// The hot loops of `correlation`: one row of the volume, and one row of a map's gradient.
//
// Lanes are adjacent pixels, so a horizontal displacement is an unaligned load. Displacements that
// take a whole vector out of the frame are skipped, and the others find zeros in the rows' gaps.
#pragma once

#include "kernels/core/cpu/rows.h"

namespace encoding_ops::kernels::correlation::cpu {

// The displacements along one axis.
struct Shifts {
  int64_t first;
  int64_t step;
  int64_t count;
  int64_t size;  // of the frame

  int64_t operator[](int64_t index) const { return first + index * step; }
  [[nodiscard]] Shifts reversed() const { return {-first, -step, count, size}; }
  // Those that leave some of the `lanes` pixels from `pixel` on inside the frame.
  [[nodiscard]] Span inside(int64_t pixel, int64_t lanes = 1) const {
    return steps_within({1 - lanes, size}, pixel + first, step, count);
  }
};

// sums[v] += first[c] * (second[c] moved by v steps), over the channels. All rows have one pitch.
template <typename Vec, int kShifts, typename Real>
void add_dots(const Real* first, const Real* second, Real* sums, int64_t pitch, int64_t step,
              int64_t channels) {
  Vec block[kShifts];
  unrolled<kShifts>([&](int v) { block[v] = Vec::load(sums + v * pitch); });
  for (; channels > 0; --channels, first += pitch, second += pitch) {
    const Vec value = Vec::load(first);
    unrolled<kShifts>(
        [&](int v) { block[v] = multiply_add(value, Vec::load(second + v * step), block[v]); });
  }
  unrolled<kShifts>([&](int v) { block[v].store(sums + v * pitch); });
}

// sums(v, x) += the sum over c of first(c, x) * second(c, x + shifts[v]).
template <typename Real>
void add_volume_row(const CpuContext& context, Matrix<Real> first, Matrix<Real> second,
                    int64_t channels, const Shifts& shifts, Matrix<Real> sums) {
  constexpr int64_t kChannelsInCache = 64;
  constexpr int kShiftsInRegisters = 9;
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    for_each_chunk(channels, kChannelsInCache, [&](Span piece) {
      for (int64_t x = 0; x < shifts.size; x += Vec::kLanes) {
        const Span inside = shifts.inside(x, Vec::kLanes);
        for_each_block<kShiftsInRegisters>(inside, [&]<int kShifts>(int64_t v) {
          add_dots<Vec, kShifts>(first[piece.begin] + x, second[piece.begin] + x + shifts[v],
                                 sums[v] + x, sums.row_stride, shifts.step, piece.size());
        });
      }
    });
  });
}

// A sum over displacements (u, v) of a row of weights times a row of features.
template <typename Real>
struct WeightedRows {
  const Real* weights;   // row u * shifts.count + v
  const Real* features;  // channel c is c rows after u * feature_step elements
  int64_t feature_step;
  int64_t count;  // of u
  Shifts shifts;  // of the features
  bool shifts_weights;
};

template <typename Vec, int kChannels, typename Real>
void sum_weighted(const WeightedRows<Real>& terms, int64_t channel, int64_t x, Matrix<Real> sums) {
  const int64_t pitch = sums.row_stride;
  const Shifts& shifts = terms.shifts;
  const Span inside = shifts.inside(x, Vec::kLanes);
  const int64_t shifted = x + shifts[inside.begin];
  const int64_t weight_step = pitch + (terms.shifts_weights ? shifts.step : 0);

  Vec block[kChannels];
  unrolled<kChannels>([&](int c) { block[c] = 0; });
  for (int64_t u = 0; u < terms.count && inside.size() > 0; ++u) {
    const Real* weights = terms.weights + (u * shifts.count + inside.begin) * pitch +
                          (terms.shifts_weights ? shifted : x);
    const Real* features = terms.features + u * terms.feature_step + channel * pitch + shifted;
    for (int64_t left = inside.size(); left > 0; --left) {
      const Vec weight = Vec::load(weights);
      unrolled<kChannels>([&](int c) {
        block[c] = multiply_add(weight, Vec::load(features + c * pitch), block[c]);
      });
      weights += weight_step;
      features += shifts.step;
    }
  }
  unrolled<kChannels>([&](int c) { block[c].store(sums[channel + c] + x); });
}

// Fills sums(c, x). All rows have one pitch.
template <typename Real>
void sum_weighted_rows(const CpuContext& context, const WeightedRows<Real>& terms, int64_t channels,
                       Matrix<Real> sums) {
  constexpr int kChannelsInRegisters = 8;
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    for_each_block<kChannelsInRegisters>({0, channels}, [&]<int kChannels>(int64_t channel) {
      for (int64_t x = 0; x < terms.shifts.size; x += Vec::kLanes) {
        sum_weighted<Vec, kChannels>(terms, channel, x, sums);
      }
    });
  });
}

}  // namespace encoding_ops::kernels::correlation::cpu
