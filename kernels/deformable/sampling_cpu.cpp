// The passes of sampling.h on the CPU. A sample's position is scalar work, and the lanes run along
// its row.
#include <vector>

#include "kernels/core/cpu/partial_sums.h"
#include "kernels/deformable/sampling.h"

namespace encoding_ops::kernels::deformable {
namespace {

// Calls visit(index, level) for the samples that one query takes of one head.
template <typename Samples, typename Visit>
void for_each_sample(const Samples& samples, int64_t image, int64_t query, int64_t head,
                     const Visit& visit) {
  for (int index = 0; index < samples.sizes.levels; ++index) {
    const Level level = samples.level(index);
    for (int point = 0; point < samples.sizes.points; ++point) {
      visit(SampleIndex{image, static_cast<int>(query), static_cast<int>(head), index, point},
            level);
    }
  }
}

// One head of one image. A corner outside the frame gets the row `outside`, so that the loops over
// channels need no test.
template <typename T>
struct Plane {
  T* first;
  int64_t pitch;
  T* outside;

  Plane(const View<T, 4>& map, int64_t image, int64_t head, T* outside)
      : first(map.data + image * map.strides[0] + head * map.strides[2]),
        pitch(map.strides[1]),
        outside(outside) {}

  template <typename Real>
  void find_corners(const Sample<Real>& sample, const Level& level, T* (&rows)[kCorners]) const {
    unrolled<kCorners>([&](int i) {
      rows[i] = sample.has(i, level) ? first + sample.number(i, level) * pitch : outside;
    });
  }
};

// Calls visit.operator()<Vec>(plane, image, query, head, buffer) in parallel. The buffer is a row
// of the compute type, and starts as zeros.
template <typename T, typename Visit>
void for_each_query(const CpuContext& context, const SampleSizes& sizes,
                    const View<const T, 4>& map, const Visit& visit) {
  using Real = Compute<T>;
  const int64_t channels = map.sizes[3];
  const std::vector<T> zeros(channels);
  const double cost = cost_of(sizes.heads, sizes.levels, sizes.points, kCorners, channels + 32);
  parallel_rows(context, {0, sizes.images}, sizes.queries, cost, [&] {
    return [&, buffer = Rows<Real>(1, channels)](int64_t image, Span queries) mutable {
      for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
        for (int64_t query = queries.begin; query < queries.end; ++query) {
          for (int64_t head = 0; head < sizes.heads; ++head) {
            const Plane<const T> plane(map, image, head, zeros.data());
            // NOLINTNEXTLINE(readability-suspicious-call-argument): the check is off by one here
            visit.template operator()<Vec>(plane, image, query, head, buffer[0]);
          }
        }
      });
    };
  });
}

// One sample in 256 checks for drift (partial_sums.h). A hash picks them, because a periodic
// pattern could always miss a fixed one.
bool is_probe(const SampleIndex& index) {
  return hash32(hash32(index.query) + hash32(index.level) + index.point) >> 24 == 0;
}

template <typename T, typename Real>
[[gnu::noinline]] void check_drift(PartialSums<Real>& partial_sums, Real weight, const T* gradient,
                                   Real* sums, Span channels) {
  for (int64_t i = channels.begin; i < channels.end; ++i) {
    partial_sums.check(weight * widen(gradient[i]), sums[i]);
  }
}

}  // namespace

template <typename T, typename Samples>
void gather(const CpuContext& context, const Samples& samples, const View<const T, 4>& map,
            T* rows) {
  using Real = Compute<T>;
  const auto visit = [samples, rows, channels = map.sizes[3]]<typename Vec>(
                         const Plane<const T>& plane, int64_t image, int64_t query, int64_t head,
                         Real* total) {
    T* row = nullptr;
    for_each_sample(samples, image, query, head, [&](const SampleIndex& index, const Level& level) {
      const Sample<Real> sample = samples(index, level);
      const T* corners[kCorners];
      plane.find_corners(sample, level, corners);
      Vec weights[kCorners];
      unrolled<kCorners>([&](int i) { weights[i] = sample.weight(i); });
      row = rows + samples.row(index) * channels;
      for (int64_t channel = 0; channel < channels; channel += Vec::kLanes) {
        const auto term = [&](int i) { return weights[i] * Vec::load(corners[i] + channel); };
        const Vec value = (term(0) + term(1)) + (term(2) + term(3));
        if constexpr (Samples::kSummed) {
          (Vec::load(total + channel) + value).store(total + channel);
        } else {
          value.store(row + channel);
        }
      }
    });
    for (int64_t channel = 0; Samples::kSummed && channel < channels; channel += Vec::kLanes) {
      Vec::load(total + channel).store(row + channel);
      Vec(0).store(total + channel);
    }
  };
  for_each_query(context, samples.sizes, map, visit);
}

