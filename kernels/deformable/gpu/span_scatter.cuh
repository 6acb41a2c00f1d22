// A 16-bit map's gradient where samples are few, as in a decoder: scatter_few() (sampling.h).
//
// Zeroing float32 sums, adding to them and rounding them would cost more than the terms do. So a
// block owns a *span* of pixels and one *slice* of a head's channels, keeps their sums in
// registers, and writes each once. For every level that has pixels in the span:
//
//   1. It scans all the samples for *hits*, which touch one of the span's rows.
//   2. It locates a batch of hits, and sorts their terms into a *list* for each thread. Each pixel
//      has one list, or several where a small level gives it many terms.
//   3. Each sub-warp sums the lists of its threads, a lane for each vector of the slice.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/deformable/gpu/corners.cuh"
#include "kernels/deformable/sampling.h"

namespace encoding_ops::kernels::deformable {

inline constexpr int kSpanThreads = 256;
static_assert(kMaxFewPoints <= kSpanThreads && kMaxFewLevels <= kWarpSize);
inline constexpr int kSliceChannels = 32;
inline constexpr int kHitsPerThread = 2;  // of a batch
// A pixel gets more lists until each can expect the corners of no more samples than this.
inline constexpr int kSamplesPerList = 4;

struct Span {
  static constexpr int kWarps = kSpanThreads / kWarpSize;

  int first;
  int count;
  int log2_lists;  // of each pixel

  // Neighbouring pixels go to different warps, which then share the work of a crowded place. These
  // two count pixels from `first`.
  [[nodiscard]] __device__ unsigned list_of(unsigned pixel, unsigned hit) const {
    return pixel % kWarps * kWarpSize + (pixel / kWarps << log2_lists) +
           (hit & ((1 << log2_lists) - 1));
  }
  [[nodiscard]] __device__ unsigned pixel_of(unsigned list) const {
    return (list % kWarpSize >> log2_lists) * kWarps + list / kWarpSize;
  }
};

// A level, and the normalized y of its samples that may touch the span.
struct Band {
  Level level;
  float top;
  float bottom;
};

template <typename T>
struct SpanJob {
  const T* grad_rows;
  View<T, 4> grad_map;
  int per_level;  // samples of one image and head
  IntDivisor points;
  IntDivisor heads;
  IntDivisor slices;
  IntDivisor images;
  int least_lists = per_level / kSamplesPerList;  // of a level
  int queries_per_pass = kSpanThreads / points.divisor();

  SpanJob(const SampleSizes& sizes, const T* grad_rows, const View<T, 4>& grad_map)
      : grad_rows(grad_rows),
        grad_map(grad_map),
        per_level(sizes.queries * sizes.points),
        points(sizes.points),
        heads(sizes.heads),
        slices(ceil_div(grad_map.sizes[3], kSliceChannels)),
        images(sizes.images) {}

  // Only the device knows the levels, so there are blocks for as many spans as any could have.
  [[nodiscard]] LaunchShape shape(int64_t levels) const {
    const int64_t pixels = grad_map.sizes[1];
    const int64_t lists = pixels + levels * 2 * least_lists;
    const int64_t spans = std::min(lists, pixels * kWarpSize) / kSpanThreads + levels;
    return {.blocks = spans * images.divisor() * heads.divisor() * slices.divisor(),
            .threads = kSpanThreads};
  }

