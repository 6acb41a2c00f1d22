// The two passes that only read the map: gather() and sample_gradients() (sampling.h).
//
// A sub-warp of 4 to 32 lanes owns one head of one query, and a lane one vector of its row, so each
// corner is one coalesced load. A block's queries are a patch of neighbours with the same head, and
// find most of their corners in the L1 cache.
//
// The lanes would all compute the same positions. Instead they take the samples in *rounds*: each
// lane locates one sample and leaves its corners in shared memory, and then all lanes visit each of
// those. Only the warp synchronises.
//
// Few queries would leave the GPU idle while they wait for round after round. Then a *team* of
// adjacent sub-warps takes several of a query's rounds at once.
#pragma once

#include <bit>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/mma.cuh"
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
  int64_t queries;             // of all images
  int log2_team = log2_lanes;  // in lanes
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
        points(sizes.points) {
    constexpr int64_t kThreadsToFillGpu = 1 << 17;
    while (1 << log2_team < std::min(kWarpSize, sizes.levels * sizes.points) &&
           queries * sizes.heads << log2_team < kThreadsToFillGpu) {
      ++log2_team;
    }
  }

  [[nodiscard]] LaunchShape shape() const {
    return {.blocks = ceil_div(queries, kQueryThreads >> log2_team) * heads.divisor(),
            .threads = kQueryThreads};
  }
};

// A lane's place. Teams past the last query repeat it, and write nothing. A kernel that knows
// the job's log2_lanes says so, and saves registers.
template <typename T, typename Samples, int kLog2Lanes = 0>
struct QueryLane {
  const Samples& samples;
  const QueryJob<T>& job;
  int log2_lanes = kLog2Lanes > 0 ? kLog2Lanes : job.log2_lanes;
  int lanes = 1 << log2_lanes;
  int sublane = threadIdx.x & (lanes - 1);
  int team = 1 << job.log2_team;
  int rank = threadIdx.x & (team - 1);
  int first_slot = (threadIdx.x >> log2_lanes) * (lanes + 1);
  int count = samples.sizes.levels * samples.sizes.points;
  bool writes;
  SampleIndex first;

  __device__ __forceinline__ QueryLane(const Samples& samples, const QueryJob<T>& job)
      : samples(samples), job(job) {
    const auto [patch, head] = job.heads.divide(blockIdx.x);
    const int64_t own = (int64_t{patch} * kQueryThreads + threadIdx.x) >> job.log2_team;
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
__global__ void __launch_bounds__(kQueryThreads,
                                  resident_blocks(kQueryThreads, sizeof(T) < 8 ? 4 : 2))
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
    for (int first = 0; first < lane.count; first += lane.team) {
      const auto [level, sample] = lane.locate(first + lane.rank);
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
            const int own = first + lane.rank - lane.sublane + i + j;
            if (writes && own < lane.count)
              rows[lane.offset(own, vector)] = Corners<T>::narrowed(sum);
            sum = {};
          }
        }
      }
    }
    if constexpr (Samples::kSummed) {
      sum_over_subwarps(sum, lane.lanes, lane.team);
      if (writes && lane.rank < lane.lanes)
        rows[lane.offset(0, vector)] = Corners<T>::narrowed(sum);
    }
  }
}

// The four dot products of a sample whose row is four 16-bit vectors, for the lane that
// holds_diagonal(). A warp's eight rows then lie as the operands of an MMA do, so tensor cores
// multiply every gradient with every corner, and only the diagonal is kept.
template <typename T>
__device__ __forceinline__ PerCorner<float> dots_by_mma(uint4 gradient, const Corners<T>& corners) {
  PerCorner<float> dots{};
#if __CUDA_ARCH__ >= 800
#pragma unroll
  for (int i = 0; i < kCorners; ++i) {
    // Rows 0 to 7 of A get words x and z of the corners, and rows 8 to 15 get y and w.
    float upper[4] = {};
    float lower[4] = {};
    mma_16_bit<T>(upper, corners.bits(i), {gradient.x, gradient.z});
    mma_16_bit<T>(lower, corners.bits(i), {gradient.y, gradient.w});
    dots.at[i] = lane_index() / 4 % 2 == 0 ? upper[0] + lower[2] : upper[1] + lower[3];
  }
#endif
  return dots;
}

