// The main forward kernel of all poolers (subwarp_forward.cuh has the other):
//
//   output[roi, c, bin] = a weighted sum, or the maximum, of input[image of roi, c, pixels of bin]
//
// A block owns one roi, a chunk of up to 256 of its bins, and a chunk of up to 8 vectors of
// channels. A thread owns one of those vectors, and strides over the bins. All channels share a
// bin's geometry, so it is computed once per vector. The obvious kernel, with a thread for each
// output value, recomputes it for every channel.
//
// On an NHWC map, adjacent lanes take adjacent vectors, so their loads are coalesced. On
// any other map they take adjacent bins, whose pixels are close in memory.
//
// A vectorized NHWC output is stored from registers. Any other is staged in shared memory, and the
// epilogue writes it in the order of its memory:
//
//   T       output[channels of the chunk][pitch]
//   int32_t argmax[channels of the chunk][pitch]   (roi_pool only)
//
// A Functor (bin_functors.cuh) supplies the arithmetic. It has `pooler`, kHasArgmax,
// reads_strided() and for_roi(roi, use). The whole block calls for_roi(), which calls `use` with a
// VectorLoader for the roi's image and a function (loader, row, column, argmax) -> ThreadVector.
#pragma once

#include <bit>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/detection/gpu/argmax_vector.cuh"

namespace encoding_ops::kernels::detection {

inline constexpr int kForwardThreads = 256;

// The kernel is bound by load latency, so higher occupancy is worth a few spilled registers.
template <typename T>
inline constexpr int kForwardBlocksPerSm = resident_blocks(kForwardThreads, sizeof(T) == 8   ? 3
                                                                            : sizeof(T) == 4 ? 5
                                                                                             : 4);

template <typename T>
struct ForwardJob {
  T* output;
  int32_t* argmax;
  int channels;
  int vectors;  // of one pixel
  int bins;     // of one roi
  int64_t channel_stride;
  int64_t bin_stride;
  bool staged;  // the output is not vectorized NHWC, so it goes through shared memory

  int log2_chunk_vectors;
  int chunk_bins;
  unsigned vector_chunks;
  unsigned bin_chunks;

  // Odd, so that a warp's float32 stores (8 vectors by 4 bins) have no bank conflicts.
  [[nodiscard]] ENCODING_HOST_DEVICE int pitch() const { return chunk_bins | 1; }
  [[nodiscard]] ENCODING_HOST_DEVICE int staged_values() const {
    return pitch() * (kVectorChannels<T> << log2_chunk_vectors);
  }
};

// The epilogue. Calls copy(offset in the output, offset in shared memory) for `channels` staged
// rows of `bins` values. Adjacent threads go along a *line* of the output's memory: the bins of a
// channel for NCHW, and the channels of a bin for NHWC.
template <typename T, typename Copy>
__device__ __forceinline__ void for_each_staged(const ForwardJob<T>& job, int channels, int bins,
                                                const Copy& copy) {
  const bool is_nhwc = job.channel_stride == 1;
  const int lines = is_nhwc ? bins : channels;
  const int length = is_nhwc ? channels : bins;
  const int line_stride = is_nhwc ? job.channels : job.bins;
  const int staged_line_stride = is_nhwc ? 1 : job.pitch();
  const int staged_stride = is_nhwc ? job.pitch() : 1;

  const unsigned threads_per_line = min(length, blockDim.x);
  const int lines_per_pass = blockDim.x / threads_per_line;
  const int first_line = threadIdx.x / threads_per_line;
  if (first_line >= lines_per_pass) return;
  for (int i = threadIdx.x % threads_per_line; i < length; i += threads_per_line) {
    int64_t offset = int64_t{first_line} * line_stride + i;
    int staged = first_line * staged_line_stride + i * staged_stride;
#pragma unroll 4
    for (int line = first_line; line < lines; line += lines_per_pass) {
      copy(offset, staged);
      offset += int64_t{lines_per_pass} * line_stride;
      staged += lines_per_pass * staged_line_stride;
    }
  }
}

template <typename T, typename Functor>
__global__ void __launch_bounds__(kForwardThreads, kForwardBlocksPerSm<T>)
    forward_kernel(const Functor functor, const ForwardJob<T> job) {
  constexpr int kVecSize = kVectorChannels<T>;
  extern __shared__ uint4 staging[];
  T* const staged_output = reinterpret_cast<T*>(staging);
  auto* const staged_argmax = reinterpret_cast<int32_t*>(staged_output + job.staged_values());

  const int first_vector = blockIdx.x % job.vector_chunks << job.log2_chunk_vectors;
  const int first_bin = blockIdx.x / job.vector_chunks % job.bin_chunks * job.chunk_bins;
  const int roi = blockIdx.x / job.vector_chunks / job.bin_chunks;
  const int bins = min(job.chunk_bins, job.bins - first_bin);
  const int64_t origin = int64_t{roi} * job.channels * job.bins + first_bin * job.bin_stride +
                         first_vector * kVecSize * job.channel_stride;

  functor.for_roi(roi, [&]<typename Loader>(const Loader& image_loader, const auto& pool_bin) {
    // Adjacent lanes vary along the dimension that is closest in memory.
    const unsigned step = blockDim.x >> job.log2_chunk_vectors;
    const bool is_nhwc = Loader::kIsVectorized || job.channel_stride == 1;
    const int vector =
        is_nhwc ? threadIdx.x & ((1 << job.log2_chunk_vectors) - 1) : threadIdx.x / step;
    const int thread_bin = is_nhwc ? threadIdx.x >> job.log2_chunk_vectors : threadIdx.x % step;
    if (first_vector + vector >= job.vectors) return;
    const Loader loader = image_loader.advanced(first_vector + vector);
    const unsigned columns = functor.pooler.columns;
    for (int bin = thread_bin; bin < bins; bin += step) {
      ArgmaxVector<T> argmax;
      const ThreadVector<T> values =
          pool_bin(loader, (first_bin + bin) / columns, (first_bin + bin) % columns, argmax);
      if (job.staged) {
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) {
          const int offset = (vector * kVecSize + i) * job.pitch() + bin;
          staged_output[offset] = narrow<T>(values.get(i));
          if constexpr (Functor::kHasArgmax) staged_argmax[offset] = argmax.at[i];
        }
      } else {
        const int64_t offset = origin + bin * job.bin_stride + vector * kVecSize;
        store_vector(job.output + offset, values.pack(), /*evict_first=*/false);
        if constexpr (Functor::kHasArgmax) {
          *reinterpret_cast<ArgmaxVector<T>*>(job.argmax + offset) = argmax;
        }
      }
    }
  });
  if (!job.staged) return;

