// The kernels of local_correlation that tile the first map.
#pragma once

#include "kernels/correlation/gpu/dots.cuh"
#include "kernels/correlation/gpu/gather.cuh"
#include "kernels/correlation/gpu/passes.cuh"
#include "kernels/correlation/local.h"

namespace encoding_ops::kernels::correlation {

// The pixels and channels of one block.
class LookupTile {
 public:
  __device__ LookupTile(const Block& block, const LookupPlan& plan, Point frame)
      : block_(block), frame_(frame) {
    const unsigned tile = blockIdx.x / plan.ranges.count;
    const auto place = plan.grid.place_of(tile);
    image = place.image;
    corner = {place.tile.y << block.tiling().log2_height, place.tile.x << block.tiling().log2_width};
    first_channel = (blockIdx.x - tile * plan.ranges.count) * plan.ranges.length;
    channels = min(plan.ranges.length, plan.ranges.channels - first_channel);
  }

  // Either may be beyond the frame.
  [[nodiscard]] __device__ Point own() const {
    return corner + block_.tiling().place_of(block_.own_pixel());
  }
  [[nodiscard]] __device__ Point member(int number) const {
    return corner + block_.tiling().place_of(block_.group(), number);
  }

  [[nodiscard]] __device__ bool has(Point pixel) const {
    return pixel.y < frame_.y && pixel.x < frame_.x;
  }
  [[nodiscard]] __device__ int source(Point pixel) const {
    return has(pixel) ? pixel.y * frame_.x + pixel.x : 0;
  }

  template <typename T>
  [[nodiscard]] __device__ Destination<T> destination(const Totals<T>& totals, int all_channels,
                                                      bool takes_part, Pass pass) const {
    const int64_t plane = frame_.y * frame_.x;
    const int64_t index = (image * all_channels + first_channel) * plane + source(own());
    return {totals, takes_part ? index : -1, plane, 1, pass};
  }

  int64_t image;
  Point corner;
  int first_channel;
  int channels;