  // The levels' first pixels cut the map into parts, and each part is cut into spans. The last
  // levels have the most terms for a pixel, so they start first. Levels in another order are only
  // slower. A whole warp calls this, each lane with the first pixel of its level.
  [[nodiscard]] __device__ Span span(int index, int levels, int own_first) const {
    for (int level = levels - 1, end = static_cast<int>(grad_map.sizes[1]); level >= 0; --level) {
      const int begin = level == 0 ? 0 : min(__shfl_sync(kAllLanes, own_first, level), end);
      const unsigned pixels = end - begin;
      int log2_lists = 0;
      while (1 << log2_lists < kWarpSize && pixels << log2_lists < least_lists) {
        ++log2_lists;
      }
      const auto count = static_cast<int>(ceil_div(pixels << log2_lists, kSpanThreads));
      if (index < count) {
        const int width = kSpanThreads >> log2_lists;
        const int first = begin + index * width;
        return {first, min(width, end - first), log2_lists};
      }
      index -= count;
      end = begin;
    }
    return {};
  }
};

struct alignas(8) ListTerm {
  int query;
  float weight;
};

struct SpanMemory {
  Span span;
  unsigned levels;  // a bit for each that has pixels in the span
  Band bands[kMaxFewLevels];
  uint16_t hits[kMaxFewSamples];
  int hit_count;
  int term_count;
  int lengths[kSpanThreads];
  int starts[kSpanThreads];
  ListTerm terms[kSpanThreads * kHitsPerThread * kCorners];

  [[nodiscard]] __device__ ListTerm term(bool exists, int index) const {
    return exists ? terms[index] : ListTerm{-1, 0};
  }
};

struct List {
  int start;
  int length;
};

// Finds the block's span and its bands. One warp calls it, a lane for each level.
template <typename T>
__device__ __forceinline__ void plan_span(const AttentionSamples<float>& samples,
                                          const SpanJob<T>& job, int index, SpanMemory& memory) {
  const int lane = lane_index();
  const Level level = lane < samples.sizes.levels ? samples.level(lane) : Level{};
  const Span span = job.span(index, samples.sizes.levels, level.first);
  const auto [height, width] = level.frame;
  const int begin = max(span.first - level.first, 0);
  const int end = min(span.first + span.count - level.first, height * width);
  if (begin < end) {
    // A sample reaches one pixel from a row's centre. The margin covers the rounding.
    constexpr float kMargin = 0x1p-20F;
    const float row = 1 / static_cast<float>(height);
    memory.bands[lane] = {level, (static_cast<float>(begin / width) - 0.5F) * row - kMargin,
                          (static_cast<float>((end - 1) / width) + 1.5F) * row + kMargin};
  }
  const unsigned levels = __ballot_sync(kAllLanes, begin < end);
  if (lane != 0) return;
  memory.span = span;
  memory.levels = levels;
  memory.hit_count = 0;
}

// Step 1. Returns the number of hits. Every span does this for every sample, so a thread keeps its
// point, and only steps a pointer.
template <typename T>
__device__ __forceinline__ int find_hits(const AttentionSamples<float>& samples,
                                         const SpanJob<T>& job, SampleIndex index,
                                         SpanMemory& memory) {
  constexpr int kInFlight = 8;
  const float top = memory.bands[index.level].top;
  const float bottom = memory.bands[index.level].bottom;
  const auto [query, point] = job.points.divide(threadIdx.x);
  index.query = query;
  index.point = point;
  const int step = job.queries_per_pass * samples.sizes.points;
  const int end = query < job.queries_per_pass ? job.per_level : 0;
  const int64_t stride = int64_t{2} * step * samples.sizes.heads * samples.sizes.levels;
  const auto scan = [&]<typename Stored>(const Stored* y) {
#pragma unroll 1
    for (int first = threadIdx.x; first < end; first += kInFlight * step) {
      Stored loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, y += stride) {
        loaded[i] = load_or_zero(first + i * step < end, y);
      }
      unsigned found = 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float own = widen(loaded[i]);
        if (own >= top && own <= bottom && first + i * step < end) found |= 1U << i;
      }
      for (; found != 0; found &= found - 1) {
        memory.hits[atomicAdd(&memory.hit_count, 1)] = first + (__ffs(found) - 1) * step;
      }
    }
  };
  samples.locations.with_pointer(scan, 2 * samples.number(index) + 1);
  __syncthreads();
  return memory.hit_count;
}

