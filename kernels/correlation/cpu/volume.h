// The hot loops of `correlation`: one row of the volume, and one row of a map's gradient.
//
// SIMD lanes are adjacent pixels, so a horizontal displacement is just an unaligned load. A
// displacement that takes the whole vector out of the frame is skipped. The others read zeros from
// the padding between rows, so no lane needs a mask.
#pragma once

#include "kernels/core/cpu/rows.h"

namespace encoding_ops::kernels::correlation::cpu {

// The displacements along one axis.
struct Displacements {
  int64_t first;
  int64_t step;
  int64_t count;
  int64_t size;  // of the frame

  int64_t operator[](int64_t index) const { return first + index * step; }
  [[nodiscard]] Displacements reversed() const { return {-first, -step, count, size}; }
  // The displacements that keep at least one of the `lanes` pixels from `pixel` on inside the
  // frame.
  [[nodiscard]] Span inside(int64_t pixel, int64_t lanes = 1) const {
    return steps_within({1 - lanes, size}, pixel + first, step, count);
  }
};

// The forward microkernel: sums[v] += first[c] * (second[c] displaced by v steps), over the
// channels. The accumulators stay in registers, and each load of `first` serves kDisplacements of
// them. All rows have one pitch.
template <typename Vec, int kDisplacements, typename Real>
void add_dots(const Real* first, const Real* second, Real* sums, int64_t pitch, int64_t step,
              int64_t channels) {
  Vec accumulators[kDisplacements];
  unrolled<kDisplacements>([&](int v) { accumulators[v] = Vec::load(sums + v * pitch); });
  for (; channels > 0; --channels, first += pitch, second += pitch) {
    const Vec value = Vec::load(first);
    unrolled<kDisplacements>([&](int v) {
      accumulators[v] = multiply_add(value, Vec::load(second + v * step), accumulators[v]);
    });
  }
  unrolled<kDisplacements>([&](int v) { accumulators[v].store(sums + v * pitch); });
}

// sums(v, x) += the sum over c of first(c, x) * second(c, x + displacements[v]).
template <typename Real>
void add_volume_row(const CpuContext& context, Matrix<Real> first, Matrix<Real> second,
                    int64_t channels, const Displacements& displacements, Matrix<Real> sums) {
  constexpr int64_t kChannelsInCache = 64;
  constexpr int kDisplacementsInRegisters = 9;
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    for_each_chunk(channels, kChannelsInCache, [&](Span chunk) {
      for (int64_t x = 0; x < displacements.size; x += Vec::kLanes) {
        const Span inside = displacements.inside(x, Vec::kLanes);
        for_each_block<kDisplacementsInRegisters>(inside, [&]<int kDisplacements>(int64_t v) {
          add_dots<Vec, kDisplacements>(first[chunk.begin] + x,
                                        second[chunk.begin] + x + displacements[v], sums[v] + x,
                                        sums.row_stride, displacements.step, chunk.size());
        });
      }
    });
  });
}

// A sum over displacements (u, v) of a row of weights times a row of features.
template <typename Real>
struct WeightedRows {
  const Real* weights;   // row u * displacements.count + v
  const Real* features;  // channel c of u starts at u * feature_step + c * pitch
  int64_t feature_step;
  int64_t count;                // of u
  Displacements displacements;  // of the features
  bool displaces_weights;       // whether the weights are read at the same displacement
};

// The backward microkernel, for one vector of pixels. The accumulators of kChannels channels stay
// in registers, and share each load of a weight.
template <typename Vec, int kChannels, typename Real>
void sum_weighted(const WeightedRows<Real>& terms, int64_t channel, int64_t x, Matrix<Real> sums) {
  const int64_t pitch = sums.row_stride;
  const Displacements& displacements = terms.displacements;
  const Span inside = displacements.inside(x, Vec::kLanes);
  const int64_t displaced = x + displacements[inside.begin];
  const int64_t weight_step = pitch + (terms.displaces_weights ? displacements.step : 0);

  Vec accumulators[kChannels];
  unrolled<kChannels>([&](int c) { accumulators[c] = 0; });
  for (int64_t u = 0; u < terms.count && inside.size() > 0; ++u) {
    const Real* weights = terms.weights + (u * displacements.count + inside.begin) * pitch +
                          (terms.displaces_weights ? displaced : x);
    const Real* features = terms.features + u * terms.feature_step + channel * pitch + displaced;
    for (int64_t remaining = inside.size(); remaining > 0; --remaining) {
      const Vec weight = Vec::load(weights);
      unrolled<kChannels>([&](int c) {
        accumulators[c] = multiply_add(weight, Vec::load(features + c * pitch), accumulators[c]);
      });
      weights += weight_step;
      features += displacements.step;
    }
  }
  unrolled<kChannels>([&](int c) { accumulators[c].store(sums[channel + c] + x); });
}

// Fills sums(c, x). All rows have one pitch.
template <typename Real>
void sum_weighted_rows(const CpuContext& context, const WeightedRows<Real>& terms, int64_t channels,
                       Matrix<Real> sums) {
  constexpr int kChannelsInRegisters = 8;
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    for_each_block<kChannelsInRegisters>({0, channels}, [&]<int kChannels>(int64_t channel) {
      for (int64_t x = 0; x < terms.displacements.size; x += Vec::kLanes) {
        sum_weighted<Vec, kChannels>(terms, channel, x, sums);
      }
    });
  });
}

}  // namespace encoding_ops::kernels::correlation::cpu
