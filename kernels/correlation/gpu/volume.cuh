// The volume and its gradients, for one part of the patch.
#pragma once

#include "kernels/correlation/gpu/dots.cuh"
#include "kernels/correlation/gpu/gather.cuh"
#include "kernels/correlation/gpu/volume_plan.h"

namespace encoding_ops::kernels::correlation {

struct VolumeShape {
  BlockPlan block;
  TileGrid grid;
  Lattices y;
  Lattices x;
  Point window;
  int channels;
  int mode;
};

// A block's tile. Points count along the lattice: the window of the pixel at point p starts at p.
class VolumeTile {
 public:
  // `displacement` is that of the window's first entry.
  __device__ VolumeTile(const Block& block, const VolumeShape& shape, Point tile,
                        Point displacement)
      : block_(block), shape_(shape), place_(block.tiling().place_of(block.own_pixel())) {
    const Lattices& y = shape.y;
    const Lattices& x = shape.x;
    const Point extent = block.tiling().extent();
    const Point first{y.first_pixel(tile.y, extent.y), x.first_pixel(tile.x, extent.x)};
    has_pixel_ =
        place_.y < y.points_before(y.size, first.y) && place_.x < x.points_before(x.size, first.x);
    pixel_ = has_pixel_ ? first + Point{place_.y * y.spacing, place_.x * x.spacing} : Point{0, 0};

    const Point start = first + displacement;
    const Box frame{y.points_before(0, start.y), x.points_before(0, start.x),
                    y.points_before(y.size, start.y), x.points_before(x.size, start.x)};
    const unsigned top = start.y + frame.top * y.spacing;
    region_ = {Box::at({0, 0}, extent + shape.window - Point{1, 1}).clipped(frame),
               top * x.size + start.x + frame.left * x.spacing, unsigned(y.spacing) * x.size,
               unsigned(x.spacing)};
  }

  // Of own_pixel(), which may be beyond the frame.
  [[nodiscard]] __device__ bool has_pixel() const { return has_pixel_; }
  [[nodiscard]] __device__ Point pixel() const { return pixel_; }
  [[nodiscard]] __device__ int source() const { return pixel_.y * shape_.x.size + pixel_.x; }
  [[nodiscard]] __device__ int source_of(Point entry) const {
    return region_.pixel_at(place_ + entry);
  }
  [[nodiscard]] __device__ Box entries_in_frame() const {
    if (!has_pixel_) return Box::none();
    const Box& box = region_.box;
    return Box::at(box.corner() - place_, {box.height(), box.width()})
        .clipped(Box::at({0, 0}, shape_.window));
  }

  [[nodiscard]] __device__ const Region& region() const { return region_; }
  [[nodiscard]] __device__ Windows windows() const {
    const Tiling& tiling = block_.tiling();
    const auto place_of = [&](int member) { return tiling.place_of(block_.group(), member); };
    return {shape_.window,
            Box::at(place_of(0), tiling.group_extent() + shape_.window - Point{1, 1}),
            place_of(Block::member(0)), place_of(Block::member(1))};
  }

