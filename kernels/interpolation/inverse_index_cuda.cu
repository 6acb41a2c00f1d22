// Builds the index of gpu/inverse_index.cuh. It is a separate source so that CUB's radix sort is
// compiled once.
#include <bit>
#include <cub/block/block_radix_sort.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/interpolation/gpu/inverse_index.cuh"

namespace encoding_ops::kernels::interpolation::gpu {
namespace {

// This many cells fill the GPU, so sorting more images at once would only cost memory. A larger
// image is sorted alone.
constexpr int64_t kMaxCellsPerSort = int64_t{1} << 23;
constexpr int kThreads = 256;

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

// A thread finds one cell's start by binary search among its image's pixels. With a thread for each
// source instead, one thread might have to write the starts of any number of empty cells.
__global__ void find_starts_kernel(const InverseIndex index, const uint32_t* sorted_cells,
                                   int* starts) {
  const int64_t number = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (number > index.cell_count()) return;
  const auto cell = static_cast<uint32_t>(number);
  const int image = min(static_cast<int>(cell / index.cells_per_image()), index.images - 1);
  const int first = image * index.pixels_per_image();
  starts[cell] = lower_bound(sorted_cells, first, first + index.pixels_per_image(), cell);
}

constexpr int kSortThreads = 512;
constexpr int kLog2BlockPixels = 13;
constexpr int kBlockPixels = 1 << kLog2BlockPixels;

// The whole index of small images in one launch, where the device-wide sort takes about ten. A
// block sorts as many whole images as it can hold, in shared memory. A key is a cell, counted from
// the block's first, above the pixel's position in the block.
__global__ void __launch_bounds__(kSortThreads)
    sort_images_kernel(const InverseIndex index, const IntDivisor pixels_per_image,
                       int images_per_block, const uint32_t* cells, int* pixels, int* starts) {
  constexpr int kKeysPerThread = kBlockPixels / kSortThreads;
  using Sort = cub::BlockRadixSort<uint32_t, kSortThreads, kKeysPerThread>;
  __shared__ union {
    Sort::TempStorage sort;
    uint32_t sorted[kBlockPixels];
  } shared;
  const int first_image = static_cast<int>(blockIdx.x) * images_per_block;
  const int images = min(images_per_block, index.images - first_image);
  const int first = first_image * pixels_per_image.divisor();
  const int count = images * pixels_per_image.divisor();
  const uint32_t first_cell = first_image * index.cells_per_image();
  const uint32_t cell_count = images * index.cells_per_image();

  uint32_t keys[kKeysPerThread];
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    const int position = static_cast<int>(threadIdx.x) * kKeysPerThread + i;
    const uint32_t cell = position < count ? cells[first + position] - first_cell : cell_count;
    keys[i] = cell << kLog2BlockPixels | position;
  }
  const int cell_bits = 32 - __clz(static_cast<int>(cell_count));
  Sort(shared.sort).SortBlockedToStriped(keys, kLog2BlockPixels, kLog2BlockPixels + cell_bits);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    const int position = i * kSortThreads + static_cast<int>(threadIdx.x);
    shared.sorted[position] = keys[i];
    if (position < count)
      pixels[first + position] = pixels_per_image.divide(keys[i] % kBlockPixels).remainder;
  }
  __syncthreads();
  const bool writes_end = blockIdx.x + 1 == gridDim.x;
  for (uint32_t cell = threadIdx.x; cell < cell_count + writes_end; cell += kSortThreads)
    starts[first_cell + cell] =
        first + lower_bound(shared.sorted, 0, count, cell << kLog2BlockPixels);
}

}  // namespace

InverseIndexBuilder::InverseIndexBuilder(const CudaContext& context, int64_t images, Point frame)
    : context_(context) {
  const int64_t cells = (frame.y + int64_t{1}) * (frame.x + 1) + 1;
  images_per_sort_ = clamp(kMaxCellsPerSort / cells, 1, images);
  // One allocation, because a small problem's time is the host's.
  const int64_t pixels = round_up(images_per_sort_ * frame.y * frame.x, kWarpSize);
  int* const words = context.scratch<int>(4 * pixels + images_per_sort_ * cells + 1);
  for (int i = 0; i < 2; ++i) {
    cells_[i] = reinterpret_cast<uint32_t*>(words + 2 * i * pixels);
    pixels_[i] = words + (2 * i + 1) * pixels;
  }
  starts_ = words + 4 * pixels;
}

void InverseIndexBuilder::sort(InverseIndex& index) {
  index.pixels_per_image() <= kBlockPixels ? sort_in_blocks(index) : sort_across_blocks(index);
  index.starts = starts_;
}

void InverseIndexBuilder::sort_in_blocks(InverseIndex& index) const {
  const int images_per_block = kBlockPixels / index.pixels_per_image();
  launch(context_, sort_images_kernel,
         LaunchShape{.blocks = ceil_div(index.images, images_per_block), .threads = kSortThreads},
         index, IntDivisor(index.pixels_per_image()), images_per_block, cells_[0], pixels_[1],
         starts_);
  index.pixels = pixels_[1];
}

void InverseIndexBuilder::sort_across_blocks(InverseIndex& index) {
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
         LaunchShape{.blocks = index.cell_count() / kThreads + 1, .threads = kThreads}, index,
         cells.Current(), starts_);
  index.pixels = pixels.Current();
}

}  // namespace encoding_ops::kernels::interpolation::gpu
