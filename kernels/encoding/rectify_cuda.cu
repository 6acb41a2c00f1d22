#include <numeric>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/integer.h"
#include "kernels/encoding/rectify.h"

namespace encoding_ops::kernels::encoding {
namespace {

constexpr int kThreads = 256;
// A thread works its factors out once and uses them on this many places.
constexpr int kRepeats = 4;

// The tensor as rows of `span` elements. A span is a whole number of periods and of vectors, so a
// column of vectors has one set of factors.
struct Rows {
  int64_t elements;
  int64_t span;
  int64_t columns;
  int64_t depth;
  int64_t height;
  int64_t width;
  Divisor by_columns;
  Divisor by_depth;
  Divisor by_height;
  Divisor by_width;
  bool aligned;
};

template <typename T>
__device__ __forceinline__ ThreadVector<T> factors_from(int64_t element, const Window& window,
                                                        const Rows& rows) {
  const int64_t pixel_number = element / rows.by_depth;
  const int64_t row_number = pixel_number / rows.by_width;
  int64_t channel = element - pixel_number * rows.depth;
  Pixel pixel{row_number - row_number / rows.by_height * rows.height,
              pixel_number - row_number * rows.width};
  auto factor = window.factor<Compute<T>>(pixel);
  const bool one_pixel = channel + ThreadVector<T>::kLanes <= rows.depth;
  if (one_pixel || (window.columns.is_inner(pixel.x) &&
                    window.columns.is_inner(pixel.x + ThreadVector<T>::kLanes - 1))) {
    return factor;
  }
  return ThreadVector<T>::generate([&](int lane) {
    if (lane == 0 || ++channel < rows.depth) return factor;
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
    rectify_kernel(const Window window, const Rows rows, const T* source, T* result) {
  using Pack = ThreadVector<T>;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t band = thread / rows.by_columns;
  const int64_t element = (thread - band * rows.columns) * Pack::kLanes;
  const int64_t first = band * kRepeats * rows.span + element;
  const auto is_vector = [&](int64_t offset) {
    return rows.aligned && offset + Pack::kLanes <= rows.elements;
  };

  uint4 bits[kRepeats];
#pragma unroll
  for (int i = 0; i < kRepeats; ++i) {
    const int64_t offset = first + i * rows.span;
    if (is_vector(offset)) bits[i] = *reinterpret_cast<const uint4*>(source + offset);
  }
  const Pack factors = factors_from<T>(element, window, rows);
#pragma unroll
  for (int i = 0; i < kRepeats; ++i) {
    const int64_t offset = first + i * rows.span;
    if (is_vector(offset)) {
      store_vector(result + offset, (Pack::unpack(bits[i]) * factors).pack(), false);
      continue;
    }
#pragma unroll
    for (int lane = 0; lane < Pack::kLanes; ++lane) {
      if (offset + lane >= rows.elements) break;
      result[offset + lane] = narrow<T>(widen(source[offset + lane]) * factors.get(lane));
    }
  }
}

// Threads are numbered by (band of planes, border pixel, channel within a plane). A plane is an
// image if channels are innermost, and else one channel of one.
struct BorderGrid {
  int64_t depth;  // in pieces
  int64_t pixels;
  int64_t planes;
  int64_t planes_per_image;
  Divisor by_depth;
  Divisor by_pixels;
  Divisor by_planes_per_image;
};

// A piece is one element, or a vector of adjacent channels.
template <typename T, typename Piece>
__global__ void __launch_bounds__(kThreads)
    border_kernel(const Window window, const Border border, const BorderGrid grid,
                  const View<T, 4> output) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t place = thread / grid.by_depth;
  const int64_t band = place / grid.by_pixels;
  const Pixel pixel = border[place - band * grid.pixels];
  T* const start =
      &output(0, (thread - place * grid.depth) * (sizeof(Piece) / sizeof(T)), pixel.y, pixel.x);

  Piece* addresses[kRepeats];
  Piece values[kRepeats];
#pragma unroll
  for (int i = 0; i < kRepeats; ++i) {
    const int64_t plane = band * kRepeats + i;
    const int64_t image = plane / grid.by_planes_per_image;
    addresses[i] = reinterpret_cast<Piece*>(
        start + offset_of(output.strides, image, plane - image * grid.planes_per_image, 0, 0));
    if (plane < grid.planes) values[i] = *addresses[i];
  }
  const auto factor = window.factor<Compute<T>>(pixel);
#pragma unroll
  for (int i = 0; i < kRepeats; ++i) {
    if (band * kRepeats + i >= grid.planes) break;
    if constexpr (std::is_same_v<Piece, T>) {
      *addresses[i] = narrow<T>(widen(values[i]) * factor);
    } else {
      *addresses[i] = (ThreadVector<T>::unpack(values[i]) * factor).pack();
    }
  }
}

}  // namespace

template <typename T>
void rectify(const CudaContext& context, const RectifyParams<T>& params) {
  constexpr int64_t kLanes = ThreadVector<T>::kLanes;
  // Rows of at least a block's width keep a warp's accesses together.
  const int64_t span = round_up(kThreads * kLanes, std::lcm(params.period(), kLanes));
  const Rows rows{.elements = params.elements(),
                  .span = span,
                  .columns = span / kLanes,
                  .depth = params.depth(),
                  .height = params.result.sizes[2],
                  .width = params.result.sizes[3],
                  .by_columns = Divisor(span / kLanes),
                  .by_depth = Divisor(params.depth()),
                  .by_height = Divisor(params.result.sizes[2]),
                  .by_width = Divisor(params.result.sizes[3]),
                  .aligned = is_aligned(params.source) && is_aligned(params.result.data)};
  const int64_t threads = std::min(ceil_div(rows.elements, span * kRepeats) * rows.columns,
                                   ceil_div(rows.elements, kLanes));
  launch(context, rectify_kernel<T>,
         LaunchShape{.blocks = ceil_div(threads, kThreads), .threads = kThreads}, params.window,
         rows, params.source, params.result.data);
}

template <typename T>
void rectify_border(const CudaContext& context, const Window& window, const View<T, 4>& output) {
  const Border border(window);
  if (border.size() == 0) return;
  constexpr int kLanes = ThreadVector<T>::kLanes;
  const auto [per_image, per_channel, per_row, per_column] = output.strides;
  const int64_t channels = output.sizes[1];
  const bool vectors = per_channel == 1 && is_aligned(output.data) &&
                       (channels | per_image | per_row | per_column) % kLanes == 0;
  const int64_t planes_per_image = vectors || per_channel < per_column ? 1 : channels;
  const int64_t depth = channels / planes_per_image / (vectors ? kLanes : 1);
  const BorderGrid grid{.depth = depth,
                        .pixels = border.size(),
                        .planes = output.sizes[0] * planes_per_image,
                        .planes_per_image = planes_per_image,
                        .by_depth = Divisor(depth),
                        .by_pixels = Divisor(border.size()),
                        .by_planes_per_image = Divisor(planes_per_image)};
  const int64_t threads = ceil_div(grid.planes, kRepeats) * grid.pixels * depth;
  launch(context, vectors ? border_kernel<T, uint4> : border_kernel<T, T>,
         LaunchShape{.blocks = ceil_div(threads, kThreads), .threads = kThreads}, window, border,
         grid, output);
}

#define INSTANTIATE(T)                                                \
  template void rectify(const CudaContext&, const RectifyParams<T>&); \
  template void rectify_border(const CudaContext&, const Window&, const View<T, 4>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