// Step 2, a counting sort, for the hits from `first` on. Returns this thread's list.
template <typename T>
__device__ __forceinline__ List sort_terms(const AttentionSamples<float>& samples,
                                           const SpanJob<T>& job, SampleIndex index, int first,
                                           int hits, SpanMemory& memory) {
  const Level level = memory.bands[index.level].level;
  const Span span = memory.span;
  int queries[kHitsPerThread] = {};
  PerCorner<float> weights[kHitsPerThread] = {};
  PerCorner<int> places[kHitsPerThread];  // the rank in a list and that list, or -1
  if (threadIdx.x == 0) memory.term_count = 0;
#pragma unroll
  for (int i = 0; i < kHitsPerThread; ++i) {
    places[i] = {{-1, -1, -1, -1}};
    const int hit = first + i * kSpanThreads + threadIdx.x;
    if (hit >= hits) continue;
    const auto [query, point] = job.points.divide(memory.hits[hit]);
    queries[i] = index.query = query;
    index.point = point;
    const Sample<float> sample = samples(index, level);
    weights[i] = weights_of(sample);
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      const unsigned pixel = sample.number(corner, level) - span.first;
      if (!sample.has(corner, level) || pixel >= span.count) continue;
      const int list = span.list_of(pixel, hit);
      places[i].at[corner] = atomicAdd(&memory.lengths[list], 1) * kSpanThreads + list;
    }
  }
  __syncthreads();
  const int length = memory.lengths[threadIdx.x];
  const int start = atomicAdd(&memory.term_count, length);
  memory.lengths[threadIdx.x] = 0;
  memory.starts[threadIdx.x] = start;
  if (threadIdx.x == 0) memory.hit_count = 0;  // for the next level
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kHitsPerThread; ++i) {
    if (first + i * kSpanThreads + threadIdx.x >= hits) break;
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      if (places[i].at[corner] < 0) continue;
      const unsigned place = places[i].at[corner];
      memory.terms[memory.starts[place % kSpanThreads] + place / kSpanThreads] = {
          queries[i], weights[i].at[corner]};
    }
  }
  __syncthreads();
  return {start, length};
}

// Step 3. A lane has one vector of the sum of each of its sub-warp's lists.
template <typename T>
class ListSums {
 public:
  static constexpr int kLanes = kSliceChannels / kVectorChannels<T>;

  __device__ __forceinline__ explicit ListSums(const Plane<const T>& gradients)
      : gradients_(gradients) {}

  __device__ __forceinline__ void add(const SpanMemory& memory, List own) {
    constexpr int kMaxSubwarpTerms = 12;
    const bool is_crowded = own.length > kMaxSubwarpTerms;
    for (unsigned rest = __ballot_sync(kAllLanes, is_crowded); rest != 0; rest &= rest - 1) {
      add_by_warp(memory, own, __ffs(rest) - 1);
    }
    add_by_subwarps(memory, is_crowded ? List{} : own);
  }

