// The kernels of the volume and of its gradients. tiling.h explains the terms and the layout of
// shared memory.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/correlation/gpu/volume/gradient.cuh"
#include "kernels/correlation/gpu/volume/staging.cuh"

namespace encoding_ops::kernels::correlation {

// Result is T, or its compute type for a volume that goes on to a box sum.
template <typename T, typename Result>
struct VolumeJob {
  FeatureMap<T> first;
  FeatureMap<T> second;
  Point displacement;
  View<Result, 5> volume;
  Compute<T> scale;
};

// The forward pass, for the displacements d of one window:
//
//   volume[d, p] = scale * sum over c of first[c, p] * second[c, p + d]
//
// A block owns a tile of queries p. A warp owns 16 of them and up to 144 keys, and their dot
// products stay in its registers while the channels pass through shared memory. A thread for each
// output would load two values for every multiply-add. Here a block loads each query and key once,
// and the products that no window wants are cheap on tensor cores.
template <typename T, typename Result>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    volume_kernel(const VolumeShape shape, const VolumeJob<T, Result> job) {
  using Real = Compute<T>;
  const BlockContext block = BlockContext::of(shape.block);
  const auto place = shape.grid.place_of(blockIdx.x);
  const VolumeTile tile(block, shape, place.tile, job.displacement);
  const PipelineInputs<T> inputs{Image<T>::of(job.first, place.image),
                                 Image<T>::of(job.second, place.image), block.tiling().pixels(),
                                 shape.channels, shape.nhwc};

  // Prologue: assign an smem row to each query and each key.
  if (block.rank_in_pixel() == 0)
    store_shared(block.pixel_index_address(block.own_pixel()), tile.pixel_index());
  const WarpKeys keys = tile.list_keys(inputs.query_rows);
  const ChannelPipeline<T, sizeof(T) == 2 ? 2 : 4> pipeline(
      block, inputs, inputs.query_rows + tile.footprint_pixels());

  // Main loop over the channels.
  VolumeGemm<T> gemm(block, keys, pipeline.pitch());
  pipeline.run([&](SharedAddress step, int /*channel*/) { gemm.add_step(step); });
  admit_next_kernel();
  __syncthreads();

  // Epilogue: from the accumulators through the staging buffer to the volume.
  const StagingBuffer<Result> staging(block, shape, tile);
  Real checksum = 0;
  keys.for_each_fragment([&](int fragment) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Real first = gemm.accumulators[fragment][2 * half] * job.scale;
      const Real second = gemm.accumulators[fragment][2 * half + 1] * job.scale;
      if constexpr (sizeof(Result) == 2) {
        store_shared(staging.pair(keys, fragment, half), narrow_pair<T>(first, second));
      } else {
        store_shared(staging.pair(keys, fragment, half), Pair<Real>{{first, second}});
      }
      checksum += first + second;
    }
  });
  // 3xTF32 turns an Inf into NaN, since its low part is Inf - Inf. So results that are not finite
  // are computed again term by term.
  constexpr bool kUses3xTf32 = kUsesTensorCores<T> && sizeof(T) == 4;
  const bool needs_recompute = __syncthreads_or(kUses3xTf32 && !isfinite(checksum));
  if (!tile.has_pixel()) return;

  Result* const results = &job.volume(place.image, 0, 0, tile.pixel().y, tile.pixel().x);
  const int64_t* const strides = job.volume.strides;
  staging.write(results, strides[1], strides[2]);
  if constexpr (kUses3xTf32) {
    if (!needs_recompute) return;
    staging.for_each_entry([&](Point entry, float dot) {
      if (isfinite(dot)) return;
      const int channels = tile.entries_in_frame().contains(entry) ? shape.channels : 0;
      float sum = 0;
#pragma unroll 1
      for (int channel = 0; channel < channels && !isnan(sum); ++channel) {
        sum += inputs.queries.at(tile.pixel_index(), channel) *
               inputs.keys.at(tile.key_index(entry), channel);
      }
      results[entry.y * strides[1] + entry.x * strides[2]] = sum * job.scale;
    });
  }
}

// One of the two gradients. That of the second map is the same gather as the first's, with the
// patch mirrored and each weight read at the key instead of at the query. Only the strides and the
// offsets differ.
template <typename T, typename Weight>
struct GradientJob {
  FeatureMap<T> other;
  Point displacement;
  View<const Weight, 5> weights;
  int64_t first_weight;  // an offset from weights.data, which may lie outside the tensor
  GradientAccumulator<T> accumulator;
};

template <typename T, typename Weight>
struct GradientJobs {
  GradientJob<T, Weight> at[2];
  int count;
  Compute<T> scale;
  Pass pass;
};

// The backward pass, where the weights are the volume's gradient:
//
//   gradient[c, p] = scale * sum over d of weights[d, p] * other[c, p + d]
//
// A block owns a tile of one gradient, whose pixels act as the queries, and a chunk of its
// channels. A warp keeps the weights of its 16 queries in registers, with zeros for the keys
// outside each window. For each step it multiplies them with the keys' channels, and the block adds
// up the splits. Both gradients are gathers, so there are no atomics and the results repeat.
template <typename T, typename Weight>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    volume_backward_kernel(const VolumeShape shape, const GradientJobs<T, Weight> jobs) {
  using Real = Compute<T>;
  const BlockContext block = BlockContext::of(shape.block);
  // The two gradients of a tile go to adjacent blocks, so that one finds the weights in the cache.
  const GradientJob<T, Weight>& job = jobs.at[blockIdx.x & (jobs.count - 1)];
  const unsigned number = blockIdx.x >> (jobs.count - 1);
  const auto place = shape.grid.place_of(number / shape.channel_chunks);
  const int first_channel = number % shape.channel_chunks * shape.chunk_channels;
  const VolumeTile tile(block, shape, place.tile, job.displacement);
  const int64_t* const strides = job.weights.strides;
  const auto own_weights = [&] {
    return job.weights.data + job.first_weight + place.image * strides[0] +
           tile.pixel().y * strides[3] + tile.pixel().x * strides[4];
  };

  // Prologue: stage the weights. Only their loads depend on a box sum that may still be running.
  const StagingBuffer<Weight> staging(block, shape, tile);
  staging.clear();
  const WarpKeys keys = tile.list_keys(0);
  __syncthreads();
  wait_for_previous_kernel();
  staging.read(own_weights(), strides[1], strides[2]);
  __syncthreads();

  // Main loop over the channels, which also writes the gradient.
  const auto weights = [&](int fragment, int half) {
    return load_shared<Pair<Weight>>(staging.pair(keys, fragment, half));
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
               other.at(tile.key_index({u, v}), channel);
      }
    }
    return sum;
  };
  const int channels = min(shape.chunk_channels, shape.channels - first_channel);
  const int64_t plane = int64_t{shape.y.size} * shape.x.size;
  const int64_t index = (place.image * shape.channels + first_channel) * plane + tile.pixel_index();
  gather_gradient<T, Weight>(
      block, {other, other, 0, channels, shape.nhwc}, keys, tile.footprint_pixels(), weights, exact,
      {job.accumulator, tile.has_pixel() ? index : -1, plane, jobs.scale, jobs.pass});
}

}  // namespace encoding_ops::kernels::correlation
