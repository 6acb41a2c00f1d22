// grad_weightᵀ (K, O) = columnsᵀ * grad_output (pixels, O)
//
// A block owns 64 columns and kOutputs outputs of one group, and steps through a *split* of the
// pixels. It adds its tile atomically.
#pragma once

#include "kernels/deformable/gpu/gemm/columns.cuh"

namespace encoding_ops::kernels::deformable {

template <typename T>
struct WeightGradientJob : GemmJob<T> {
  View<const T, 4> grad_output;
  float* sums;
  IntDivisor column_tiles;
  IntDivisor output_tiles;
  int split_pixels;  // whole steps
};

template <typename T, int kOutputs>
__global__ void __launch_bounds__(kGemmThreads, kGemmBlocksPerSm<kOutputs>)
    weight_gradient_kernel(const WeightGradientJob<T> job) {
#if __CUDA_ARCH__ >= 800
  using Columns = OperandTile<T, kTileRows, Inner::kSize>;
  using Gradient = OperandTile<T, kOutputs, Inner::kSize>;
  __shared__ uint4 memory[(Columns::kBytes + Gradient::kBytes) / sizeof(uint4)];
  const Columns columns{shared_address(memory)};
  const Gradient gradient{columns.start + Columns::kBytes};

  // Blocks that run together have the same pixels, and share them in the L2 cache.
  const auto [rest, column_tile] = job.column_tiles.divide(blockIdx.x);
  const auto [more, output_tile] = job.output_tiles.divide(rest);
  const auto [split, group] = job.groups.divide(more);
  const int first_column = column_tile * kTileRows;
  const int first_output = output_tile * kOutputs;
  const int begin = split * job.split_pixels;
  const int end = min(begin + job.split_pixels, job.pixels);

  using Sampler = ColumnSampler<T, Columns>;
  __shared__ typename Sampler::Table table;
  __shared__ int numbers[1 << Sampler::kLog2Entries];  // of the table's pixels
  const int log2_segment = min(job.log2_segment, kLog2<kTileRows>);
  const int log2_rows = Sampler::kLog2Entries - kLog2<kTileRows> + log2_segment;
  const Sampler sampler(job, table, log2_rows, log2_segment);
  const auto gradients = Plane<const T>::of(job.grad_output, 0, group, first_output);
  TileProduct<T, kOutputs> product;
  for (int first = begin; first < end; first += kStepDepth<T>) {
    const int in_table = (first - begin) & ((1 << log2_rows) - 1);
    if (in_table == 0) {
      sampler.locate(group, first, first_column, [&](int entry, const OutputPixel& pixel) {
        numbers[entry] = job.number(pixel);
      });
      __syncthreads();
    }
    gradient.copy(gradients, job.outputs - first_output,
                  [&](int copy) { return numbers[in_table + Gradient::line_of(copy)]; });
    sampler.fill(columns, in_table, 0);
    wait_for_operands();
    product.add(columns, gradient, job.allows_tf32);
  }

  float* const sums = job.sums + job.weight_offset(group, first_output) + first_column;
  product.for_each([&](int row) {
    const int count = first_column + row < job.columns ? job.outputs - first_output : 0;
    return [&, row, count](int output, float value) {
      atomic_add_if(output < count, sums + int64_t{output} * job.columns + row, value);
    };
  });
#endif
}

}  // namespace encoding_ops::kernels::deformable
