// The hot loops of `resample2d`, each over all channels of a run of outputs. An image is a Matrix
// of (channel, pixel). A run's own values are one of (channel, x), in which lanes are adjacent.
#pragma once

#include "kernels/correlation/cpu/reads.h"

namespace encoding_ops::kernels::correlation::cpu {

// What a vector holds: here, adjacent outputs of one channel.
template <typename Vec, typename T>
struct AlongOutputs {
  using Real = Vec::Scalar;
  const T* channel;
  int64_t x;

  // These take a run's arrays, which have a value for each output.
  [[nodiscard]] Vec read(const int32_t* places) const { return Vec::gather(channel, places + x); }
  [[nodiscard]] Vec of(const Real* values) const { return Vec::load(values + x); }
  void add(const Vec& terms, Real* sums) const { (of(sums) + terms).store(sums + x); }
};

// And here, adjacent channels of one output.
template <typename Vec, typename T>
struct AlongChannels {
  using Real = Vec::Scalar;
  Matrix<const T> channels;
  int64_t x;

  [[nodiscard]] Vec read(const int32_t* places) const { return Vec::load(&channels(0, places[x])); }
  [[nodiscard]] Vec of(const Real* values) const { return values[x]; }
  void add(const Vec& terms, Real* sums) const { sums[x] += terms.sum(); }
};

// Calls body.operator()<Part>(index) for whole vectors, and then for single lanes.
template <typename Vec, typename Body>
void for_each_part(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + Vec::kLanes <= count; i += Vec::kLanes) body.template operator()<Vec>(i);
  for (; i < count; ++i) body.template operator()<Simd<typename Vec::Scalar, 1>>(i);
}

// Calls visit.operator()<Vec>(one of the two above, its elements of `values`) all over a run.
template <typename Vec, typename T, typename Real, typename Visit>
void visit_vectors(const Reads<Real>& reads, Matrix<const T> image, Matrix<Real> values,
                   Visit visit) {
  const int64_t channels = reads.frame.channels;
  const int64_t size = reads.size;
  if (reads.frame.lanes_are_channels) {
    for (int64_t x = 0; x < size; ++x) {
      Real* const own = &values(0, x);
      for_each_part<Vec>(channels, [&]<typename Part>(int64_t c) {
        const Matrix<const T> from_here{image.data + c, 1, channels};
        visit.template operator()<Part>(AlongChannels<Part, T>{from_here, x}, own + c);
      });
    }
    return;
  }
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t x = 0; x < size; x += Vec::kLanes) {
      __builtin_prefetch(image[c] + reads.ahead[x]);
      visit.template operator()<Vec>(AlongOutputs<Vec, T>{image[c], x}, values[c] + x);
    }
  }
}

// outputs += what the run reads
template <typename T, typename Real>
void add_samples(const CpuContext& context, const Reads<Real>& reads, Matrix<const T> image,
                 Matrix<Real> outputs) {
  const auto visit = [&reads]<typename Vec>(const auto& lanes, Real* output) {
    Vec sum = Vec::load(output);
    reads.for_each_tap([&](int tap) {
      sum = multiply_add(lanes.of(reads.weight[tap]), lanes.read(reads.place[tap]), sum);
    });
    sum.store(output);
  };
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    visit_vectors<Vec>(reads, image, outputs, visit);
  });
}

// Adds the flow's gradient to the two rows of `slopes`. For bilinear reads only.
template <typename T, typename Real>
void add_slopes(const CpuContext& context, const Reads<Real>& reads, Matrix<const T> image,
                Matrix<Real> incoming, Matrix<Real> slopes) {
  const auto visit = [&reads, slopes]<typename Vec>(const auto& lanes, const Real* of_output) {
    Vec value[4];
    unrolled<4>([&](int tap) { value[tap] = lanes.read(reads.place[tap]); });
    const Vec grad = Vec::load(of_output);
    const Vec across = lanes.of(reads.fraction[0]);
    const Vec down = lanes.of(reads.fraction[1]);
    const Vec along_x = (1 - down) * (value[1] - value[0]) + down * (value[3] - value[2]);
    const Vec along_y = (1 - across) * (value[2] - value[0]) + across * (value[3] - value[1]);
    lanes.add(grad * along_x, slopes[0]);
    lanes.add(grad * along_y, slopes[1]);
  };
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    visit_vectors<Vec>(reads, image, incoming, visit);
  });
}

template <typename Vec, typename Real>
void scatter_with(const Reads<Real>& reads, Matrix<Real> incoming, Matrix<Real> sums, Span places) {
  const int64_t channels = reads.frame.channels;
  // Calls add(weight, place in `sums`).
  const auto for_each_read = [&](int64_t x, const auto& add) {
    reads.for_each_tap([&](int tap) {
      const int64_t place = reads.place[tap][x];
      if (places.contains(place)) add(reads.weight[tap][x], place - places.begin);
    });
  };
  if (reads.frame.lanes_are_channels) {
    for (int64_t x = 0; x < reads.size; ++x) {
      const Real* const grad = &incoming(0, x);
      for_each_read(x, [&](Real weight, int64_t place) {
        Real* const sum = &sums(0, place);
        for_each_part<Vec>(channels, [&]<typename Part>(int64_t c) {
          multiply_add(Part(weight), Part::load(grad + c), Part::load(sum + c)).store(sum + c);
        });
      });
    }
    return;
  }
  // Outputs could collide, so this is scalar. A few channels share the cost of finding each place.
  for_each_block<4>({0, channels}, [&]<int kChannels>(int64_t first) {
    for (int64_t x = 0; x < reads.size; ++x) {
      if (x % kMaxLanes == 0 && places.contains(reads.ahead[x])) {
        const Real* const ahead = sums[first] + (reads.ahead[x] - places.begin);
        for (int c = 0; c < kChannels; ++c) __builtin_prefetch(ahead + c * sums.row_stride);
      }
      Real grad[kChannels];
      unrolled<kChannels>([&](int c) { grad[c] = incoming[first + c][x]; });
      for_each_read(x, [&](Real weight, int64_t place) {
        unrolled<kChannels>([&](int c) { sums[first + c][place] += weight * grad[c]; });
      });
    }
  });
}

// Adds the run's part of the input's gradient to `sums`, which are those of `rows` only.
template <typename Real>
void scatter(const CpuContext& context, const Reads<Real>& reads, Matrix<Real> incoming,
             Matrix<Real> sums, Span rows) {
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    scatter_with<Vec>(reads, incoming, sums, reads.frame.places(rows));
  });
}

}  // namespace encoding_ops::kernels::correlation::cpu
