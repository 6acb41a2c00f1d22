// The inverse index of a flow, which turns a scatter into a deterministic gather. It lists the
// source pixels that land in each *cell*, in CSR form. A cell is the first corner of a landing, so
// it may be in row or column -1. Each image has one more cell, its last, for its inactive pixels.
//
// The index is built by a stable sort of the pixels by cell, so a cell's sources are in pixel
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
  const int* starts = nullptr;  // offsets into `pixels`: one for each cell, and the end
  const int* pixels = nullptr;  // y * width + x of each active source, sorted by cell

  InverseIndex(int64_t first_image, int64_t images, Point frame)
      : first_image(static_cast<int>(first_image)),
        images(static_cast<int>(images)),
        frame(frame),
        width(frame.x) {}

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

// The sort's input, with an element for each pixel of `index`. Either array may be absent.
struct SortKeys {
  InverseIndex index;
  uint32_t* cells = nullptr;
  int* pixels = nullptr;

  // `image` counts from index.first_image.
  template <typename Real>
  __device__ __forceinline__ void write(int image, Point at, const Landing<Real>& landing) const {
    const int pixel = at.y * index.frame.x + at.x;
    const int offset = image * index.pixels_per_image() + pixel;
    if (cells != nullptr)
      cells[offset] =
          landing.is_active ? index.cell(image, landing.corner()) : index.inactive_cell(image);
    if (pixels != nullptr) pixels[offset] = pixel;
  }
};

// Owns the scratch memory to index some images at a time.
class InverseIndexBuilder {
 public:
  InverseIndexBuilder(const CudaContext& context, int64_t images, Point frame);

  [[nodiscard]] int64_t images_per_sort() const { return images_per_sort_; }
  // For the caller to fill.
  [[nodiscard]] SortKeys keys(const InverseIndex& index) const;
  // Sorts them, and points `index` to the result.
  void sort(InverseIndex& index);

 private:
  void radix_sort(InverseIndex& index);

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
    write_sort_keys_kernel(const PixelTiles tiles, const Stencil stencil, const SortKeys keys) {
  const TileThread thread = tiles.own();
  if (!thread.has_pixel) return;
  const auto motion = stencil.flow.load(keys.index.first_image + thread.image, thread.pixel);
  keys.write(thread.image, thread.pixel, stencil.land(thread.pixel, motion, true));
}

// Of `stencil`, this needs only `flow` and land().
template <typename Stencil>
void write_sort_keys(const CudaContext& context, const Stencil& stencil, const SortKeys& keys) {
  const PixelTiles tiles(keys.index.images, keys.index.frame, 1, 1, 1, kMinFillOtherwise);
  launch(context, write_sort_keys_kernel<Stencil>, tiles.shape(), tiles, stencil, keys);
}

// Calls write(sort keys) and then use(index), for each group of images that is sorted together.
template <typename Write, typename Use>
void with_inverse_index(const CudaContext& context, int64_t images, Point frame, const Write& write,
                        const Use& use) {
  InverseIndexBuilder builder(context, images, frame);
  for (int64_t first = 0; first < images; first += builder.images_per_sort()) {
    InverseIndex index(first, std::min(builder.images_per_sort(), images - first), frame);
    write(builder.keys(index));
    builder.sort(index);
    use(index);
  }
}

template <typename Stencil, typename Use>
void with_inverse_index(const CudaContext& context, const Stencil& stencil, const Use& use) {
  with_inverse_index(
      context, stencil.flow.map.size(0), stencil.flow.frame(),
      [&](const SortKeys& keys) { write_sort_keys(context, stencil, keys); }, use);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