__device__ __forceinline__ bool holds_diagonal() { return lane_index() % 4 == lane_index() / 8; }

// The dot products go back through shared memory to the lane that located their sample, which
// finishes and stores its gradients.
template <typename T, typename Samples, bool kUsesMma>
__global__ void __launch_bounds__(kQueryThreads,
                                  resident_blocks(kQueryThreads, kUsesMma        ? 4
                                                                 : sizeof(T) < 8 ? 3
                                                                                 : 2))
    sample_gradients_kernel(const Samples samples, const QueryJob<T> job, const uint4* grad_rows) {
  using Real = Compute<T>;
  constexpr int kInFlight = kUsesMma ? 1 : kSamplesInFlight;  // MMAs need the registers
  __shared__ PerCorner<int> pixels[kQuerySlots];
  __shared__ PerCorner<Real> dots[kQuerySlots];
  const QueryLane<T, Samples, kUsesMma ? 2 : 0> lane(samples, job);
  const int own_slot = lane.first_slot + lane.sublane;
  if (!kUsesMma && lane.sublane == 0) pixels[lane.first_slot + lane.lanes] = {{-1, -1, -1, -1}};

  for (int first = 0; first < lane.count; first += lane.team) {
    const auto [level, sample] = lane.locate(first + lane.rank);
    pixels[own_slot] = pixels_of(sample, level);
    if (!kUsesMma) dots[own_slot] = {};
    __syncwarp();

    const int round = min(lane.lanes, lane.count - first);
    for (int first_vector = 0; first_vector < (kUsesMma ? 1 : job.vectors);
         first_vector += lane.lanes) {
      const int vector = min(first_vector + lane.sublane, job.vectors - 1);
      // A lane past the row's end reads the spare slot, whose corners are all outside.
      const bool counts = kUsesMma || vector == first_vector + lane.sublane;
      const Plane<const T> plane = lane.plane(vector);
      const auto load_gradient = [&](int sample) {
        return __ldg(grad_rows + lane.offset(min(sample, lane.count - 1), vector));
      };
      const uint4 shared_bits = Samples::kSummed ? load_gradient(0) : uint4{};
      const auto shared_gradient = Corners<T>::widened(shared_bits);
#pragma unroll 1
      for (int i = 0; i < round; i += kInFlight) {
        Corners<T> corners[kInFlight];
        uint4 gradients[kInFlight];
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          corners[j].load(plane, pixels[lane.first_slot + (counts ? i + j : lane.lanes)]);
          gradients[j] =
              Samples::kSummed ? uint4{} : load_gradient(first + lane.rank - lane.sublane + i + j);
        }
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          PerCorner<Real>& total = dots[lane.first_slot + i + j];
          if constexpr (kUsesMma) {
            const PerCorner<float> found = dots_by_mma(shared_bits, corners[j]);
            if (holds_diagonal()) total = found;
          } else {
            const auto gradient =
                Samples::kSummed ? shared_gradient : Corners<T>::widened(gradients[j]);
            const Real dot = sum_corners(corners[j].dots(gradient).at, lane.lanes);
            if (lane.sublane < kCorners) total.at[lane.sublane] += dot;
          }
        }
      }
    }
    __syncwarp();
    if (lane.writes && first + lane.rank < lane.count) {
      const PerCorner<Real> own = dots[own_slot];
      samples.store(lane.index(first + lane.rank), level, sample.gradient(own.at));
    }
  }
}

}  // namespace encoding_ops::kernels::deformable
