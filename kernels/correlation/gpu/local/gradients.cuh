// The gradients of local_correlation's two maps.
#pragma once

#include "kernels/correlation/gpu/local/culling.cuh"
#include "kernels/correlation/gpu/local/gradient_gemm.cuh"

namespace encoding_ops::kernels::correlation {

template <typename T>
struct MapGradientsJob {
  LocalInputs<T> inputs;  // each map that is read is compact NHWC
  LocalGradients<T> gradients;
  GradientPlan<T> first_plan;
  GradientPlan<T> second_plan;
  unsigned second_blocks;
  TileBounds bounds;
  // With split-K, this is written instead of the second gradient. It has a batch of images for each
  // split.
  View<Compute<T>, 4> partial_sums;
};

// The *weights* are the gradients of a query's dot products. This gives 4 x 8 of them, from entry
// `first` of the window on, and 0 outside the window.
template <typename T>
class WindowWeights {
  using Real = Compute<T>;

 public:
  __device__ __forceinline__ WindowWeights(const MapGradientsJob<T>& job, int64_t image,
                                           const Query<T>& query, Point first)
      : lookup_(query.lookup) {
    const int diameter = job.inputs.diameter();
    const auto is_output = [&](int offset) { return unsigned(offset) < unsigned(diameter); };
    const Point start = first - Point{1, 1};
    const int64_t stride = job.gradients.of_output.strides[1];
    const T* column = &job.gradients.of_output(image, int64_t{start.x} * diameter + start.y,
                                               query.pixel.y, query.pixel.x);
#pragma unroll
    for (int i = 0; i <= kTileWidth; ++i, column += diameter * stride) {
#pragma unroll
      for (int j = 0; j <= kTileHeight; ++j) {
        grads_[i][j] = widen(
            load_or_zero(is_output(start.x + i) && is_output(start.y + j), column + j * stride));
      }
    }
  }

  // Both indices must be known at compile time, or grads_ moves to local memory.
  [[nodiscard]] __device__ __forceinline__ Real at(int row, int column) const {
    return lookup_.grad_of_dot(row + 1, column + 1, [&](int i, int j) { return grads_[i][j]; });
  }

