// grad_columns (pixels, K) = grad_output (pixels, O) * weight
//
// A block owns 64 pixels and 128 columns of one group, and steps through the outputs. Its tile then
// goes to shared memory, in the place of the operands, and is used up from there. Each lane takes
// four columns of a pixel at a time: it adds them to the sample's corners in the map's gradient, and
// multiplies them with the corners in the map for the gradients of the offset and the mask.
#pragma once

#include "kernels/deformable/gpu/gemm/columns.cuh"

namespace encoding_ops::kernels::deformable {

inline constexpr int kGradientColumns = kMaxSubwarpChannels;

template <typename T>
struct InputGradientsJob : GemmJob<T> {
  View<const T, 4> grad_output;
  View<float, 4> sums;
  IntDivisor column_tiles;
  bool stores_whole_samples;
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

// Uses up four columns, `channel` past the start of an entry's segment. The sub-warp leaves the
// entry's dot products in the place of its weights.
template <typename T>
__device__ __forceinline__ void use_gradient(const InputGradientsJob<T>& job, GradientTable& table,
                                             int entry, int channel, int lanes,
                                             const SumPack<float>& gradient) {
  const PerCorner<int> places = table.corners[entry];
  const bool wants_dots = job.samples.grad_offset || job.samples.grad_mask;
  Corners<T, kSumChannels> corners;
  if (wants_dots) corners.load(GradientTable::plane(job.map.data, channel), places);
  if (job.sums) {
    const Plane<float> sums = GradientTable::plane(job.sums.data, channel);
    const PerCorner<float> weights = table.weights[entry];
    const auto add = [&](bool may_drift) {
#pragma unroll
      for (int i = 0; i < kCorners; ++i) {
        if (places.at[i] >= 0)
          add_atomically(sums.at(places.at[i]), gradient.times(weights.at[i]), may_drift);
      }
    };
    table.is_far[entry] ? add(true) : add(false);
  }
  if (!wants_dots) return;
  PerCorner<float> dots = corners.dots(gradient);
  subwarp_sum(lanes, dots.at[0], dots.at[1], dots.at[2], dots.at[3]);
  __syncwarp();
  if (channel == 0) table.weights[entry] = dots;
}

template <typename T>
__global__ void __launch_bounds__(kGemmThreads, kGemmBlocksPerSm<T, 64>)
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
  int numbers[Gradient::kCopiesPerThread];
#pragma unroll
  for (int i = 0; i < Gradient::kCopiesPerThread; ++i) {
    numbers[i] = job.number(job.pixel(first_pixel + Gradient::line_of(i)));
  }

  TileProduct<T, kGradientColumns> product;
  for (int first = 0; first < job.outputs; first += kStepDepth<T>) {
    gradient.copy(Plane<const T>::of(job.grad_output, 0, group, first), job.outputs - first,
                  [&](int copy) { return numbers[copy]; });
    weights.copy(job.weights_from(group, first_column), job.columns - first_column,
                 [&](int copy) { return job.weight_row(first + Weights::line_of(copy)); });
    wait_for_operands();
    product.add(gradient, weights, job.allows_tf32);
  }
  product.store(grad_columns);

  constexpr int kSegments = kGemmThreads / kTileRows;  // in the table
  const int log2_segment = min(job.log2_segment, kLog2<kGradientColumns>);
  const int log2_lanes = log2_segment - kLog2<kSumChannels>;
  const int end = min(kGradientColumns, job.columns - first_column);
  const OutputPixel pixel = job.pixel(first_pixel + threadIdx.x % kTileRows);
  for (int first = 0; first < end; first += kSegments << log2_segment) {
    const int segments = min(kSegments, (end - first) >> log2_segment);
    const int segment = threadIdx.x / kTileRows;
    const int index = first_column + first + (segment << log2_segment);
    const OwnSample<T> sample(job, pixel, job.column(group, segment < segments ? index : job.columns));
    sample.enter(table);
    __syncthreads();
#pragma unroll 1
    for (int pass = 0; pass * kGemmThreads < segments * kTileRows << log2_lanes; ++pass) {
      const TileItem item = TileItem::of<kTileRows, kSumChannels>(log2_lanes, pass);
      if (item.column >> log2_segment >= segments) break;  // the same in the whole warp
      use_gradient(job, table, (item.column >> log2_segment) * kTileRows + item.row,
                   item.column & ((1 << log2_segment) - 1), 1 << log2_lanes,
                   load_shared<SumPack<float>>(grad_columns.address(item.row, first + item.column)));
    }
    __syncthreads();
    sample.finish(PerCorner<float>(table.weights[threadIdx.x]));
  }
#endif
}

}  // namespace encoding_ops::kernels::deformable