template <typename T, typename Samples>
void sample_gradients(const CpuContext& context, const Samples& samples,
                      const View<const T, 4>& map, const T* grad_rows) {
  using Real = Compute<T>;
  const auto visit = [samples, grad_rows, channels = map.sizes[3]]<typename Vec>(
                         const Plane<const T>& plane, int64_t image, int64_t query, int64_t head,
                         Real* /*buffer*/) {
    for_each_sample(samples, image, query, head, [&](const SampleIndex& index, const Level& level) {
      const Sample<Real> sample = samples(index, level);
      const T* corners[kCorners];
      plane.find_corners(sample, level, corners);
      const T* const row = grad_rows + samples.row(index) * channels;
      Vec sums[kCorners] = {0, 0, 0, 0};
      for (int64_t channel = 0; channel < channels; channel += Vec::kLanes) {
        const Vec gradient = Vec::load(row + channel);
        unrolled<kCorners>([&](int i) {
          sums[i] = multiply_add(gradient, Vec::load(corners[i] + channel), sums[i]);
        });
      }
      Real dots[kCorners];
      unrolled<kCorners>([&](int i) { dots[i] = sums[i].sum(); });
      samples.store(index, level, sample.gradient(dots));
    });
  };
  for_each_query(context, samples.sizes, map, visit);
}

// The threads divide the heads and their channels, so no two add to the same sum, and the result
// does not depend on their number.
template <typename T, typename Samples>
void scatter(const CpuContext& context, const Samples& samples, const T* grad_rows,
             const View<Compute<T>, 4>& sums) {
  using Real = Compute<T>;
  constexpr int64_t kPart = 16;  // channels: a cache line
  const SampleSizes& sizes = samples.sizes;
  const int64_t row_length = sums.sizes[3];

  const auto add_part = [&]<typename Vec>(int64_t image, int64_t head, Span channels,
                                          Real* discarded) {
    const Samples own = samples;  // stores cannot alias a local
    const Plane<Real> plane(sums, image, head, discarded);
    PartialSums<Real> partial_sums;
    const auto add = [&](const SampleIndex& index, const Level& level) {
      const Sample<Real> sample = own(index, level);
      Real* corners[kCorners];
      plane.find_corners(sample, level, corners);
      Vec weights[kCorners];
      unrolled<kCorners>([&](int i) { weights[i] = sample.weight(i); });
      const T* const row = grad_rows + own.row(index) * row_length;
      for (int64_t channel = channels.begin; channel < channels.end; channel += Vec::kLanes) {
        const Vec gradient = Vec::load(row + channel);
        unrolled<kCorners>([&](int i) {
          Real* const sum = corners[i] + channel;
          multiply_add(weights[i], gradient, Vec::load(sum)).store(sum);
        });
      }
      if (!is_probe(index)) return;
      for (int i = 0; i < kCorners; ++i) {
        if (sample.has(i, level))
          check_drift(partial_sums, sample.weight(i), row, corners[i], channels);
      }
    };
    for (int query = 0; query < sizes.queries; ++query) {
      for_each_sample(own, image, query, head, add);
    }
    partial_sums.restore();
  };

  const double cost = cost_of(sizes.queries, sizes.levels, sizes.points, kCorners, kPart);
  parallel_rows(context, {0, sizes.images * sizes.heads}, ceil_div(row_length, kPart), cost, [&] {
    return [&, discarded = Rows<Real>(1, row_length)](int64_t plane, Span parts) mutable {
      const Span channels{parts.begin * kPart, std::min(parts.end * kPart, row_length)};
      for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
        add_part.template operator()<Vec>(plane / sizes.heads, plane % sizes.heads, channels,
                                          discarded[0]);
      });
    };
  });
}

ENCODING_INSTANTIATE_SAMPLING(CpuContext)

}  // namespace encoding_ops::kernels::deformable
