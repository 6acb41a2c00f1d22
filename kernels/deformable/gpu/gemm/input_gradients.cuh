// grad_columns (pixels, K) = grad_output (pixels, O) * weight
//
// A block owns 64 pixels and 128 columns of one group, and steps through the outputs. Its tile then
// goes to shared memory, in the place of the operands, and is used up from there. Each lane takes
// four columns of a pixel at a time: it adds them to the sample's corners in the map's gradient,
// and multiplies them with the corners in the map for the gradients of the offset and the mask.
#pragma once

#include "kernels/core/gpu/strided_vectors.cuh"
#include "kernels/deformable/gpu/gemm/columns.cuh"

namespace encoding_ops::kernels::deformable {

inline constexpr int kGradientColumns = kMaxSubwarpChannels;

template <typename T>
struct InputGradientsJob : GemmJob<T> {
  View<const T, 4> grad_output;  // (B, groups * O, H, W)
  bool is_vectorized;            // and dense, so that cp.async can copy it
  View<float, 4> sums;
  IntDivisor column_tiles;
  bool stores_whole_samples;
};

// Brings tiles of grad_output to shared memory. It reads NCHW in place, since a transposed copy
// would add to the backward pass's peak of memory.
template <typename T, typename Tile>
class GradientCopier {
 public:
  // `own` is the pixel of the thread's index, modulo the tile's rows.
  __device__ __forceinline__ GradientCopier(const InputGradientsJob<T>& job, int group,
                                            unsigned first_pixel, const OutputPixel& own)
      : job_(job), first_(job.grad_output.data + group * job.outputs * job.grad_output.strides[1]) {
    if (job.is_vectorized) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        rows_[i] = job.number(job.pixel(first_pixel + Tile::line_of(i)));
    } else {
      first_ += offset_of(job.grad_output.strides, as_index(own.image), 0, as_index(own.at.y),
                          as_index(own.at.x));
      rows_[0] = own.exists ? 0 : -1;
    }
  }

  __device__ __forceinline__ void copy(const Tile& tile, int first_output) const {
    const int64_t* const strides = job_.grad_output.strides;
    if (job_.is_vectorized) {
      const auto pitch_bytes = static_cast<uint32_t>(job_.grad_output.sizes[1] * sizeof(T));
      return tile.copy({first_ + first_output, pitch_bytes}, job_.outputs - first_output,
                       [&](int copy) { return rows_[copy]; });
    }
    const int vector = threadIdx.x / kTileRows * kCopies;
    const int output = first_output + vector * kVectorChannels<T>;
    uint4 vectors[kCopies];
    load_strided_vectors(vectors, first_ + output * strides[1], strides[1],
                         rows_[0] < 0 ? 0 : job_.outputs - output);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      store_shared(tile.address(threadIdx.x % kTileRows, vector + i), vectors[i]);
    }
  }

 private:
  static constexpr int kCopies = Tile::kCopiesPerThread;

  const InputGradientsJob<T>& job_;
  const T* first_;
  int rows_[kCopies] = {};
};

struct GradientTable : SampleTable<kGemmThreads> {
  bool is_far[kGemmThreads];  // see drift.h
};

// The sample that a thread puts into the table, and whose gradients it stores.
template <typename T>
class OwnSample {
 public:
  __device__ __forceinline__ OwnSample(const InputGradientsJob<T>& job, const OutputPixel& pixel,
                                       const Column& column)
      : job_(job),
        pixel_(pixel),
        column_(column),
        sample_(PendingSample(job.samples, pixel, column).wait(job.samples)) {}

  __device__ __forceinline__ void enter(GradientTable& table) const {
    table.set(threadIdx.x, job_, pixel_, column_, sample_);
    // Each pixel sends a term for every point, so fewer pixels count as near than in a warp.
    table.is_far[threadIdx.x] =
        is_far(job_.samples.base(pixel_.at, column_.point), sample_.cell, kNearPixels / 2);
  }

  __device__ __forceinline__ void finish(const PerCorner<float>& dots) const {
    if (!pixel_.exists || !column_.exists) return;
    const ConvolutionSamples<float>& samples = job_.samples;
    const SampleGradient<float> gradient = sample_.gradient(dots.at);
    const int channel = column_.head * samples.sizes.points + column_.point;
    if (job_.stores_whole_samples) {
      return samples.store(as_index(pixel_.image), channel, pixel_.at, gradient);
    }
    add(samples.grad_offset, 2 * channel, gradient.y);
    add(samples.grad_offset, 2 * channel + 1, gradient.x);
    add(samples.grad_mask, channel, gradient.scale);
  }

 private:
  __device__ __forceinline__ void add(const AnyMap<float>& map, int channel, float value) const {
    with_element(map, pixel_.image, channel, pixel_.at, [&]<typename Sum>(Sum* sum) {
      if constexpr (std::is_same_v<Sum, float>) atomic_add(sum, value);
    });
  }

  const InputGradientsJob<T>& job_;
  const OutputPixel& pixel_;
  Column column_;
  Sample<float> sample_;
};

