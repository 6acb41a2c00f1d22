// The two passes that only read the map: gather() and sample_gradients() (sampling.h).
//
// A sub-warp of 4 to 32 lanes owns one head of one query, and a lane one vector of its row, so each
// corner is one coalesced load. A block's queries are a patch of neighbours with the same head, and
// find most of their corners in the L1 cache.
//
// The lanes would all compute the same positions. Instead they take the samples in *rounds*: each
// lane locates one sample and leaves its corners in shared memory, and then all lanes visit each of
// those. Only the warp synchronises.
#pragma once

#include <bit>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/deformable/gpu/corners.cuh"
#include "kernels/deformable/samples.h"

namespace encoding_ops::kernels::deformable {

inline constexpr int kQueryThreads = 256;
inline constexpr int kMinQueryLanes = kCorners;
inline constexpr int kSamplesInFlight = 2;
// A slot for each lane, and a spare one for each sub-warp, against bank conflicts.
inline constexpr int kQuerySlots = kQueryThreads + kQueryThreads / kMinQueryLanes;

template <typename T>
struct QueryJob {
  View<const T, 4> map;
  int vectors;  // of a row
  int log2_lanes;
  int64_t queries;  // of all images
  Divisor by_queries;
  IntDivisor heads;
  IntDivisor points;

  QueryJob(const SampleSizes& sizes, const View<const T, 4>& map)
      : map(map),
        vectors(static_cast<int>(map.sizes[3] / kVectorChannels<T>)),
        log2_lanes(std::countr_zero(
            std::bit_ceil<unsigned>(std::clamp(vectors, kMinQueryLanes, kWarpSize)))),
        queries(sizes.images * sizes.queries),
        by_queries(sizes.queries),
        heads(sizes.heads),
        points(sizes.points) {}

  [[nodiscard]] LaunchShape shape() const {
    return {.blocks = ceil_div(queries, kQueryThreads >> log2_lanes) * heads.divisor(),
            .threads = kQueryThreads};
  }
};

// A lane's place. Sub-warps past the last query repeat it, and write nothing.
template <typename T, typename Samples>
struct QueryLane {
  const Samples& samples;
  const QueryJob<T>& job;
  int lanes = 1 << job.log2_lanes;
  int sublane = threadIdx.x & (lanes - 1);
  int first_slot = (threadIdx.x >> job.log2_lanes) * (lanes + 1);
  int count = samples.sizes.levels * samples.sizes.points;
  bool writes;
  SampleIndex first;

  __device__ __forceinline__ QueryLane(const Samples& samples, const QueryJob<T>& job)
      : samples(samples), job(job) {
    const auto [patch, head] = job.heads.divide(blockIdx.x);
    const int64_t own = (int64_t{patch} * kQueryThreads + threadIdx.x) >> job.log2_lanes;
    writes = own < job.queries;
    const int64_t place = writes ? own : job.queries - 1;
    const int64_t image = place / job.by_queries;
    const int query = samples.query_at(static_cast<int>(place - image * samples.sizes.queries));
    first = {image, query, head, 0, 0};
  }

  [[nodiscard]] __device__ __forceinline__ SampleIndex index(int sample) const {
    const auto [level, point] = job.points.divide(sample);
    return {first.image, first.query, first.head, level, point};
  }

  // Of the sample's row, in vectors.
  [[nodiscard]] __device__ __forceinline__ int64_t offset(int sample, int vector) const {
    return samples.row(index(sample)) * job.vectors + vector;
  }

  [[nodiscard]] __device__ __forceinline__ Plane<const T> plane(int vector) const {
    return Plane<const T>::of(job.map, first.image, first.head, vector * kVectorChannels<T>);
  }

  struct Located {
    Level level;
    Sample<Compute<T>> sample;
  };

