// The volume and its gradients, for one part of the patch.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/correlation/gpu/volume/gather.cuh"
#include "kernels/correlation/gpu/volume/table.cuh"

namespace encoding_ops::kernels::correlation {

// Result is T, or its compute type for a volume that is summed further.
template <typename T, typename Result>
struct VolumeJob {
  FeatureMap<T> first;
  FeatureMap<T> second;
  Point displacement;
  View<Result, 5> volume;
  Compute<T> scale;
};

template <typename T, typename Result>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    volume_kernel(const VolumeShape shape, const VolumeJob<T, Result> job) {
  using Real = Compute<T>;
  const Block block = Block::of(shape.block);
  const auto place = shape.grid.place_of(blockIdx.x);
  const VolumeTile tile(block, shape, place.tile, job.displacement);
  const Operands<T> operands{Image<T>::of(job.first, place.image),
                             Image<T>::of(job.second, place.image), block.tiling().pixels(),
                             shape.channels, shape.packed};
  if (block.team_rank() == 0) store_shared(block.source_of(block.own_pixel()), tile.source());
  const WarpList list = tile.list(operands.own_slots);
  const ChannelStream<T, sizeof(T) == 2 ? 2 : 4> stream(block, operands,
                                                        operands.own_slots + tile.region_slots());
  Dots<T> dots(block, list, stream.pitch());
  stream.run([&](SharedAddress step, int /*channel*/) { dots.add_step(step); });
  admit_next_kernel();
  __syncthreads();

  const Table<Result> table(block, shape, tile);
  Real total = 0;
  list.for_each_strip([&](int strip) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Real first = dots.at[strip][2 * half] * job.scale;
      const Real second = dots.at[strip][2 * half + 1] * job.scale;
      if constexpr (sizeof(Result) == 2) {
        store_shared(table.pair(list, strip, half), narrow_pair<T>(first, second));
      } else {
        store_shared(table.pair(list, strip, half), Pair<Real>{{first, second}});
      }
      total += first + second;
    }
  });
  // Splitting turns an infinite float into NaN, so such results are computed again, one by one.
  constexpr bool kSplits = kUsesTensorCores<T> && sizeof(T) == 4;
  const bool needs_repair = __syncthreads_or(kSplits && !isfinite(total));
  if (!tile.has_pixel()) return;

  Result* const results = &job.volume(place.image, 0, 0, tile.pixel().y, tile.pixel().x);
  const int64_t* const strides = job.volume.strides;
  table.write(results, strides[1], strides[2]);
  if constexpr (kSplits) {
    if (!needs_repair) return;
    table.for_each_entry([&](Point entry, float dot) {
      if (isfinite(dot)) return;
      const int channels = tile.entries_in_frame().contains(entry) ? shape.channels : 0;
      float sum = 0;
#pragma unroll 1
      for (int channel = 0; channel < channels && !isnan(sum); ++channel) {
        sum += operands.own.at(tile.source(), channel) *
               operands.listed.at(tile.source_of(entry), channel);
      }
      results[entry.y * strides[1] + entry.x * strides[2]] = sum * job.scale;
    });
  }
}

// One of the two gradients. That of the second map is the same gather with the patch mirrored, and
// with each weight read at the neighbour instead of at the pixel. Both are a matter of strides.
template <typename T, typename Weight>
struct GradientJob {
  FeatureMap<T> other;
  Point displacement;
  View<const Weight, 5> weights;
  int64_t first_weight;  // it may lie outside the tensor
  Totals<T> totals;
};

template <typename T, typename Weight>
struct GradientJobs {
  GradientJob<T, Weight> at[2];
  int count;
  Compute<T> scale;
  Pass pass;
};

template <typename T, typename Weight>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    volume_backward_kernel(const VolumeShape shape, const GradientJobs<T, Weight> jobs) {
  using Real = Compute<T>;
  const Block block = Block::of(shape.block);
  // A tile's two jobs run side by side, and one finds the weights in the cache.
  const GradientJob<T, Weight>& job = jobs.at[blockIdx.x & (jobs.count - 1)];
  const unsigned number = blockIdx.x >> (jobs.count - 1);
  const auto place = shape.grid.place_of(number / shape.ranges);
  const int first_channel = number % shape.ranges * shape.range_channels;
  const VolumeTile tile(block, shape, place.tile, job.displacement);
  const int64_t* const strides = job.weights.strides;
  const auto own_weights = [&] {
    return job.weights.data + job.first_weight + place.image * strides[0] +
           tile.pixel().y * strides[3] + tile.pixel().x * strides[4];
  };

  const Table<Weight> table(block, shape, tile);
  table.clear();
  const WarpList list = tile.list(0);
  __syncthreads();
  wait_for_previous_kernel();
  table.read(own_weights(), strides[1], strides[2]);
  __syncthreads();

  const auto weights = [&](int strip, int half) {
    return load_shared<Pair<Weight>>(table.pair(list, strip, half));
  };
  const auto other = Image<T>::of(job.other, place.image, first_channel);
  const auto exact = [&](int channel) {
    const Box entries = tile.entries_in_frame();
    Real sum = 0;
#pragma unroll 1
    for (int u = entries.top; u < entries.bottom; ++u) {
#pragma unroll 1
      for (int v = entries.left; v < entries.right && !isnan(sum); ++v) {
        sum += widen(own_weights()[u * strides[1] + v * strides[2]]) *
               other.at(tile.source_of({u, v}), channel);
      }
    }
    return sum;
  };
  const int channels = min(shape.range_channels, shape.channels - first_channel);
  const int64_t plane = int64_t{shape.y.size} * shape.x.size;
  const int64_t index = (place.image * shape.channels + first_channel) * plane + tile.source();
  gather<T, Weight>(block, {other, other, 0, channels, shape.packed}, list, tile.region_slots(),
                    weights, exact,
                    {job.totals, tile.has_pixel() ? index : -1, plane, jobs.scale, jobs.pass});
}

}  // namespace encoding_ops::kernels::correlation
