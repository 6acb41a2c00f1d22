// The gradients of local_correlation's maps. Each is a weighted sum over the other map.
#pragma once

#include "kernels/correlation/gpu/local/sums.cuh"
#include "kernels/correlation/gpu/local/visitors.cuh"

namespace encoding_ops::kernels::correlation {

template <typename T>
struct SumsJob {
  LocalInputs<T> inputs;  // a map that is summed is packed
  LocalGradients<T> gradients;
  SumsPlan<T> first_plan;
  SumsPlan<T> second_plan;
  unsigned second_blocks;
  Survey survey;
  // With several shares it takes the place of the second gradient, with an image for each.
  View<Compute<T>, 4> partial_sums;
};

// The gradients of a looker's dot products, for a tile's worth of its window from entry `first`
// on. They are 0 outside the window.
template <typename T>
class WindowWeights {
  using Real = Compute<T>;

 public:
  __device__ __forceinline__ WindowWeights(const SumsJob<T>& job, int64_t image,
                                           const Looker<T>& looker, Point first)
      : lookup_(looker.lookup) {
    const int diameter = job.inputs.diameter();
    const auto is_output = [&](int offset) { return unsigned(offset) < unsigned(diameter); };
    const Point start = first - Point{1, 1};
    const int64_t stride = job.gradients.of_output.strides[1];
    const T* column = &job.gradients.of_output(image, int64_t{start.x} * diameter + start.y,
                                               looker.pixel.y, looker.pixel.x);
#pragma unroll
    for (int i = 0; i <= kTileWidth; ++i, column += diameter * stride) {
#pragma unroll
      for (int j = 0; j <= kTileHeight; ++j) {
        grads_[i][j] = widen(
            load_or_zero(is_output(start.x + i) && is_output(start.y + j), column + j * stride));
      }
    }
  }

  // Both must be known at compile time.
  [[nodiscard]] __device__ __forceinline__ Real at(int row, int column) const {
    return lookup_.grad_of_dot(row + 1, column + 1, [&](int i, int j) { return grads_[i][j]; });
  }

 private:
  const Lookup<Real>& lookup_;
  Real grads_[kTileWidth + 1][kTileHeight + 1];
};

// The list is `box`. Sets the weights of this lane's member for the pixels `seen`, which the warps
// divide.
template <typename T>
__device__ __forceinline__ void weigh_box(const SumsJob<T>& job, const WeightedList<T>& list,
                                          int64_t image, const Looker<T>& looker, const Box& box,
                                          const Box& seen) {
  if (seen.is_empty()) return;
  // Aligned with the window, so that the lanes read the same planes.
  const Point skipped = seen.corner() - looker.origin();
  const Point start = seen.corner() - Point{skipped.y % kTileHeight, skipped.x % kTileWidth};
  const RowMajor order((seen.right - start.x + kTileWidth - 1) / kTileWidth);
#pragma unroll 1
  for (int index = warp_index();; index += kWarps) {
    const Point place = order.point(index);
    const Point corner = start + Point{place.y * kTileHeight, place.x * kTileWidth};
    if (corner.y >= seen.bottom) return;
    const WindowWeights<T> weights(job, image, looker, corner - looker.origin());
#pragma unroll
    for (int row = 0; row < kTileHeight; ++row) {
      const Point first = corner + Point{row, 0} - box.corner();
      Compute<T>* const to = &list.weight(first.y * box.width() + first.x, lane_index());
#pragma unroll
      for (int column = 0; column < kTileWidth; ++column) {
        const Compute<T> weight = weights.at(row, column);
        if (seen.contains(corner + Point{row, column})) to[column * list.kPitch] = weight;
      }
    }
  }
}

template <typename T>
__device__ __forceinline__ void sum_first_gradient(const SumsJob<T>& job, unsigned block) {
  const LocalInputs<T>& inputs = job.inputs;
  const SumsPlan<T>& plan = job.first_plan;
  const Tile tile = Tile::at(plan.tiles, block / plan.ranges);
  const Looker<T> looker(inputs, tile.image, tile.member(lane_index()));
  const auto list = WeightedList<T>::of(plan);
  TileSums<T> sums(inputs.second, tile.image, block % plan.ranges);
  sums.compute(list, [&](const auto& add) {
    const Box window = looker.sees(inputs);
    cover(window, inputs.window(), plan.longest_list, [&](const Box& box, bool serves) {
      const int length = list.padded(box.area());
      const RowMajor order(box.width());
      for (int position = threadIdx.x; position < length; position += kThreads) {
        const Point at = box.corner() + order.point(min(position, box.area() - 1));
        list.pixels[position] = at.y * frame_of(inputs.second).x + at.x;
      }
      list.clear_weights(length);
      __syncthreads();
      if (serves) weigh_box(job, list, tile.image, looker, box, window.clipped(box));
      add(length);
    });
  });
  sums.write(job.gradients.of_first, tile.image, tile);
}

template <typename T>
__device__ __forceinline__ void sum_second_gradient(const SumsJob<T>& job, unsigned block) {
  __shared__ typename VisitorSearch<T>::Storage found;
  const LocalInputs<T>& inputs = job.inputs;
  const SumsPlan<T>& plan = job.second_plan;
  const int share = block / plan.ranges % plan.shares;
  const Tile tile = Tile::at(plan.tiles, block / plan.ranges / plan.shares);
  const auto list = WeightedList<T>::of(plan);

  const auto list_visitor = [&](int position, int pixel, bool is_padding) {
    const int width = frame_of(inputs.first).x;
    const Looker<T> looker(inputs, tile.image, {pixel / width, pixel % width});
    const Point beyond_the_window{inputs.window(), 0};
    const WindowWeights<T> weights(job, tile.image, looker,
                                   is_padding ? beyond_the_window : tile.corner - looker.origin());
    list.pixels[position] = pixel;
#pragma unroll
    for (int x = 0; x < kTileWidth; ++x) {
      list.column(position,
                  x) = {{weights.at(0, x), weights.at(1, x), weights.at(2, x), weights.at(3, x)}};
    }
  };

  TileSums<T> sums(inputs.first, tile.image, block % plan.ranges);
  sums.compute(list, [&](const auto& add) {
    VisitorSearch<T> search(inputs, job.survey, tile, share, plan.shares, found);
    while (const int visitors = search.next()) {
      for (int first = 0; first < visitors; first += plan.longest_list) {
        const int count = min(visitors - first, plan.longest_list);
#pragma unroll 1
        for (int position = threadIdx.x; position < list.padded(count); position += kThreads) {
          list_visitor(position, found.visitors[first + min(position, count - 1)],
                       position >= count);
        }
        add(list.padded(count));
      }
    }
  });
  if (plan.shares == 1) return sums.write(job.gradients.of_second, tile.image, tile);
  sums.write(job.partial_sums, share * inputs.first.sizes[0] + tile.image, tile);
}

// The blocks differ in their work, so in one launch they leave fewer multiprocessors idle.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    map_gradients_kernel(const SumsJob<T> job) {
  if (blockIdx.x < job.second_blocks) return sum_second_gradient(job, blockIdx.x);
  sum_first_gradient(job, blockIdx.x - job.second_blocks);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    add_shares_kernel(const Compute<T>* __restrict__ partial_sums, int shares, int64_t elements,
                      T* __restrict__ gradient) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= elements) return;
  Compute<T> total = 0;
#pragma unroll 8
  for (int share = 0; share < shares; ++share) total += partial_sums[share * elements + index];
  gradient[index] = narrow<T>(total);
}

}  // namespace encoding_ops::kernels::correlation