// Uses up four columns, `channel` past the start of an entry's segment, on every kStep-th corner
// from `first` on. The sub-warp leaves their dot products in the place of their weights.
template <int kStep, typename T>
__device__ __forceinline__ void use_gradient(const InputGradientsJob<T>& job, GradientTable& table,
                                             int entry, int first, int channel, int lanes,
                                             const SumPack<float>& gradient) {
  constexpr int kCount = kCorners / kStep;
  const auto own = [first]<typename Value>(const PerCorner<Value>& stored) {
    const PerCorner<Value> all = stored;
    if constexpr (kStep == 1) {
      return all;
    } else {
      return ChannelPack<Value, kCount>{
          {first == 0 ? all.at[0] : all.at[1], first == 0 ? all.at[2] : all.at[3]}};
    }
  };
  const auto places = own(table.corners[entry]);
  const bool wants_dots = job.samples.grad_offset || job.samples.grad_mask;
  Corners<T, kSumChannels, kCount> corners;
  if (wants_dots) corners.load(GradientTable::plane(job.map.data, channel), places);
  if (job.sums) {
    const Plane<float> sums = GradientTable::plane(job.sums.data, channel);
    const auto weights = own(table.weights[entry]);
    const auto add = [&](bool may_drift) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (places.at[i] >= 0)
          add_atomically(sums.at(places.at[i]), gradient.times(weights.at[i]), may_drift);
      }
    };
    table.is_far[entry] ? add(true) : add(false);
  }
  if (!wants_dots) return;
  auto dots = corners.dots(gradient);
  __syncwarp();
  if constexpr (kStep == 1) {
    float dot = sum_corners(dots.at, lanes);
    if (channel < kCorners * kSumChannels) table.weights[entry].at[channel / kSumChannels] = dot;
  } else {
    const bool is_lower = channel != 0;
    const float other = __shfl_xor_sync(kAllLanes, is_lower ? dots.at[0] : dots.at[1], 1);
    table.weights[entry].at[2 * is_lower + first] = (is_lower ? dots.at[1] : dots.at[0]) + other;
  }
}

template <typename T>
__global__ void __launch_bounds__(kGemmThreads,
                                  resident_blocks(kGemmThreads, sizeof(T) == 2 ? 3 : 2))
    input_gradients_kernel(const InputGradientsJob<T> job) {
#if __CUDA_ARCH__ >= 800
  using Gradient = OperandTile<T, kTileRows, Inner::kDepth>;
  using Weights = OperandTile<T, kGradientColumns, Inner::kSize>;
  constexpr int kPitch = kGradientColumns * sizeof(float) + 32;
  static_assert(Gradient::kBytes + Weights::kBytes <= kTileRows * kPitch);
  __shared__ uint4 memory[kTileRows * kPitch / sizeof(uint4)];
  __shared__ GradientTable table;
  const Gradient gradient{shared_address(memory)};
  const Weights weights{gradient.start + Gradient::kBytes};
  const SharedMatrix<float, kPitch> grad_columns{gradient.start};

  const auto [rest, column_tile] = job.column_tiles.divide(blockIdx.x);
  const auto [pixel_tile, group] = job.groups.divide(rest);
  const unsigned first_pixel = pixel_tile * kTileRows;
  const int first_column = column_tile * kGradientColumns;
  const OutputPixel pixel = job.pixel(first_pixel + threadIdx.x % kTileRows);
  const GradientCopier<T, Gradient> copier(job, group, first_pixel, pixel);

  TileProduct<T, kGradientColumns> product;
  for (int first = 0; first < job.outputs; first += kStepDepth<T>) {
    weights.copy(job.weights_from(group, first_column), job.columns - first_column,
                 [&](int copy) { return job.weight_row(first + Weights::line_of(copy)); });
    copier.copy(gradient, first);
    wait_for_operands();
    product.add(gradient, weights, job.allows_tf32);
  }
  product.store(grad_columns);

  constexpr int kSegments = kGemmThreads / kTileRows;  // in the table
  const int log2_segment = min(job.log2_segment, kLog2<kGradientColumns>);
  // A segment of eight columns gets four lanes too: two for its left corners, and two for its right
  // ones. Those are adjacent in a head-major map, and then share their requests to the cache.
  const bool has_short_segments = log2_segment == kLog2RowMultiple;
  const int log2_lanes = log2_segment - kLog2<kSumChannels> + has_short_segments;
  const int end = min(kGradientColumns, job.columns - first_column);
  for (int first = 0; first < end; first += kSegments << log2_segment) {
    const int segments = min(kSegments, (end - first) >> log2_segment);
    const int segment = threadIdx.x / kTileRows;
    const int index = first_column + first + (segment << log2_segment);
    const OwnSample<T> sample(job, pixel,
                              job.column(group, segment < segments ? index : job.columns));
    sample.enter(table);
    __syncthreads();
#pragma unroll 1
    for (int pass = 0; pass * kGemmThreads < segments * kTileRows << log2_lanes; ++pass) {
      const TileItem item = TileItem::of<kTileRows, kSumChannels>(log2_lanes, pass);
      const int own_segment = item.column / kSumChannels >> log2_lanes;
      const int channel = item.column & ((1 << log2_segment) - 1);
      const int entry = own_segment * kTileRows + item.row;
      const auto gradient = load_shared<SumPack<float>>(
          grad_columns.address(item.row, first + (own_segment << log2_segment) + channel));
      if (has_short_segments) {
        use_gradient<2>(job, table, entry, threadIdx.x / 2 % 2, channel, kCorners, gradient);
      } else {
        use_gradient<1>(job, table, entry, 0, channel, 1 << log2_lanes, gradient);
      }
    }
    __syncthreads();
    sample.finish(PerCorner<float>(table.weights[threadIdx.x]));
  }
#endif
}

}  // namespace encoding_ops::kernels::deformable
