// The inverse index of a flow, which turns a scatter into a deterministic gather. It lists the
// source pixels that land in each *cell*, in CSR form. A cell is the first corner of a landing, so
// it may be in row or column -1.
//
// The index is built by a stable radix sort of the pixels by cell, so a cell's sources are in pixel
// order. Fixed-point atomics would need no sort, but cannot hold weights that span the range of a
// float.
#pragma once

#include <algorithm>

#include "kernels/interpolation/gpu/landing.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// Includes `last`.
struct Rectangle {
  Point first;
  Point last;
};

// Covers `images` consecutive images of the batch.
struct InverseIndex {
  int first_image;
  int images;
  Point frame;
  IntDivisor width;
  const int* starts;  // offsets into `pixels`: one for each cell, and the end
  const int* pixels;  // y * width + x of each source, sorted by cell

  [[nodiscard]] ENCODING_HOST_DEVICE uint32_t cells_per_image() const {
    return (frame.y + 1U) * (frame.x + 1U);
  }
  // Here and in gather(), `image` counts from first_image.
  [[nodiscard]] __device__ uint32_t cell(int image, Point corner) const {
    return static_cast<uint32_t>(image) * cells_per_image() + (corner.y + 1U) * (frame.x + 1U) +
           (corner.x + 1U);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE uint32_t cell_count() const {
    return static_cast<uint32_t>(images) * cells_per_image();
  }

  // Calls add(sums, target, source pixel) for the sources that land in `cells`. All lanes of a warp
  // call this together, for one image.
  //
  // The sources of one row of cells are one range of `pixels`. A lane sums a short range alone. The
  // whole warp sums each long one, or its 31 other lanes would wait idle.
  template <typename Real, int kCount, typename Add>
  __device__ __forceinline__ void gather(int image, Point target, bool has_target, Rectangle cells,
                                         Real (&sums)[kCount], const Add& add) const {
    const Point first{max(cells.first.y, -1), max(cells.first.x, -1)};
    const Point last{min(cells.last.y, frame.y - 1), min(cells.last.x, frame.x - 1)};
    const auto add_range = [&](Real(&to)[kCount], Point at, unsigned begin, unsigned end,
                               int step) {
#pragma unroll 1
      for (unsigned source = begin; source < end; source += step) {
        const auto [y, x] = width.divide(pixels[source]);
        add(to, at, Point{y, x});
      }
    };
#pragma unroll 1
    for (int row = first.y; warp_ballot(has_target && row <= last.y) != 0; ++row) {
      const bool has_cells = has_target && row <= last.y && first.x <= last.x;
      const unsigned begin = has_cells ? starts[cell(image, {row, first.x})] : 0;
      const unsigned end = has_cells ? starts[cell(image, {row, last.x}) + 1] : 0;
      const bool is_long = end - begin > 2 * kWarpSize;
      if (!is_long) add_range(sums, target, begin, end, 1);
      for (unsigned pending = warp_ballot(is_long); pending != 0; pending &= pending - 1) {
        const int owner = __ffs(static_cast<int>(pending)) - 1;
        const auto from_owner = [owner](auto value) {
          return __shfl_sync(kAllLanes, value, owner);
        };
        // Sum in chunks, because the rounding error of one long float sum grows with its length.
        constexpr unsigned kChunk = 2048 * kWarpSize;
        const unsigned range_end = from_owner(end);
#pragma unroll 1
        for (unsigned chunk = from_owner(begin); chunk < range_end; chunk += kChunk) {
          Real partial_sums[kCount] = {};
          add_range(partial_sums, {from_owner(target.y), from_owner(target.x)},
                    chunk + lane_index(), min(chunk + kChunk, range_end), kWarpSize);
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            const Real total = sum_lanes<1, kWarpSize>(partial_sums[i]);
            if (lane_index() == owner) sums[i] += total;
          }
        }
      }
    }
  }
};

// Owns the scratch memory to index some images at a time.
class InverseIndexBuilder {
 public:
  InverseIndexBuilder(const CudaContext& context, int64_t images, Point frame);

  [[nodiscard]] int64_t images_per_sort() const { return images_per_sort_; }
  // The sort's keys and values, which the caller fills. An inactive pixel's key is the number of
  // cells, so it sorts last.
  [[nodiscard]] uint32_t* cells() const { return cells_[0]; }
  [[nodiscard]] int* pixels() const { return pixels_[0]; }

  // Sorts them, and points `index` to the result.
  void sort(InverseIndex& index);

 private:
  const CudaContext& context_;
  int64_t images_per_sort_;
  uint32_t* cells_[2];
  int* pixels_[2];
  int* starts_;
  void* workspace_ = nullptr;
  size_t workspace_bytes_ = 0;
};

template <typename Stencil>
__global__ void __launch_bounds__(kTileThreads)
    write_sort_keys_kernel(const PixelTiles tiles, const Stencil stencil, const InverseIndex index,
                           uint32_t* cells, int* pixels) {
  const TileThread thread = tiles.own();
  if (!thread.has_pixel) return;
  const auto motion = stencil.flow.load(index.first_image + thread.image, thread.pixel);
  const auto landing = stencil.land(thread.pixel, motion, true);
  const int pixel = thread.pixel.y * index.frame.x + thread.pixel.x;
  const int offset = thread.image * index.frame.y * index.frame.x + pixel;
  cells[offset] =
      landing.is_active ? index.cell(thread.image, landing.corner()) : index.cell_count();
  pixels[offset] = pixel;
}

// Calls use(index) for each group of images that is sorted together. Of `stencil`, it needs only
// `flow` and land().
template <typename Stencil, typename Use>
void with_inverse_index(const CudaContext& context, const Stencil& stencil, int64_t images,
                        Point frame, const Use& use) {
  InverseIndexBuilder builder(context, images, frame);
  for (int64_t first = 0; first < images; first += builder.images_per_sort()) {
    const int64_t count = std::min(builder.images_per_sort(), images - first);
    InverseIndex index{static_cast<int>(first),
                       static_cast<int>(count),
                       frame,
                       IntDivisor(frame.x),
                       nullptr,
                       nullptr};
    const PixelTiles tiles(count, frame, 1, 1);
    launch(context, write_sort_keys_kernel<Stencil>, tiles.shape(), tiles, stencil, index,
           builder.cells(), builder.pixels());
    builder.sort(index);
    use(index);
  }
}

}  // namespace encoding_ops::kernels::interpolation::gpu
