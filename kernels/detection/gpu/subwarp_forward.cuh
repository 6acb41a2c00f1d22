// The forward kernel of roi_align and roi_pool for large bins or a single channel. forward.cuh
// gives a thread a whole bin and a vector of channels, which would leave most of the GPU idle.
//
// A sub-warp of 1 to 32 lanes owns one output value. Its lanes form a small grid that strides over
// the bin's samples or pixels, with adjacent lanes along x, which is coalesced for NCHW. They then
// reduce with shuffles, in a fixed order. The map is read in place, and there is no shared memory.
#pragma once

#include <bit>

#include "kernels/core/frame.h"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kSubwarpForwardThreads = 128;

struct OutputIndex {
  int roi;
  int channel;
  int row;
  int column;
};

// A lane's place in its sub-warp's grid, which is no wider than `columns` needs.
struct LaneGrid {
  __device__ LaneGrid(int log2_lanes, int columns) {
    const int log2_across = min(log2_lanes, kWarpSize - __clz(max(columns, 1) - 1));
    const int sublane = threadIdx.x & ((1 << log2_lanes) - 1);
    first = {sublane >> log2_across, sublane & ((1 << log2_across) - 1)};
    step = {1 << (log2_lanes - log2_across), 1 << log2_across};
  }

  Point first;
  Point step;
};

template <typename T>
struct SubwarpMean {
  using Real = Compute<T>;

  RoiAlign<Real> pooler;
  Pyramid<const T> maps;

  __device__ __forceinline__ Real operator()(OutputIndex at, int log2_lanes,
                                             int32_t& /*argmax*/) const {
    const auto geometry = pooler.geometry(at.roi);
    const View<const T, 4>& map = maps.levels[geometry.level];
    const T* const plane = &map(geometry.image, at.channel, 0, 0);
    const int64_t row_stride = map.strides[2];
    const int64_t column_stride = map.strides[3];
    const Span rows = geometry.y.samples_near(at.row);
    const Span columns = geometry.x.samples_near(at.column);
    const LaneGrid lanes(log2_lanes, columns.size());

    // Each row has a sum of its own, because one running sum of a million samples would lose their
    // low bits.
    Real sum = 0;
    for (int i = rows.begin + lanes.first.y; i < rows.end; i += lanes.step.y) {
      geometry.y.if_on_map(at.row, i, [&](const Taps<Real>& y) {
        const T* const upper = plane + y.pixel[0] * row_stride;
        const T* const lower = plane + y.pixel[1] * row_stride;
        Real upper_sum = 0;
        Real lower_sum = 0;
        for (int j = columns.begin + lanes.first.x; j < columns.end; j += lanes.step.x) {
          geometry.x.if_on_map(at.column, j, [&](const Taps<Real>& x) {
#pragma unroll
            for (int tap = 0; tap < 2; ++tap) {
              upper_sum += x.weight[tap] * widen(upper[x.pixel[tap] * column_stride]);
              lower_sum += x.weight[tap] * widen(lower[x.pixel[tap] * column_stride]);
            }
          });
        }
        sum += y.weight[0] * upper_sum + y.weight[1] * lower_sum;
      });
    }
    subwarp_sum(1 << log2_lanes, sum);
    return sum;
  }
};

template <typename T>
struct SubwarpMax {
  using Real = Compute<T>;

  RoiPool pooler;
  View<const T, 4> map;

  __device__ __forceinline__ Real operator()(OutputIndex at, int log2_lanes,
                                             int32_t& argmax) const {
    const auto geometry = pooler.geometry(at.roi);
    const Span rows = geometry.y.pixels_of(at.row);
    const Span columns = geometry.x.pixels_of(at.column);
    const LaneGrid lanes(log2_lanes, columns.size());

    Real best = rows.size() > 0 && columns.size() > 0 ? Real{kLowestFinite<T>} : Real{0};
    argmax = -1;
    const T* const plane = &map(geometry.image, at.channel, 0, 0);
    for (int y = rows.begin + lanes.first.y; y < rows.end; y += lanes.step.y) {
      const T* const row = plane + y * map.strides[2];
#pragma unroll 4
      for (int x = columns.begin + lanes.first.x; x < columns.end; x += lanes.step.x) {
        const Real value = widen(row[x * map.strides[3]]);
        if (value > best) {
          best = value;
          argmax = y * pooler.width + x;
        }
      }
    }
    // The first of equal maxima wins. A lane that found none can tie only with another such lane.
    for (int bit = 1; bit < 1 << log2_lanes; bit *= 2) {
      const Real other = __shfl_xor_sync(kAllLanes, best, bit);
      const int32_t other_argmax = __shfl_xor_sync(kAllLanes, argmax, bit);
      if (other > best || (other == best && other_argmax < argmax)) {
        best = other;
        argmax = other_argmax;
      }
    }
    return best;
  }
};

template <typename T>
struct SubwarpForwardJob {
  T* output;
  int32_t* argmax;  // roi_pool only
  unsigned values;
  int log2_lanes;
  bool channels_last;
  IntDivisor channels;
  IntDivisor bins;  // of one roi
  IntDivisor columns;

  // Of the value at that place in memory.
  [[nodiscard]] __device__ OutputIndex index_of(unsigned offset) const {
    const auto [rest, inner] = (channels_last ? channels : bins).divide(offset);
    const auto [roi, outer] = (channels_last ? bins : channels).divide(rest);
    const auto [row, column] = columns.divide(channels_last ? outer : inner);
    return {roi, channels_last ? inner : outer, row, column};
  }
};

template <typename T, typename Reduce>
__global__ void __launch_bounds__(kSubwarpForwardThreads)
    subwarp_forward_kernel(const Reduce reduce, const SubwarpForwardJob<T> job) {
  const unsigned thread = blockIdx.x * kSubwarpForwardThreads + threadIdx.x;
  // Lanes past the end repeat the last value, because the shuffles need the whole warp.
  const unsigned offset = min(thread >> job.log2_lanes, job.values - 1);
  int32_t argmax = -1;
  const Compute<T> value = reduce(job.index_of(offset), job.log2_lanes, argmax);
  if (thread != offset << job.log2_lanes) return;
  job.output[offset] = narrow<T>(value);
  if (job.argmax != nullptr) job.argmax[offset] = argmax;
}

// `lanes` is a power of two. There are fewer than 2^31 of them for all of `output`.
template <typename T, typename Reduce>
void subwarp_forward(const CudaContext& context, const Reduce& reduce, unsigned lanes,
                     const View<T, 4>& output, int32_t* argmax = nullptr) {
  const auto [rois, channels, rows, columns] = output.sizes;
  const int64_t values = rois * channels * rows * columns;
  const SubwarpForwardJob<T> job{.output = output.data,
                                 .argmax = argmax,
                                 .values = static_cast<unsigned>(values),
                                 .log2_lanes = std::countr_zero(lanes),
                                 .channels_last = output.strides[1] == 1,
                                 .channels = IntDivisor(channels),
                                 .bins = IntDivisor(rows * columns),
                                 .columns = IntDivisor(columns)};
  const LaunchShape shape{.blocks = ceil_div(values * lanes, kSubwarpForwardThreads),
                          .threads = kSubwarpForwardThreads};
  launch(context, subwarp_forward_kernel<T, Reduce>, shape, reduce, job);
}

}  // namespace encoding_ops::kernels::detection
