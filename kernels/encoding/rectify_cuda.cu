// rectify on the GPU. It only scales memory, but a factor takes several divisions. So a thread owns
// kItemsPerThread items that have the same factors: it issues all their loads, computes the factors
// once while those are in flight, and then stores. There is no table and no shared memory.
#include <numeric>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/integer.h"
#include "kernels/encoding/rectify.h"

namespace encoding_ops::kernels::encoding {
namespace {

constexpr int kThreads = 256;
constexpr int kItemsPerThread = 4;

// The flat tensor as rows of `span` elements. A span is a whole number of periods and of vectors,
// so all vectors in a column have the same factors. A thread owns one column of a chunk of rows.
struct RowGrid {
  int64_t elements;
  int64_t span;
  int64_t columns;
  int64_t inner_channels;
  int64_t height;
  int64_t width;
  Divisor by_columns;
  Divisor by_inner_channels;
  Divisor by_height;
  Divisor by_width;
  bool aligned;
};

// The factors of the vector that starts at `element`. They are all equal unless it crosses pixels
// at the border.
template <typename T>
__device__ __forceinline__ ThreadVector<T> factors_from(int64_t element, const Window& window,
                                                        const RowGrid& rows) {
  const int64_t pixel_number = element / rows.by_inner_channels;
  const int64_t row_number = pixel_number / rows.by_width;
  int64_t channel = element - pixel_number * rows.inner_channels;
  Pixel pixel{row_number - row_number / rows.by_height * rows.height,
              pixel_number - row_number * rows.width};
  auto factor = window.factor<Compute<T>>(pixel);
  const bool one_pixel = channel + ThreadVector<T>::kLanes <= rows.inner_channels;
  if (one_pixel || (window.columns.is_inner(pixel.x) &&
                    window.columns.is_inner(pixel.x + ThreadVector<T>::kLanes - 1))) {
    return factor;
  }
  return ThreadVector<T>::generate([&](int j) {
    if (j == 0 || ++channel < rows.inner_channels) return factor;
    channel = 0;
    const bool was_inner = window.columns.is_inner(pixel.x);
    if (++pixel.x == rows.width) pixel = {pixel.y + 1 == rows.height ? 0 : pixel.y + 1, 0};
    if (pixel.x == 0 || !was_inner || !window.columns.is_inner(pixel.x)) {
      factor = window.factor<Compute<T>>(pixel);
    }
    return factor;
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    rectify_kernel(const Window window, const RowGrid rows, const T* source, T* result) {
  using Vector = ThreadVector<T>;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t chunk = thread / rows.by_columns;
  const int64_t element = (thread - chunk * rows.columns) * Vector::kLanes;
  const int64_t first = chunk * kItemsPerThread * rows.span + element;
  const auto is_vector = [&](int64_t offset) {
    return rows.aligned && offset + Vector::kLanes <= rows.elements;
  };

  uint4 bits[kItemsPerThread];
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    const int64_t offset = first + i * rows.span;
    if (is_vector(offset)) bits[i] = *reinterpret_cast<const uint4*>(source + offset);
  }
  const Vector factors = factors_from<T>(element, window, rows);
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    const int64_t offset = first + i * rows.span;
    if (is_vector(offset)) {
      store_vector(result + offset, (Vector::unpack(bits[i]) * factors).pack(), false);
      continue;
    }
#pragma unroll
    for (int j = 0; j < Vector::kLanes; ++j) {
      if (offset + j >= rows.elements) break;
      result[offset + j] = narrow<T>(widen(source[offset + j]) * factors.get(j));
    }
  }
}

// Threads are numbered by (chunk of planes, border pixel, access within the pixel). A plane is a
// whole image if channels are innermost, and otherwise one channel of it.
struct BorderGrid {
  int64_t accesses;  // per pixel of a plane
  int64_t pixels;
  int64_t planes;
  int64_t planes_per_image;
  Divisor by_accesses;
  Divisor by_pixels;
  Divisor by_planes_per_image;
};

// An Access is one element, or a vector of adjacent channels.
template <typename T, typename Access>
__global__ void __launch_bounds__(kThreads)
    border_kernel(const Window window, const Border border, const BorderGrid grid,
                  const View<T, 4> output) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t pixel_number = thread / grid.by_accesses;
  const int64_t chunk = pixel_number / grid.by_pixels;
  const Pixel pixel = border[pixel_number - chunk * grid.pixels];
  T* const start = &output(
      0, (thread - pixel_number * grid.accesses) * (sizeof(Access) / sizeof(T)), pixel.y, pixel.x);

  Access* addresses[kItemsPerThread];
  Access values[kItemsPerThread];
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    const int64_t plane = chunk * kItemsPerThread + i;
    const int64_t image = plane / grid.by_planes_per_image;
    addresses[i] = reinterpret_cast<Access*>(
        start + offset_of(output.strides, image, plane - image * grid.planes_per_image, 0, 0));
    if (plane < grid.planes) values[i] = *addresses[i];
  }
  const auto factor = window.factor<Compute<T>>(pixel);
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    if (chunk * kItemsPerThread + i >= grid.planes) break;
    if constexpr (std::is_same_v<Access, T>) {
      *addresses[i] = narrow<T>(widen(values[i]) * factor);
    } else {
      *addresses[i] = (ThreadVector<T>::unpack(values[i]) * factor).pack();
    }
  }
}

}  // namespace