 private:
  const Block& block_;
  Point frame_;
};

template <typename T>
__device__ Lookup<Compute<T>> lookup_at(const LocalInputs<T>& inputs, const LookupTile& tile,
                                        Point pixel) {
  return tile.has(pixel) ? inputs.lookup(tile.image, pixel.y, pixel.x) : Lookup<Compute<T>>{};
}

template <typename Real>
__device__ Point origin_of(const Lookup<Real>& lookup) {
  return {lookup.y.cell, lookup.x.cell};
}

// Calls serve(passes, first entry, extent) for each pass over each part of the windows. Parts share
// `overlap` rows and columns.
template <typename T, typename Serve>
__device__ __forceinline__ void for_each_pass(const Block& block, const LookupPlan& plan,
                                              const LocalInputs<T>& inputs, const LookupTile& tile,
                                              int overlap, const Serve& serve) {
  const int window = inputs.window();
  for (Point start{0, 0}; start.y + overlap < window;) {
    const Point member = tile.member(lane_index() % kGroupPixels);
    const Point extent{min(plan.part, window - start.y), min(plan.part, window - start.x)};
    Passes passes(block, plan.box_side, frame_of(inputs.second), extent,
                  origin_of(lookup_at(inputs, tile, member)) + start, tile.has(member));
    while (passes.next()) serve(passes, start, extent);
    start.x += plan.part - overlap;
    if (start.x + overlap >= window) start = {start.y + plan.part - overlap, 0};
  }
}

// Calls use(lookup, i, j, blended) for this thread's share of its pixel's outputs.
template <typename T, typename Use>
__device__ __forceinline__ void for_each_output(const Block& block, const LookupPlan& plan,
                                                const LocalInputs<T>& inputs, int mode,
                                                const LookupTile& tile, const Use& use) {
  using Real = Compute<T>;
  const Operands<T> operands{Image<T>::of(inputs.first, tile.image),
                             Image<T>::of(inputs.second, tile.image), block.tiling().pixels(),
                             plan.ranges.channels, mode};
  for_each_pass(block, plan, inputs, tile, 1, [&](const Passes& passes, Point start, Point extent) {
    tabulate_dots(block, operands, passes.region(), passes.windows(), tile.source(tile.own()));
    if (!passes.serves_own_pixel()) return;
    const auto lookup = lookup_at(inputs, tile, tile.own());
    const auto dot = [&](int row, int column) {
      return load_shared<Real>(block.table<Real>(row * extent.x + column, block.own_pixel()));
    };
    // The walk's rows are the horizontal offsets.
    WindowWalk walk(block, {extent.x - 1, extent.y - 1}, inputs.diameter(), 1);
    const int first = start.x * inputs.diameter() + start.y;
#pragma unroll 4
    for (int left = walk.left(); left > 0; --left, walk.advance()) {
      use(first + static_cast<int>(walk.offset), lookup, walk.at.y, walk.at.x, dot);
    }
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    lookup_kernel(const LookupPlan plan, const LocalInputs<T> inputs, int mode,
                  const View<T, 4> output) {
  const Block block = Block::of(plan.block);
  const LookupTile tile(block, plan, frame_of(inputs.first));
  for_each_output(block, plan, inputs, mode, tile,
                  [&](int number, const auto& lookup, int i, int j, const auto& dot) {
                    output(tile.image, number, tile.own().y, tile.own().x) =
                        narrow<T>(lookup.blend(i, j, dot));
                  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    coords_gradient_kernel(const LookupPlan plan, const LocalInputs<T> inputs, int mode,
                           const LocalGradients<T> gradients) {
  using Real = Compute<T>;
  const Block block = Block::of(plan.block);
  const LookupTile tile(block, plan, frame_of(inputs.first));
  const Point own = tile.own();
  Real sums[2] = {};
  for_each_output(block, plan, inputs, mode, tile,
                  [&](int number, const auto& lookup, int i, int j, const auto& dot) {
                    const Real grad = widen(gradients.of_output(tile.image, number, own.y, own.x));
                    sums[0] += grad * lookup.slope_x(i, j, dot);
                    sums[1] += grad * lookup.slope_y(i, j, dot);
                  });

  // The lists are no longer needed, and have room for the team's sums.
  static_assert(2 * kThreads * sizeof(Real) <= SharedLayout::kSources);
  const auto sum_of = [&](int axis, int thread) {
    return block.shared + (axis * kThreads + thread) * sizeof(Real);
  };
  for (int axis = 0; axis < 2; ++axis) store_shared(sum_of(axis, threadIdx.x), sums[axis]);
  __syncthreads();
  const int axis = block.team_rank();
  if (axis >= 2 || !tile.has(own)) return;
  Real total = 0;
  for (int thread = block.own_pixel(); thread < kThreads; thread += block.tiling().pixels()) {
    total += load_shared<Real>(sum_of(axis, thread));
  }
  gradients.of_coords.set(total, tile.image, axis, own.y, own.x);
}

// `weights` has the gradient of each dot product, window by window.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    first_gradient_kernel(const LookupPlan plan, const LocalInputs<T> inputs, int mode,
                          const Compute<T>* __restrict__ weights, const Totals<T> totals) {
  using Real = Compute<T>;
  const Block block = Block::of(plan.block);
  const LookupTile tile(block, plan, frame_of(inputs.first));
  const auto second = Image<T>::of(inputs.second, tile.image, tile.first_channel);
  const int window = inputs.window();

  for_each_pass(block, plan, inputs, tile, 0, [&](const Passes& passes, Point start, Point extent) {
    const auto weights_of = [&](Point pixel) {
      const int64_t number = tile.image * pixels_of(inputs.first) + tile.source(pixel);
      return weights + (number * window + start.y) * window + start.x;
    };
    const Region region = passes.region();
    const Windows windows = passes.windows();
    const WarpList list = windows.list(block, region, 0);
    const Real* const of_members[] = {weights_of(tile.member(Block::member(0))),
                                      weights_of(tile.member(Block::member(1)))};
    const auto lane_weights = [&](int strip, int half) {
      const Entries entries = windows.entries(list.lane_position(strip), half, window);
      const Real* const pair = of_members[half] + entries.first;
      return WeightPair<Real>{entries.inside[0] ? pair[0] : 0, entries.inside[1] ? pair[1] : 0};
    };
    const auto exact = [&](int channel) {
      const Point frame = frame_of(inputs.second);
      const Point origin = origin_of(lookup_at(inputs, tile, tile.own())) + start;
      const Box box = Box::at(origin, extent).clipped(Box::at({0, 0}, frame));
      return sum_over<Real>(box, [&](Point at) {
        return weights_of(tile.own())[(at.y - origin.y) * window + at.x - origin.x] *
               second.at(at.y * frame.x + at.x, channel);
      });
    };
    const Point end = start + extent;
    const Pass pass{start.y == 0 && start.x == 0, end.y == window && end.x == window};
    gather<T, Real>(
        block, {second, second, 0, tile.channels, mode}, list, region.slots(), lane_weights, exact,
        tile.destination(totals, plan.ranges.channels, passes.serves_own_pixel(), pass));
  });
}

}  // namespace encoding_ops::kernels::correlation