  // Past the last sample, the result lies outside.
  [[nodiscard]] __device__ __forceinline__ Located locate(int sample) const {
    if (sample >= count) return {};
    const Level level = samples.level(index(sample).level);
    return {level, samples(index(sample), level)};
  }
};

template <typename T, typename Samples>
__global__ void __launch_bounds__(kQueryThreads, resident_blocks(kQueryThreads, sizeof(T) < 8 ? 4 : 2))
    gather_kernel(const Samples samples, const QueryJob<T> job, uint4* rows) {
  using Real = Compute<T>;
  __shared__ PerCorner<int> pixels[kQuerySlots];
  __shared__ PerCorner<Real> weights[kQuerySlots];
  const QueryLane<T, Samples> lane(samples, job);

  for (int first_vector = 0; first_vector < job.vectors; first_vector += lane.lanes) {
    const int vector = min(first_vector + lane.sublane, job.vectors - 1);
    const bool writes = lane.writes && vector == first_vector + lane.sublane;
    const Plane<const T> plane = lane.plane(vector);
    typename Corners<T>::Values sum{};
    for (int first = 0; first < lane.count; first += lane.lanes) {
      const auto [level, sample] = lane.locate(first + lane.sublane);
      __syncwarp();
      pixels[lane.first_slot + lane.sublane] = pixels_of(sample, level);
      weights[lane.first_slot + lane.sublane] = weights_of(sample);
      __syncwarp();

      const int round = min(lane.lanes, lane.count - first);
#pragma unroll 1
      for (int i = 0; i < round; i += kSamplesInFlight) {
        Corners<T> corners[kSamplesInFlight];
#pragma unroll
        for (int j = 0; j < kSamplesInFlight; ++j) {
          corners[j].load(plane, pixels[lane.first_slot + i + j]);
        }
#pragma unroll
        for (int j = 0; j < kSamplesInFlight; ++j) {
          corners[j].add_to(sum, PerCorner<Real>(weights[lane.first_slot + i + j]));
          if constexpr (!Samples::kSummed) {
            if (writes && i + j < round) rows[lane.offset(first + i + j, vector)] = Corners<T>::narrowed(sum);
            sum = {};
          }
        }
      }
    }
    if (Samples::kSummed && writes) rows[lane.offset(0, vector)] = Corners<T>::narrowed(sum);
  }
}

// Sums each corner's value over a sub-warp, and returns that of corner `lane % 4`. The first two
// steps halve the values that a lane carries, which saves two thirds of the shuffles.
template <typename Real>
__device__ __forceinline__ Real sum_corners(const Real (&values)[kCorners], int lanes) {
  const auto exchange = [](int bit, Real even, Real odd) {
    const bool is_odd = (threadIdx.x & bit) != 0;
    return (is_odd ? odd : even) + __shfl_xor_sync(kAllLanes, is_odd ? even : odd, bit);
  };
  const Real upper = exchange(1, values[0], values[1]);
  const Real lower = exchange(1, values[2], values[3]);
  Real sum = exchange(2, upper, lower);
#pragma unroll
  for (int bit = kCorners; bit < kWarpSize; bit *= 2) {
    if (bit < lanes) sum += __shfl_xor_sync(kAllLanes, sum, bit);
  }
  return sum;
}

// The dot products go back through shared memory to the lane that located their sample, which
// finishes and stores its gradients.
template <typename T, typename Samples>
__global__ void __launch_bounds__(kQueryThreads, resident_blocks(kQueryThreads, sizeof(T) < 8 ? 3 : 2))
    sample_gradients_kernel(const Samples samples, const QueryJob<T> job, const uint4* grad_rows) {
  using Real = Compute<T>;
  __shared__ PerCorner<int> pixels[kQuerySlots];
  __shared__ PerCorner<Real> dots[kQuerySlots];
  const QueryLane<T, Samples> lane(samples, job);
  const int own_slot = lane.first_slot + lane.sublane;
  if (lane.sublane == 0) pixels[lane.first_slot + lane.lanes] = {{-1, -1, -1, -1}};

  for (int first = 0; first < lane.count; first += lane.lanes) {
    const auto [level, sample] = lane.locate(first + lane.sublane);
    pixels[own_slot] = pixels_of(sample, level);
    dots[own_slot] = {};
    __syncwarp();

    const int round = min(lane.lanes, lane.count - first);
    for (int first_vector = 0; first_vector < job.vectors; first_vector += lane.lanes) {
      const int vector = min(first_vector + lane.sublane, job.vectors - 1);
      // A lane past the row's end reads the spare slot, whose corners are all outside.
      const bool counts = vector == first_vector + lane.sublane;
      const Plane<const T> plane = lane.plane(vector);
      const auto load_gradient = [&](int sample) {
        return __ldg(grad_rows + lane.offset(min(sample, lane.count - 1), vector));
      };
      const auto shared_gradient = Corners<T>::widened(Samples::kSummed ? load_gradient(0) : uint4{});
#pragma unroll 1
      for (int i = 0; i < round; i += kSamplesInFlight) {
        Corners<T> corners[kSamplesInFlight];
        uint4 gradients[kSamplesInFlight];
#pragma unroll
        for (int j = 0; j < kSamplesInFlight; ++j) {
          corners[j].load(plane, pixels[lane.first_slot + (counts ? i + j : lane.lanes)]);
          gradients[j] = Samples::kSummed ? uint4{} : load_gradient(first + i + j);
        }
#pragma unroll
        for (int j = 0; j < kSamplesInFlight; ++j) {
          const auto gradient =
              Samples::kSummed ? shared_gradient : Corners<T>::widened(gradients[j]);
          const Real dot = sum_corners(corners[j].dots(gradient).at, lane.lanes);
          if (lane.sublane < kCorners) dots[lane.first_slot + i + j].at[lane.sublane] += dot;
        }
      }
    }
    __syncwarp();
    if (lane.writes && lane.sublane < round) {
      const PerCorner<Real> own = dots[own_slot];
      samples.store(lane.index(first + lane.sublane), level, sample.gradient(own.at));
    }
  }
}

}  // namespace encoding_ops::kernels::deformable
