// roi_pool's backward kernel for a few rois on a large map, whose gradient is nearly all zeros.
//
// A memset writes those at full speed. Then a thread takes one value of grad_output, and looks for
// all the bins, of any roi, that have the same argmax. If its own is the first, it sums them in
// order and writes the pixel. So nothing is atomic, and the result is deterministic.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kSparseGatherThreads = 256;

template <typename T>
struct SparseGatherJob {
  RoiPool pooler;
  View<const T, 4> grad_output;
  View<const int32_t, 4> argmax;
  View<T, 4> grad_map;  // dense
  IntDivisor columns{pooler.columns};
  IntDivisor rows{pooler.rows};
  IntDivisor width{pooler.width};
  Divisor by_bins{pooler.rois.sizes[0] * pooler.rows * pooler.columns};
};

template <typename T>
__global__ void __launch_bounds__(kSparseGatherThreads)
    sparse_gather_kernel(const SparseGatherJob<T> job) {
  const RoiPool& pooler = job.pooler;
  const auto rois = static_cast<int>(pooler.rois.sizes[0]);
  const int64_t index = int64_t{blockIdx.x} * kSparseGatherThreads + threadIdx.x;
  const int64_t channel = index / job.by_bins;
  if (channel >= job.grad_map.sizes[1]) return;
  const auto own = static_cast<int>(index - channel * rois * pooler.rows * pooler.columns);
  const auto [line, own_column] = job.columns.divide(own);
  const auto [own_roi, own_row] = job.rows.divide(line);
  const int pixel = job.argmax(own_roi, channel, own_row, own_column);
  if (pixel < 0 || pixel >= pooler.height * pooler.width) return;
  const auto [y, x] = job.width.divide(pixel);
  const int image = pooler.geometry(own_roi).image;

  double sum = 0;  // however many bins meet here, it does not drift
  for (int roi = 0; roi < rois; ++roi) {
    const auto geometry = pooler.geometry(roi);
    if (geometry.image != image) continue;
    const Span rows = geometry.y.bins_near({y, y + 1}, pooler.rows);
    const Span columns = geometry.x.bins_near({x, x + 1}, pooler.columns);
    for (int row = rows.begin; row < rows.end; ++row) {
      const int first = (roi * pooler.rows + row) * pooler.columns;
      bool follows_another = false;
#pragma unroll 4
      for (int column = columns.begin; column < columns.end; ++column) {
        const bool meets = job.argmax(roi, channel, row, column) == pixel;
        const Compute<T> gradient = widen(job.grad_output(roi, channel, row, column));
        follows_another |= meets && first + column < own;
        sum += meets ? gradient : 0;
      }
      if (follows_another) return;
    }
  }
  job.grad_map(image, channel, y, x) = narrow<T>(static_cast<Compute<T>>(sum));
}

template <typename T>
void sparse_gather(const CudaContext& context, const SparseGatherJob<T>& job) {
  const auto [images, channels, height, width] = job.grad_map.sizes;
  const auto [rois, same_channels, rows, columns] = job.grad_output.sizes;
  zeroed(context, job.grad_map.data, images * channels * height * width);
  launch(context, sparse_gather_kernel<T>,
         LaunchShape{.blocks = ceil_div(rois * channels * rows * columns, kSparseGatherThreads),
                     .threads = kSparseGatherThreads},
         job);
}

}  // namespace encoding_ops::kernels::detection