  // Joins the lists of each pixel, and writes it.
  __device__ __forceinline__ void write(const Plane<T>& plane, const Span& span, bool writes) {
    const int lists = 1 << span.log2_lists;
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) {
      if (bit >= lists) break;
#pragma unroll
      for (int i = 0; i < kLanes; i += 2 * bit) sums_[i].add(1, sums_[i + bit]);
    }
    sum_over_subwarps(sums_[0], kLanes, lists);
    const unsigned first_list = threadIdx.x / kLanes * kLanes;
    const unsigned count = writes && (first_list & (lists - 1)) == 0 ? span.count : 0;
    unsigned pixel = span.pixel_of(first_list);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if ((i & (lists - 1)) != 0) continue;
      if (pixel >= count) break;
      __stwb(reinterpret_cast<uint4*>(plane.at(span.first + pixel)),
             Corners<T>::narrowed(sums_[i]));
      pixel += Span::kWarps;
    }
  }

 private:
  using Sum = typename Corners<T>::Values;
  static constexpr int kInFlight = kLanes;

  // Adds term_of(i) to sums[i * kStep], for each i below kInFlight.
  template <int kStep, typename TermOf>
  __device__ __forceinline__ void add_terms(Sum* sums, const TermOf& term_of) const {
    ChannelPack<int, kInFlight> queries;
    float weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const ListTerm term = term_of(i);
      queries.at[i] = term.query;
      weights[i] = term.weight;
    }
    Corners<T, kVectorChannels<T>, kInFlight> rows;
    rows.load(gradients_, queries);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sums[i * kStep].add(weights[i], rows.widened(rows.bits(i)));
  }

  __device__ __forceinline__ void add_by_subwarps(const SpanMemory& memory, List own) {
    List lists[kLanes];
    int longest = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      lists[i] = {__shfl_sync(kAllLanes, own.start, i, kLanes),
                  __shfl_sync(kAllLanes, own.length, i, kLanes)};
      longest = max(longest, lists[i].length);
    }
#pragma unroll 1
    for (int n = 0; n < longest; ++n) {
      add_terms<1>(sums_,
                   [&](int i) { return memory.term(n < lists[i].length, lists[i].start + n); });
    }
  }

  // One sub-warp would take long over a list if many samples lie in one place.
  __device__ __forceinline__ void add_by_warp(const SpanMemory& memory, List own, int owner) {
    const List list{__shfl_sync(kAllLanes, own.start, owner),
                    __shfl_sync(kAllLanes, own.length, owner)};
    Sum sum{};
#pragma unroll 1
    for (int n = lane_index() / kLanes * kInFlight; n < list.length;
         n += kWarpSize / kLanes * kInFlight) {
      add_terms<0>(&sum,
                   [&](int i) { return memory.term(n + i < list.length, list.start + n + i); });
    }
    sum_over_subwarps(sum, kLanes, kWarpSize);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (lane_index() / kLanes * kLanes + i == owner) sums_[i].add(1, sum);
    }
  }

  Plane<const T> gradients_;
  Sum sums_[kLanes] = {};
};

template <typename T>
__global__ void __launch_bounds__(kSpanThreads, resident_blocks(kSpanThreads, 3))
    span_scatter_kernel(const AttentionSamples<float> samples, const SpanJob<T> job) {
  __shared__ SpanMemory memory;
  const auto [task, slice] = job.slices.divide(blockIdx.x);
  const auto [rest, head] = job.heads.divide(task);
  const auto [span_index, image] = job.images.divide(rest);
  if (warp_index() == 0) plan_span(samples, job, span_index, memory);
  memory.lengths[threadIdx.x] = 0;
  __syncthreads();
  if (memory.span.count == 0) return;

  const auto channels = static_cast<int>(job.grad_map.sizes[3]);
  const int own = slice * kSliceChannels + threadIdx.x % ListSums<T>::kLanes * kVectorChannels<T>;
  const int channel = min(own, channels - kVectorChannels<T>);
  const auto plane = Plane<T>::of(job.grad_map, image, head, channel);
  SampleIndex origin{image, 0, head, 0, 0};
  ListSums<T> sums({job.grad_rows + samples.row(origin) * channels + channel, plane.pitch_bytes});

  for (unsigned levels = memory.levels; levels != 0; levels &= levels - 1) {
    origin.level = __ffs(levels) - 1;
    const int hits = find_hits(samples, job, origin, memory);
    int first = 0;
    do {  // even with no hits, since the next level's scan relies on these barriers
      sums.add(memory, sort_terms(samples, job, origin, first, hits, memory));
      first += kSpanThreads * kHitsPerThread;
    } while (first < hits);
  }
  sums.write(plane, Span(memory.span), own == channel);
}

}  // namespace encoding_ops::kernels::deformable