template <typename T>
void rectify(const CudaContext& context, const RectifyParams<T>& params) {
  constexpr int64_t kVecSize = ThreadVector<T>::kLanes;
  // Rows at least as wide as a block keep a warp's accesses coalesced.
  const int64_t span = round_up(kThreads * kVecSize, std::lcm(params.period(), kVecSize));
  const RowGrid rows{.elements = params.elements(),
                     .span = span,
                     .columns = span / kVecSize,
                     .inner_channels = params.inner_channels(),
                     .height = params.result.sizes[2],
                     .width = params.result.sizes[3],
                     .by_columns = Divisor(span / kVecSize),
                     .by_inner_channels = Divisor(params.inner_channels()),
                     .by_height = Divisor(params.result.sizes[2]),
                     .by_width = Divisor(params.result.sizes[3]),
                     .aligned = is_aligned(params.source) && is_aligned(params.result.data)};
  const int64_t threads = std::min(ceil_div(rows.elements, span * kItemsPerThread) * rows.columns,
                                   ceil_div(rows.elements, kVecSize));
  launch(context, rectify_kernel<T>,
         LaunchShape{.blocks = ceil_div(threads, kThreads), .threads = kThreads}, params.window,
         rows, params.source, params.result.data);
}

template <typename T>
void rectify_border(const CudaContext& context, const Window& window, const View<T, 4>& output) {
  const Border border(window);
  if (border.size() == 0) return;
  constexpr int kVecSize = ThreadVector<T>::kLanes;
  const auto [per_image, per_channel, per_row, per_column] = output.strides;
  const int64_t channels = output.sizes[1];
  const bool vectorized = per_channel == 1 && is_aligned(output.data) &&
                          (channels | per_image | per_row | per_column) % kVecSize == 0;
  const int64_t planes_per_image = vectorized || per_channel < per_column ? 1 : channels;
  const int64_t accesses = channels / planes_per_image / (vectorized ? kVecSize : 1);
  const BorderGrid grid{.accesses = accesses,
                        .pixels = border.size(),
                        .planes = output.sizes[0] * planes_per_image,
                        .planes_per_image = planes_per_image,
                        .by_accesses = Divisor(accesses),
                        .by_pixels = Divisor(border.size()),
                        .by_planes_per_image = Divisor(planes_per_image)};
  const int64_t threads = ceil_div(grid.planes, kItemsPerThread) * grid.pixels * accesses;
  launch(context, vectorized ? border_kernel<T, uint4> : border_kernel<T, T>,
         LaunchShape{.blocks = ceil_div(threads, kThreads), .threads = kThreads}, window, border,
         grid, output);
}

#define INSTANTIATE(T)                                                \
  template void rectify(const CudaContext&, const RectifyParams<T>&); \
  template void rectify_border(const CudaContext&, const Window&, const View<T, 4>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
