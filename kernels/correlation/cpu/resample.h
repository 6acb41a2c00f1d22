// The hot loops of `resample2d`, each over all channels of a run of outputs. An image is a Matrix
// of (channel, pixel). A run's values are a Matrix of (channel, x), contiguous along the dimension
// that is vectorized.
#pragma once

#include "kernels/correlation/cpu/taps.h"

namespace encoding_ops::kernels::correlation::cpu {

// The two ways to vectorize have one interface. Here, lanes are adjacent outputs of one channel.
template <typename Vec, typename T>
struct AlongOutputs {
  using Real = Vec::Scalar;
  const T* channel;
  int64_t x;

  // Each takes an array with an element for each output of the run.
  [[nodiscard]] Vec read(const int32_t* offsets) const { return Vec::gather(channel, offsets + x); }
  [[nodiscard]] Vec of(const Real* values) const { return Vec::load(values + x); }
  void add(const Vec& terms, Real* sums) const { (of(sums) + terms).store(sums + x); }
};

// Here, lanes are adjacent channels of one output.
template <typename Vec, typename T>
struct AlongChannels {
  using Real = Vec::Scalar;
  Matrix<const T> channels;
  int64_t x;

  [[nodiscard]] Vec read(const int32_t* offsets) const {
    return Vec::load(&channels(0, offsets[x]));
  }
  [[nodiscard]] Vec of(const Real* values) const { return values[x]; }
  void add(const Vec& terms, Real* sums) const { sums[x] += terms.sum(); }
};

// Calls body.operator()<VecOrScalar>(index) for whole vectors, and then for the tail one element at
// a time.
template <typename Vec, typename Body>
void for_each_vector_then_tail(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + Vec::kLanes <= count; i += Vec::kLanes) body.template operator()<Vec>(i);
  for (; i < count; ++i) body.template operator()<Simd<typename Vec::Scalar, 1>>(i);
}

// Calls visit.operator()<Vec>(an AlongOutputs or AlongChannels, its elements of `values`) for each
// vector of a run.
template <typename Vec, typename T, typename Real, typename Visit>
void visit_vectors(const RunTaps<Real>& taps, Matrix<const T> image, Matrix<Real> values,
                   Visit visit) {
  const int64_t channels = taps.layout.channels;
  const int64_t size = taps.size;
  if (taps.layout.lanes_are_channels) {
    for (int64_t x = 0; x < size; ++x) {
      Real* const pixel_values = &values(0, x);
      for_each_vector_then_tail<Vec>(channels, [&]<typename VecOrScalar>(int64_t c) {
        const Matrix<const T> from_here{image.data + c, 1, channels};
        visit.template operator()<VecOrScalar>(AlongChannels<VecOrScalar, T>{from_here, x},
                                               pixel_values + c);
      });
    }
    return;
  }
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t x = 0; x < size; x += Vec::kLanes) {
      __builtin_prefetch(image[c] + taps.prefetch[x]);
      visit.template operator()<Vec>(AlongOutputs<Vec, T>{image[c], x}, values[c] + x);
    }
  }
}

// outputs += the weighted sum of the taps
template <typename T, typename Real>
void add_samples(const CpuContext& context, const RunTaps<Real>& taps, Matrix<const T> image,
                 Matrix<Real> outputs) {
  const auto visit = [&taps]<typename Vec>(const auto& lanes, Real* output) {
    Vec sum = Vec::load(output);
    taps.for_each_tap([&](int tap) {
      sum = multiply_add(lanes.of(taps.weight[tap]), lanes.read(taps.offset[tap]), sum);
    });
    sum.store(output);
  };
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    visit_vectors<Vec>(taps, image, outputs, visit);
  });
}

// Adds the flow's gradient to the two rows of `slopes`. For bilinear sampling only.
template <typename T, typename Real>
void add_slopes(const CpuContext& context, const RunTaps<Real>& taps, Matrix<const T> image,
                Matrix<Real> grad_output, Matrix<Real> slopes) {
  const auto visit = [&taps, slopes]<typename Vec>(const auto& lanes, const Real* of_output) {
    Vec value[4];
    unrolled<4>([&](int tap) { value[tap] = lanes.read(taps.offset[tap]); });
    const Vec grad = Vec::load(of_output);
    const Vec across = lanes.of(taps.fraction[0]);
    const Vec down = lanes.of(taps.fraction[1]);
    const Vec along_x = (1 - down) * (value[1] - value[0]) + down * (value[3] - value[2]);
    const Vec along_y = (1 - across) * (value[2] - value[0]) + across * (value[3] - value[1]);
    lanes.add(grad * along_x, slopes[0]);
    lanes.add(grad * along_y, slopes[1]);
  };
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    visit_vectors<Vec>(taps, image, grad_output, visit);
  });
}

template <typename Vec, typename Real>
void scatter_with(const RunTaps<Real>& taps, Matrix<Real> grad_output, Matrix<Real> sums,
                  Span offsets) {
  const int64_t channels = taps.layout.channels;
  // Calls add(weight, offset in `sums`) for each tap that falls in this thread's rows.
  const auto for_each_owned_tap = [&](int64_t x, const auto& add) {
    taps.for_each_tap([&](int tap) {
      const int64_t offset = taps.offset[tap][x];
      if (offsets.contains(offset)) add(taps.weight[tap][x], offset - offsets.begin);
    });
  };
  if (taps.layout.lanes_are_channels) {
    for (int64_t x = 0; x < taps.size; ++x) {
      const Real* const grad = &grad_output(0, x);
      for_each_owned_tap(x, [&](Real weight, int64_t offset) {
        Real* const sum = &sums(0, offset);
        for_each_vector_then_tail<Vec>(channels, [&]<typename VecOrScalar>(int64_t c) {
          multiply_add(VecOrScalar(weight), VecOrScalar::load(grad + c), VecOrScalar::load(sum + c))
              .store(sum + c);
        });
      });
    }
    return;
  }
  // Adjacent outputs may add to the same pixel, so this loop is scalar. Up to four channels share
  // each tap's offset and bounds check.
  for_each_block<4>({0, channels}, [&]<int kChannels>(int64_t first) {
    for (int64_t x = 0; x < taps.size; ++x) {
      if (x % kMaxLanes == 0 && offsets.contains(taps.prefetch[x])) {
        const Real* const prefetch = sums[first] + (taps.prefetch[x] - offsets.begin);
        for (int c = 0; c < kChannels; ++c) __builtin_prefetch(prefetch + c * sums.row_stride);
      }
      Real grad[kChannels];
      unrolled<kChannels>([&](int c) { grad[c] = grad_output[first + c][x]; });
      for_each_owned_tap(x, [&](Real weight, int64_t offset) {
        unrolled<kChannels>([&](int c) { sums[first + c][offset] += weight * grad[c]; });
      });
    }
  });
}

// Adds the run's terms of the input's gradient to `sums`, which holds only `rows`.
template <typename Real>
void scatter(const CpuContext& context, const RunTaps<Real>& taps, Matrix<Real> grad_output,
             Matrix<Real> sums, Span rows) {
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    scatter_with<Vec>(taps, grad_output, sums, taps.layout.offsets(rows));
  });
}

}  // namespace encoding_ops::kernels::correlation::cpu