 private:
  const Block& block_;
  const VolumeShape& shape_;
  Point place_;
  Point pixel_;
  bool has_pixel_;
  Region region_;
};

// Result is T, or its compute type for a volume that is summed further.
template <typename T, typename Result>
struct VolumeJob {
  FeatureMap<T> first;
  FeatureMap<T> second;
  Point displacement;
  View<Result, 5> volume;
  Compute<T> scale;
};

template <typename T, typename Result>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    volume_kernel(const VolumeShape shape, const VolumeJob<T, Result> job) {
  using Real = Compute<T>;
  const Block block = Block::of(shape.block);
  const auto place = shape.grid.place_of(blockIdx.x);
  const VolumeTile tile(block, shape, place.tile, job.displacement);
  const Operands<T> operands{Image<T>::of(job.first, place.image),
                             Image<T>::of(job.second, place.image), block.tiling().pixels(),
                             shape.channels, shape.mode};
  tabulate_dots(block, operands, tile.region(), tile.windows(), tile.source());
  if (!tile.has_pixel()) return;

  Result* const results = &job.volume(place.image, 0, 0, tile.pixel().y, tile.pixel().x);
  WindowWalk walk(block, shape.window, job.volume.strides[1], job.volume.strides[2]);
#pragma unroll 4
  for (int left = walk.left(); left > 0; --left, walk.advance()) {
    const Real dot = load_shared<Real>(block.table<Real>(walk.entry, block.own_pixel()));
    results[walk.offset] = narrow<Result>(dot * job.scale);
  }
}

// One of the two gradients. That of the second map is the same gather with the patch mirrored, and
// with each weight read at the neighbour instead of at the pixel. Both are a matter of strides.
template <typename T, typename Weight>
struct GradientJob {
  FeatureMap<T> other;
  Point displacement;
  View<const Weight, 5> weights;
  int64_t first_weight;  // it may lie outside the tensor
  Totals<T> totals;
};

template <typename T, typename Weight>
struct GradientJobs {
  GradientJob<T, Weight> at[2];
  int count;
  Compute<T> scale;
  Pass pass;
};

template <typename T, typename Weight>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    volume_backward_kernel(const VolumeShape shape, const GradientJobs<T, Weight> jobs) {
  using Real = Compute<T>;
  const Block block = Block::of(shape.block);
  // A tile's two jobs run side by side, and one finds the weights in the cache.
  const GradientJob<T, Weight>& job = jobs.at[blockIdx.x & (jobs.count - 1)];
  const auto place = shape.grid.place_of(blockIdx.x >> (jobs.count - 1));
  const VolumeTile tile(block, shape, place.tile, job.displacement);
  const int64_t* const strides = job.weights.strides;
  const auto own_weights = [&] {
    return job.weights.data + job.first_weight + place.image * strides[0] +
           tile.pixel().y * strides[3] + tile.pixel().x * strides[4];
  };

  constexpr int kLoadsInFlight = 21;
  const Box in_frame = tile.entries_in_frame();
  for (WindowWalk walk(block, shape.window, strides[1], strides[2]); walk.left() > 0;) {
    const int first = walk.entry;
    const int count = walk.left();
    Weight weights[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, walk.advance()) {
      weights[i] = i < count && in_frame.contains(walk.at) ? own_weights()[walk.offset] : Weight{};
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (i < count) store_shared(block.table<Real>(first + i, block.own_pixel()), widen(weights[i]));
    }
  }
  const Windows windows = tile.windows();
  const WarpList list = windows.list(block, tile.region(), 0);
  __syncthreads();

  const int pixels[] = {block.pixel_of(Block::member(0)), block.pixel_of(Block::member(1))};
  const auto weights = [&](int strip, int half) {
    const Entries entries = windows.entries(list.lane_position(strip), half);
    const auto weight = [&](int i) {
      return entries.inside[i]
                 ? load_shared<Real>(block.table<Real>(entries.first + i, pixels[half]))
                 : Real{0};
    };
    return WeightPair<Real>{weight(0), weight(1)};
  };
  const auto other = Image<T>::of(job.other, place.image);
  const auto exact = [&](int channel) {
    return sum_over<Real>(tile.entries_in_frame(), [&](Point entry) {
      return widen(own_weights()[entry.y * strides[1] + entry.x * strides[2]]) *
             other.at(tile.source_of(entry), channel);
    });
  };
  const int64_t plane = int64_t{shape.y.size} * shape.x.size;
  const int64_t index = place.image * shape.channels * plane + tile.source();
  gather<T, Weight>(block, {other, other, 0, shape.channels, shape.mode}, list,
                    tile.region().slots(), weights, exact,
                    {job.totals, tile.has_pixel() ? index : -1, plane, jobs.scale, jobs.pass});
}

}  // namespace encoding_ops::kernels::correlation
