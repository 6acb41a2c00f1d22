// Builds the index of gpu/inverse_index.cuh. It is a separate source so that CUB's radix sort is
// compiled once.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/interpolation/gpu/band_sort.cuh"
#include "kernels/interpolation/gpu/inverse_index.cuh"

namespace encoding_ops::kernels::interpolation::gpu {
namespace {

// This many cells fill the GPU, so sorting more images at once would only cost memory. A larger
// image is sorted alone.
constexpr int64_t kMaxCellsPerSort = int64_t{1} << 23;
constexpr int kThreads = 256;
constexpr int kCellsPerThread = 4;

// The first index in [low, high) whose key is not below `key`, or `high`.
__device__ __forceinline__ int lower_bound(const uint32_t* keys, int low, int high, uint32_t key) {
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (keys[middle] < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A thread finds the starts of four cells: the first by binary search among its image's pixels, and
// each other by exponential search from the one before. With a thread for each source instead, one
// thread might have to write the starts of any number of empty cells.
__global__ void find_starts_kernel(const InverseIndex index, const uint32_t* sorted_cells,
                                   int4* starts) {
  const int64_t number = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (number * kCellsPerThread > index.cell_count()) return;
  const auto cell = static_cast<uint32_t>(number * kCellsPerThread);
  const int image = min(static_cast<int>(cell / index.cells_per_image()), index.images - 1);
  const int first = image * index.pixels_per_image();
  const unsigned count = index.images * index.pixels_per_image();
  int found[kCellsPerThread] = {
      lower_bound(sorted_cells, first, first + index.pixels_per_image(), cell)};
#pragma unroll
  for (int i = 1; i < kCellsPerThread; ++i) {
    unsigned low = found[i - 1];
    unsigned high = low;
    for (unsigned step = 1; high < count && sorted_cells[high] < cell + i; step *= 2) {
      low = high + 1;
      high = min(high + step, count);
    }
    found[i] = lower_bound(sorted_cells, static_cast<int>(low), static_cast<int>(high), cell + i);
  }
  starts[number] = {found[0], found[1], found[2], found[3]};
}

}  // namespace

InverseIndexBuilder::InverseIndexBuilder(const CudaContext& context, int64_t images, Point frame)
    : context_(context) {
  const int64_t cells = (frame.y + int64_t{1}) * (frame.x + 1) + 1;
  images_per_sort_ = clamp(kMaxCellsPerSort / cells, 1, images);
  // One allocation, because a small problem's time is the host's.
  const int64_t pixels = round_up(images_per_sort_ * frame.y * frame.x, kWarpSize);
  int* const words =
      context.scratch<int>(4 * pixels + round_up(images_per_sort_ * cells + 1, kCellsPerThread));
  for (int i = 0; i < 2; ++i) {
    cells_[i] = reinterpret_cast<uint32_t*>(words + 2 * i * pixels);
    pixels_[i] = words + (2 * i + 1) * pixels;
  }
  starts_ = words + 4 * pixels;
}

SortKeys InverseIndexBuilder::keys(const InverseIndex& index) const {
  return {index, cells_[0], suits_band_sort(index) ? nullptr : pixels_[0]};
}

void InverseIndexBuilder::sort(InverseIndex& index) {
  index.starts = starts_;
  if (!suits_band_sort(index)) return radix_sort(index);
  band_sort(context_, index, cells_[0], starts_, pixels_[0]);
  index.pixels = pixels_[0];
}

void InverseIndexBuilder::radix_sort(InverseIndex& index) {
  const int count = index.images * index.pixels_per_image();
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
         LaunchShape{.blocks = index.cell_count() / (kThreads * kCellsPerThread) + 1,
                     .threads = kThreads},
         index, cells.Current(), reinterpret_cast<int4*>(starts_));
  index.pixels = pixels.Current();
}

}  // namespace encoding_ops::kernels::interpolation::gpu