  __syncthreads();
  const int channels =
      min(kVecSize << job.log2_chunk_vectors, job.channels - first_vector * kVecSize);
  T* const output = job.output + origin;
  for_each_staged(job, channels, bins, [&](int64_t offset, int staged) {
    output[offset] = staged_output[staged];
    if constexpr (Functor::kHasArgmax) (job.argmax + origin)[offset] = staged_argmax[staged];
  });
}

template <typename T, typename Functor>
void launch_forward(const CudaContext& context, const Functor& functor, const View<T, 4>& output,
                    int32_t* argmax = nullptr) {
  constexpr int kMaxChunkVectors = 8;  // a cache line
  constexpr int kMaxChunkBins = 256;
  constexpr int kMaxStagingBytes = 32 << 10;  // more would crowd the map out of the L1 cache
  constexpr int kValueBytes = sizeof(T) + (Functor::kHasArgmax ? sizeof(int32_t) : 0);

  ForwardJob<T> job{};
  job.output = output.data;
  job.argmax = argmax;
  job.channels = static_cast<int>(output.sizes[1]);
  job.vectors = vectors_per_pixel(output);
  job.bins = static_cast<int>(output.sizes[2] * output.sizes[3]);
  const bool channels_last = output.strides[1] == 1;
  job.channel_stride = channels_last ? 1 : job.bins;
  job.bin_stride = channels_last ? job.channels : 1;
  job.staged = !is_vectorized_nhwc(output);

  const int chunk_vectors =
      std::min<int>(std::bit_ceil(static_cast<unsigned>(job.vectors)), kMaxChunkVectors);
  const int bin_bytes = job.staged ? chunk_vectors * kVectorChannels<T> * kValueBytes : 1;
  job.log2_chunk_vectors = std::countr_zero(static_cast<unsigned>(chunk_vectors));
  job.vector_chunks = ceil_div(job.vectors, chunk_vectors);
  job.chunk_bins =
      ceil_div(job.bins, ceil_div(job.bins, std::min(kMaxChunkBins, kMaxStagingBytes / bin_bytes)));
  job.bin_chunks = ceil_div(job.bins, job.chunk_bins);

  // Small chunks get half a block, or less if that still has a thread for each item. The limit is
  // lower for a strided map, because in a full block all lanes of a warp have the same vector, and
  // so touch the fewest cache lines.
  const int items = job.chunk_bins * chunk_vectors;
  const int max_half_block_items = (functor.reads_strided() ? 1 : 2) * kForwardThreads;
  const int threads =
      items > max_half_block_items
          ? kForwardThreads
          : std::clamp<int>(std::bit_ceil<unsigned>(items), kWarpSize, kForwardThreads / 2);
  const size_t shared_bytes = job.staged ? job.staged_values() * kValueBytes : 0;
  const LaunchShape shape{.blocks = output.sizes[0] * job.bin_chunks * job.vector_chunks,
                          .threads = threads,
                          .shared_bytes = shared_bytes};
  launch(context, forward_kernel<T, Functor>, shape, functor, job);
}

}  // namespace encoding_ops::kernels::detection
