// output (pixels, O) = columns (pixels, K) * weightᵀ + bias
//
// A block owns 64 pixels and kOutputs outputs of one group, and steps through the columns.
#pragma once

#include "kernels/deformable/gpu/gemm/columns.cuh"

namespace encoding_ops::kernels::deformable {

template <typename T>
struct ForwardJob : GemmJob<T> {
  View<const T, 1> bias;
  View<T, 4> output;
  IntDivisor output_tiles;
};

template <typename T, int kOutputs>
__global__ void __launch_bounds__(kGemmThreads, kGemmBlocksPerSm<kOutputs>)
    forward_kernel(const ForwardJob<T> job) {
#if __CUDA_ARCH__ >= 800
  using Columns = OperandTile<T, kTileRows, Inner::kDepth>;
  using Weights = OperandTile<T, kOutputs, Inner::kDepth>;
  __shared__ uint4 memory[(Columns::kBytes + Weights::kBytes) / sizeof(uint4)];
  const Columns columns{shared_address(memory)};
  const Weights weights{columns.start + Columns::kBytes};

  const auto [rest, output_tile] = job.output_tiles.divide(blockIdx.x);
  const auto [pixel_tile, group] = job.groups.divide(rest);
  const unsigned first_pixel = pixel_tile * kTileRows;
  const int first_output = output_tile * kOutputs;

  using Sampler = ColumnSampler<T, Columns>;
  __shared__ typename Sampler::Table table;
  const Sampler sampler(job, table, kLog2<kTileRows>, job.log2_segment);
  const int table_columns = 1 << (Sampler::kLog2Entries - kLog2<kTileRows> + job.log2_segment);
  TileProduct<T, kOutputs> product;
  for (int first = 0; first < job.columns; first += kStepDepth<T>) {
    weights.copy(job.weights_from(group, first), job.columns - first,
                 [&](int copy) { return job.weight_row(first_output + Weights::line_of(copy)); });
    const int in_table = first & (table_columns - 1);
    if (in_table == 0) {
      sampler.locate(group, first_pixel, first, [](int /*entry*/, const OutputPixel& /*pixel*/) {});
      __syncthreads();
    }
    sampler.fill(columns, 0, in_table);
    wait_for_operands();
    product.add(columns, weights, job.allows_tf32);
  }

  const int first_channel = group * job.outputs + first_output;
  product.for_each([&](int row) {
    const OutputPixel pixel = job.pixel(first_pixel + row);
    T* const to = &job.output(as_index(pixel.image), as_index(first_channel), as_index(pixel.at.y),
                              as_index(pixel.at.x));
    const int count = pixel.exists ? job.outputs - first_output : 0;
    return [&, to, count](int column, float value) {
      const T bias =
          load_or_zero(job.bias && column < count, job.bias.data + first_channel + column);
      store_if(column < count, to + as_index(column) * job.output.strides[1],
               narrow<T>(value + widen(bias)));
    };
  });
#endif
}

}  // namespace encoding_ops::kernels::deformable
