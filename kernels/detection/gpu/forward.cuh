// The forward kernel of all poolers. A block takes a run of one roi's bins, for a few pieces.
// All channels share a bin's geometry, so neighbouring threads take neighbouring pieces.
//
// A Reader has `pooler`, kHasArgmax, reads_strided(), and for_roi(roi, use), which the whole block
// calls. That calls `use` with the image's first PiecePlane, and a function
// (plane, row, column, argmax) -> Lanes.
#pragma once

#include <bit>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/detection/gpu/indices.cuh"

namespace encoding_ops::kernels::detection {

inline constexpr int kForwardThreads = 256;

// The kernel mostly waits for its reads, so more blocks are worth a few spilled registers.
template <typename T>
inline constexpr int kForwardBlocks = resident_blocks(kForwardThreads, sizeof(T) == 8   ? 3
                                                                       : sizeof(T) == 4 ? 5
                                                                                        : 4);

template <typename T>
struct ForwardJob {
  T* output;
  int32_t* argmax;
  int channels;
  int pieces;
  int bins;
  int64_t channel_stride;
  int64_t bin_stride;
  bool staged;  // results are turned in shared memory, since a piece is not one access

  int log2_span;  // of the pieces of a block
  int run;        // bins of a block
  unsigned spans;
  unsigned runs;

  // Odd, so that a warp's eight pieces by four bins meet all banks.
  [[nodiscard]] ENCODING_HOST_DEVICE int pitch() const { return run | 1; }
  [[nodiscard]] ENCODING_HOST_DEVICE int staged_values() const {
    return pitch() * (kVectorChannels<T> << log2_span);
  }
};

// Copies `channels` staged rows of `bins` values, with consecutive threads on consecutive bins.
template <typename T, typename Value>
__device__ __forceinline__ void write_staged(const ForwardJob<T>& job, const Value* staged,
                                             int channels, int bins, Value* to) {
  const unsigned across = min(bins, blockDim.x);
  const int down = blockDim.x / across;
  const int first_channel = threadIdx.x / across;
  if (first_channel >= down) return;
  for (int bin = threadIdx.x % across; bin < bins; bin += across) {
    Value* place = to + first_channel * job.channel_stride + bin * job.bin_stride;
#pragma unroll 4
    for (int channel = first_channel; channel < channels; channel += down) {
      *place = staged[channel * job.pitch() + bin];
      place += down * job.channel_stride;
    }
  }
}

template <typename T, typename Reader>
__global__ void __launch_bounds__(kForwardThreads, kForwardBlocks<T>)
    forward_kernel(const Reader reader, const ForwardJob<T> job) {
  constexpr int kChannels = kVectorChannels<T>;
  extern __shared__ uint4 staging[];
  T* const staged_output = reinterpret_cast<T*>(staging);
  auto* const staged_argmax = reinterpret_cast<int32_t*>(staged_output + job.staged_values());

  const int first_piece = blockIdx.x % job.spans << job.log2_span;
  const int first_bin = blockIdx.x / job.spans % job.runs * job.run;
  const int roi = blockIdx.x / job.spans / job.runs;
  const int bins = min(job.run, job.bins - first_bin);
  const int64_t origin = int64_t{roi} * job.channels * job.bins + first_bin * job.bin_stride +
                         first_piece * kChannels * job.channel_stride;

  reader.for_roi(roi, [&]<typename Plane>(const Plane& first, const auto& pool_bin) {
    // Neighbouring lanes should read neighbouring memory.
    const unsigned step = blockDim.x >> job.log2_span;
    const int piece =
        Plane::kIsPacked ? threadIdx.x & ((1 << job.log2_span) - 1) : threadIdx.x / step;
    const int my_first_bin = Plane::kIsPacked ? threadIdx.x >> job.log2_span : threadIdx.x % step;
    if (first_piece + piece >= job.pieces) return;
    const Plane plane = first.after(first_piece + piece);
    const unsigned columns = reader.pooler.columns;
    for (int bin = my_first_bin; bin < bins; bin += step) {
      PieceOfIndices<T> argmax;
      const ThreadVector<T> values =
          pool_bin(plane, (first_bin + bin) / columns, (first_bin + bin) % columns, argmax);
      if (job.staged) {
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          const int place = (piece * kChannels + i) * job.pitch() + bin;
          staged_output[place] = narrow<T>(values.get(i));
          if constexpr (Reader::kHasArgmax) staged_argmax[place] = argmax.at[i];
        }
      } else {
        const int64_t place = origin + bin * job.bin_stride + piece * kChannels;
        store_vector(job.output + place, values.pack(), /*evict_first=*/false);
        if constexpr (Reader::kHasArgmax) {
          *reinterpret_cast<PieceOfIndices<T>*>(job.argmax + place) = argmax;
        }
      }
    }
  });
  if (!job.staged) return;

  __syncthreads();
  const int channels = min(kChannels << job.log2_span, job.channels - first_piece * kChannels);
  write_staged(job, staged_output, channels, bins, job.output + origin);
  if constexpr (Reader::kHasArgmax) {
    write_staged(job, staged_argmax, channels, bins, job.argmax + origin);
  }
}

template <typename T, typename Reader>
void launch_forward(const CudaContext& context, const Reader& reader, const View<T, 4>& output,
                    int32_t* argmax = nullptr) {
  constexpr int kMostPieces = 8;  // a cache line
  constexpr int kMostBins = 256;
  constexpr int kMostStagedBytes = 32 << 10;  // more would crowd the map out of the L1 cache
  constexpr int kValueBytes = sizeof(T) + (Reader::kHasArgmax ? sizeof(int32_t) : 0);

  ForwardJob<T> job{};
  job.output = output.data;
  job.argmax = argmax;
  job.channels = static_cast<int>(output.sizes[1]);
  job.pieces = vectors_per_pixel(output);
  job.bins = static_cast<int>(output.sizes[2] * output.sizes[3]);
  const bool channels_last = output.strides[1] == 1;
  job.channel_stride = channels_last ? 1 : job.bins;
  job.bin_stride = channels_last ? job.channels : 1;
  job.staged = !is_vectorized_nhwc(output);

  const int span = std::min<int>(std::bit_ceil(static_cast<unsigned>(job.pieces)), kMostPieces);
  const int bin_bytes = job.staged ? span * kVectorChannels<T> * kValueBytes : 1;
  job.log2_span = std::countr_zero(static_cast<unsigned>(span));
  job.spans = ceil_div(job.pieces, span);
  job.run =
      ceil_div(job.bins, ceil_div(job.bins, std::min(kMostBins, kMostStagedBytes / bin_bytes)));
  job.runs = ceil_div(job.bins, job.run);

  // On a strided map, a warp reads the fewest cache lines if all its lanes have the same piece.
  const int most_for_half = (reader.reads_strided() ? 1 : 2) * kForwardThreads;
  const int threads = job.run * span > most_for_half ? kForwardThreads : kForwardThreads / 2;
  const size_t shared_bytes = job.staged ? job.staged_values() * kValueBytes : 0;
  const LaunchShape shape{.blocks = output.sizes[0] * job.runs * job.spans,
                          .threads = threads,
                          .shared_bytes = shared_bytes};
  launch(context, forward_kernel<T, Reader>, shape, reader, job);
}

}  // namespace encoding_ops::kernels::detection
