// The inverse index of a flow, which turns a scatter into a deterministic gather. It lists the
// source pixels that land in each *cell*, in CSR form. A cell is the first corner of a landing, so
// it may be in row or column -1. Each image has one more cell, its last, for its inactive pixels.
//
// The index is built by a stable radix sort of the pixels by cell, so a cell's sources are in pixel
// order. Fixed-point atomics would need no sort, but cannot hold weights that span the range of a
// float.
#pragma once

#include <algorithm>

#include "kernels/interpolation/gpu/landing.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// Covers `images` consecutive images of the batch.
struct InverseIndex {
  int first_image;
  int images;
  Point frame;
  IntDivisor width;
  const int* starts;  // offsets into `pixels`: one for each cell, and the end
  const int* pixels;  // y * width + x of each source, sorted by cell

  [[nodiscard]] ENCODING_HOST_DEVICE int pixels_per_image() const { return frame.y * frame.x; }
  [[nodiscard]] ENCODING_HOST_DEVICE uint32_t cells_per_image() const {
    return (frame.y + 1U) * (frame.x + 1U) + 1;
  }
  // In these two, `image` counts from first_image.
  [[nodiscard]] __device__ uint32_t cell(int image, Point corner) const {
    return static_cast<uint32_t>(image) * cells_per_image() + (corner.y + 1U) * (frame.x + 1U) +
           (corner.x + 1U);
  }
  [[nodiscard]] __device__ uint32_t inactive_cell(int image) const {
    return (image + 1U) * cells_per_image() - 1;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE uint32_t cell_count() const {
    return static_cast<uint32_t>(images) * cells_per_image();
  }

  [[nodiscard]] __device__ __forceinline__ Point point_of(int pixel) const {
    const auto [y, x] = width.divide(pixel);
    return {y, x};
  }
};

// Owns the scratch memory to index some images at a time.
class InverseIndexBuilder {
 public:
  InverseIndexBuilder(const CudaContext& context, int64_t images, Point frame);

  [[nodiscard]] int64_t images_per_sort() const { return images_per_sort_; }
  // The sort's keys and values, which the caller fills.
  [[nodiscard]] uint32_t* cells() const { return cells_[0]; }
  [[nodiscard]] int* pixels() const { return pixels_[0]; }

  // Sorts them, and points `index` to the result.
  void sort(InverseIndex& index);

 private:
  void sort_in_blocks(InverseIndex& index) const;
  void sort_across_blocks(InverseIndex& index);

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
  const int offset = thread.image * index.pixels_per_image() + pixel;
  cells[offset] = landing.is_active ? index.cell(thread.image, landing.corner())
                                    : index.inactive_cell(thread.image);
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
    const PixelTiles tiles(count, frame, 1, 1, 1, kMinFillOtherwise);
    launch(context, write_sort_keys_kernel<Stencil>, tiles.shape(), tiles, stencil, index,
           builder.cells(), builder.pixels());
    builder.sort(index);
    use(index);
  }
}

}  // namespace encoding_ops::kernels::interpolation::gpu
