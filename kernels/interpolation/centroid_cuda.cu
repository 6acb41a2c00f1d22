// `separable_conv_flow` on the GPU; centroid.h has the formula. Each tap is read or written once,
// so the kernels only have to keep their accesses coalesced.
//
// A block owns consecutive pixels of one of the two filters. In NCHW a thread owns a pixel. In
// NHWC, where a pixel's taps are adjacent, a sub-warp of 8 lanes owns it if it has more than four
// taps.
#include "kernels/core/gpu/maps.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/tiles.cuh"
#include "kernels/interpolation/centroid.h"

namespace encoding_ops::kernels::interpolation {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 8;

struct CentroidGrid {
  BlockTiles tiles;  // of the frame flattened to one row, with a split for each filter
  IntDivisor width;
  int log2_subwarp_size;

  template <typename Real>
  static CentroidGrid of(const AnyMap<Real>& filter) {
    const Point frame = frame_of(filter);
    const int log2_subwarp_size = filter.stride(1) == 1 && filter.size(1) > 4 ? 3 : 0;
    return {{filter.size(0), {1, frame.y * frame.x}, {1, kThreads >> log2_subwarp_size}, 2},
            IntDivisor(frame.x),
            log2_subwarp_size};
  }

  [[nodiscard]] LaunchShape shape() const {
    return {.blocks = tiles.blocks(), .threads = kThreads};
  }
};

struct CentroidThread {
  int image;
  int axis;
  Point pixel;  // the frame's last, if the thread has none
  bool has_pixel;
  int first_tap;
  int subwarp_size;

  __device__ __forceinline__ explicit CentroidThread(const CentroidGrid& grid) {
    const BlockTile tile = grid.tiles.own();
    const unsigned pixels = grid.tiles.frame().x;
    const unsigned offset = tile.corner.x + (threadIdx.x >> grid.log2_subwarp_size);
    const auto [y, x] = grid.width.divide(min(offset, pixels - 1));
    image = tile.image;
    axis = tile.part;
    pixel = {y, x};
    has_pixel = offset < pixels;
    subwarp_size = 1 << grid.log2_subwarp_size;
    first_tap = threadIdx.x & (subwarp_size - 1);
  }

  template <typename Real>
  [[nodiscard]] __device__ __forceinline__ Real get(const AnyMap<const Real>& map,
                                                    int channel) const {
    Real value = 0;
    map.with_pointer([&](const auto* at) { value = widen(*at); }, image, channel, pixel.y, pixel.x);
    return value;
  }

  template <typename Real>
  __device__ __forceinline__ void set(const AnyMap<Real>& map, int channel, Real value) const {
    map.with_pointer([&]<typename T>(T* at) { *at = narrow<T>(value); }, image, channel, pixel.y,
                     pixel.x);
  }
};

template <typename Real>
__device__ __forceinline__ bool has_centroid(Real sum) {
  return fabs(sum) > 0;
}

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    centroid_kernel(const CentroidGrid grid, const FilterPair<const Real> filters,
                    const AnyMap<Real> output, const AnyMap<Real> moments) {
  const CentroidThread thread(grid);
  const AnyMap<const Real> filter = thread.axis == 0 ? filters.along[0] : filters.along[1];
  const int taps = static_cast<int>(filter.size(1));
  Real moment = 0;
  Real sum = 0;
  const auto add_taps = [&]<typename T>(const T* next) {
    const int64_t step = thread.subwarp_size * filter.stride(1);
    for (int first = thread.first_tap; first < taps;
         first += kLoadsInFlight * thread.subwarp_size) {
      T weights[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, next += step)
        weights[i] = load_or_zero(first + i * thread.subwarp_size < taps, next);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        moment += widen(weights[i]) * static_cast<Real>(first + i * thread.subwarp_size);
        sum += widen(weights[i]);
      }
    }
  };
  filter.with_pointer(add_taps, thread.image, thread.first_tap, thread.pixel.y, thread.pixel.x);
  subwarp_sum(thread.subwarp_size, moment, sum);
  if (!thread.has_pixel || thread.first_tap != 0) return;
  const Real mean = moment / sum;
  const Real centre = static_cast<Real>(taps - 1) / 2;
  thread.set(output, thread.axis, has_centroid(sum) ? mean - centre : Real{kNoCentroid});
  thread.set(moments, 2 * thread.axis, mean);
  thread.set(moments, 2 * thread.axis + 1, sum);
}

// grad_filter[i] = grad_output * (i - mean) / sum, from the saved moments.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    centroid_backward_kernel(const CentroidGrid grid, const AnyMap<const Real> grad_output,
                             const AnyMap<const Real> moments, const FilterPair<Real> gradients) {
  const CentroidThread thread(grid);
  const AnyMap<Real> gradient = thread.axis == 0 ? gradients.along[0] : gradients.along[1];
  if (!thread.has_pixel || !gradient) return;
  const Real saved_mean = thread.get(moments, 2 * thread.axis);
  const Real sum = thread.get(moments, 2 * thread.axis + 1);
  const Real grad = thread.get(grad_output, thread.axis);
  const Real mean = has_centroid(sum) ? saved_mean : 0;
  const Real slope = has_centroid(sum) ? grad / sum : 0;
  const auto write_taps = [&]<typename T>(T* next) {
    const int taps = static_cast<int>(gradient.size(1));
    const int64_t step = thread.subwarp_size * gradient.stride(1);
    for (int tap = thread.first_tap; tap < taps; tap += thread.subwarp_size, next += step)
      *next = narrow<T>(slope * (static_cast<Real>(tap) - mean));
  };
  gradient.with_pointer(write_taps, thread.image, thread.first_tap, thread.pixel.y, thread.pixel.x);
}

}  // namespace

template <typename Real>
void find_centroids(const CudaContext& context, const FilterPair<const Real>& filters,
                    const AnyMap<Real>& output, const AnyMap<Real>& moments) {
  const auto grid = CentroidGrid::of(filters.along[0]);
  launch(context, centroid_kernel<Real>, grid.shape(), grid, filters, output, moments);
}

template <typename Real>
void find_centroids_backward(const CudaContext& context, const AnyMap<const Real>& grad_output,
                             const AnyMap<const Real>& moments, const FilterPair<Real>& gradients) {
  const auto grid = CentroidGrid::of(gradients.along[gradients.along[0] ? 0 : 1]);
  launch(context, centroid_backward_kernel<Real>, grid.shape(), grid, grad_output, moments,
         gradients);
}

#define INSTANTIATE(Real)                                                              \
  template void find_centroids(const CudaContext&, const FilterPair<const Real>&,      \
                               const AnyMap<Real>&, const AnyMap<Real>&);              \
  template void find_centroids_backward(const CudaContext&, const AnyMap<const Real>&, \
                                        const AnyMap<const Real>&, const FilterPair<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
