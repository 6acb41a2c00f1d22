// Builds the index of gpu/inverse_index.cuh. It is a separate source so that CUB's radix sort is
// compiled once.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/interpolation/gpu/inverse_index.cuh"

namespace encoding_ops::kernels::interpolation::gpu {
namespace {

// This many cells fill the GPU, so sorting more images at once would only cost memory. A larger
// image is sorted alone.
constexpr int64_t kMaxCellsPerSort = int64_t{1} << 23;
constexpr int kThreads = 256;

// A thread finds one cell's start by binary search. With a thread for each source instead, one
// thread might have to write the starts of any number of empty cells.
__global__ void find_starts_kernel(const uint32_t* sorted_cells, int count, uint32_t cell_count,
                                   int* starts) {
  const int64_t cell = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (cell > cell_count) return;
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (sorted_cells[middle] < cell) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts[cell] = low;
}

}  // namespace

InverseIndexBuilder::InverseIndexBuilder(const CudaContext& context, int64_t images, Point frame)
    : context_(context) {
  const int64_t cells = (frame.y + int64_t{1}) * (frame.x + 1);
  images_per_sort_ = clamp(kMaxCellsPerSort / cells, 1, images);
  const int64_t pixels = images_per_sort_ * frame.y * frame.x;
  for (uint32_t*& buffer : cells_) buffer = context.scratch<uint32_t>(pixels);
  for (int*& buffer : pixels_) buffer = context.scratch<int>(pixels);
  starts_ = context.scratch<int>(images_per_sort_ * cells + 1);
}

void InverseIndexBuilder::sort(InverseIndex& index) {
  const int count = index.images * index.frame.y * index.frame.x;
  cub::DoubleBuffer<uint32_t> cells(cells_[0], cells_[1]);
  cub::DoubleBuffer<int> pixels(pixels_[0], pixels_[1]);
  size_t bytes = 0;
  const auto sort_in = [&](void* workspace) {
    check_cuda(context_,
               cub::DeviceRadixSort::SortPairs(workspace, bytes, cells, pixels, count, 0,
                                               std::bit_width(index.cell_count()), context_.stream),
               "sort the pixels");
  };
  sort_in(nullptr);  // only sets `bytes`
  if (bytes > workspace_bytes_) {
    workspace_ = context_.allocate(bytes);
    workspace_bytes_ = bytes;
  }
  sort_in(workspace_);
  launch(context_, find_starts_kernel,
         LaunchShape{.blocks = index.cell_count() / kThreads + 1, .threads = kThreads},
         cells.Current(), count, index.cell_count(), starts_);
  index.starts = starts_;
  index.pixels = pixels.Current();
}

}  // namespace encoding_ops::kernels::interpolation::gpu