 private:
  const Lookup<Real>& lookup_;
  Real grads_[kTileWidth + 1][kTileHeight + 1];
};

// The list holds the pixels of `box`. Sets the weights of this lane's query for `keys`, the part of
// its window in that box. The warps take 4 x 8 weights at a time, round-robin.
template <typename T>
__device__ __forceinline__ void set_box_weights(const MapGradientsJob<T>& job,
                                                const WeightedList<T>& list, int64_t image,
                                                const Query<T>& query, const Box& box,
                                                const Box& keys) {
  if (keys.is_empty()) return;
  // Aligned with the window, so that the lanes read the same planes of the output's gradient.
  const Point skipped = keys.corner() - query.origin();
  const Point start = keys.corner() - Point{skipped.y % kTileHeight, skipped.x % kTileWidth};
  const RowMajor order((keys.right - start.x + kTileWidth - 1) / kTileWidth);
#pragma unroll 1
  for (int index = warp_index();; index += kWarps) {
    const Point place = order.point(index);
    const Point corner = start + Point{place.y * kTileHeight, place.x * kTileWidth};
    if (corner.y >= keys.bottom) return;
    const WindowWeights<T> weights(job, image, query, corner - query.origin());
#pragma unroll
    for (int row = 0; row < kTileHeight; ++row) {
      const Point first = corner + Point{row, 0} - box.corner();
      Compute<T>* const to = &list.weight(first.y * box.width() + first.x, lane_index());
#pragma unroll
      for (int column = 0; column < kTileWidth; ++column) {
        const Compute<T> weight = weights.at(row, column);
        if (keys.contains(corner + Point{row, column})) to[column * list.kPitch] = weight;
      }
    }
  }
}

// The tile holds queries, and the list the keys in a bounding box of their windows.
template <typename T>
__device__ __forceinline__ void gather_first_gradient(const MapGradientsJob<T>& job,
                                                      unsigned block) {
  const LocalInputs<T>& inputs = job.inputs;
  const GradientPlan<T>& plan = job.first_plan;
  const Tile tile = Tile::at(plan.tiles, block / plan.channel_chunks);
  const Query<T> query(inputs, tile.image, tile.pixel(lane_index()));
  const auto list = WeightedList<T>::of(plan);
  LocalGradientGemm<T> gemm(inputs.second, tile.image, block % plan.channel_chunks);
  gemm.compute(list, [&](const auto& add) {
    const Box window = query.window_in_frame(inputs);
    cover_windows(window, inputs.window(), plan.max_list_length,
                  [&](const Box& box, bool in_cluster) {
                    const int length = list.padded(box.area());
                    const RowMajor order(box.width());
                    for (int position = threadIdx.x; position < length; position += kThreads) {
                      const Point at = box.corner() + order.point(min(position, box.area() - 1));
                      list.pixels[position] = at.y * frame_of(inputs.second).x + at.x;
                    }
                    list.clear_weights(length);
                    __syncthreads();
                    if (in_cluster)
                      set_box_weights(job, list, tile.image, query, box, window.clipped(box));
                    add(length);
                  });
  });
  gemm.write(job.gradients.of_first, tile.image, tile);
}

// The tile holds keys, and the list the queries whose windows overlap it.
template <typename T>
__device__ __forceinline__ void gather_second_gradient(const MapGradientsJob<T>& job,
                                                       unsigned block) {
  __shared__ typename QuerySearch<T>::Storage found;
  const LocalInputs<T>& inputs = job.inputs;
  const GradientPlan<T>& plan = job.second_plan;
  const int split = block / plan.channel_chunks % plan.splits;
  const Tile tile = Tile::at(plan.tiles, block / plan.channel_chunks / plan.splits);
  const auto list = WeightedList<T>::of(plan);

  const auto list_query = [&](int position, int pixel, bool is_padding) {
    const int width = frame_of(inputs.first).x;
    const Query<T> query(inputs, tile.image, {pixel / width, pixel % width});
    const Point beyond_the_window{inputs.window(), 0};
    const WindowWeights<T> weights(job, tile.image, query,
                                   is_padding ? beyond_the_window : tile.corner - query.origin());
    list.pixels[position] = pixel;
#pragma unroll
    for (int x = 0; x < kTileWidth; ++x) {
      list.column(position,
                  x) = {{weights.at(0, x), weights.at(1, x), weights.at(2, x), weights.at(3, x)}};
    }
  };

  LocalGradientGemm<T> gemm(inputs.first, tile.image, block % plan.channel_chunks);
  gemm.compute(list, [&](const auto& add) {
    QuerySearch<T> search(inputs, job.bounds, tile, split, plan.splits, found);
    while (const int num_queries = search.next()) {
      for (int first = 0; first < num_queries; first += plan.max_list_length) {
        const int count = min(num_queries - first, plan.max_list_length);
#pragma unroll 1
        for (int position = threadIdx.x; position < list.padded(count); position += kThreads) {
          list_query(position, found.queries[first + min(position, count - 1)], position >= count);
        }
        add(list.padded(count));
      }
    }
  });
  if (plan.splits == 1) return gemm.write(job.gradients.of_second, tile.image, tile);
  gemm.write(job.partial_sums, split * inputs.first.sizes[0] + tile.image, tile);
}

// With w[q, k] the gradient of the dot product of query q and key k:
//
//   grad_first[c, q]  = sum over the keys k in the window of q of w[q, k] * second[c, k]
//   grad_second[c, k] = sum over the queries q whose windows hold k of w[q, k] * first[c, q]
//
// A block owns a tile and a chunk of channels of one gradient. It fills a list with pixels and
// weights, multiplies it (LocalGradientGemm), and repeats until all terms are summed. The obvious
// way to the second gradient is a scatter, with an atomic for every term.
//
// Blocks take very different times, so one launch for both gradients leaves fewer multiprocessors
// idle than two.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    map_gradients_kernel(const MapGradientsJob<T> job) {
  if (blockIdx.x < job.second_blocks) return gather_second_gradient(job, blockIdx.x);
  gather_first_gradient(job, blockIdx.x - job.second_blocks);
}

// The second half of split-K. A thread adds one element's partial sums in a fixed order.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    reduce_splits_kernel(const Compute<T>* __restrict__ partial_sums, int splits, int64_t elements,
                         T* __restrict__ gradient) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= elements) return;
  Compute<T> total = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) total += partial_sums[split * elements + index];
  gradient[index] = narrow<T>(total);
}

}  // namespace encoding_ops::kernels::correlation
