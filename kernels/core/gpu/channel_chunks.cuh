// Divides a deep or large NCHW map into chunks of channels, for kernels that follow a flow.
//
// Blocks that loop over all channels fall out of step. Under a rough flow each of them touches much
// of every plane, so they then evict each other's planes from L2. A kernel is therefore launched as
// if each chunk were an image of its own, and the resident blocks share a few planes.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/maps.cuh"
#include "kernels/core/gpu/pixel_order.cuh"

namespace encoding_ops::kernels {

class ChannelChunks {
 public:
  struct Chunk {
    int image;
    int first_channel;
    int end_channel;
  };

  // A single chunk if the map is channels-last, or too small to pay for a second launch. Chunks of
  // fewer channels would suit a rough flow better still, but cost a smooth one 5 to 20%.
  template <typename T>
  static ChannelChunks of(const View<T, 4>& map) {
    constexpr int kChannels = 16;
    constexpr int kMaxWholeChannels = 64;
    constexpr int kMinPixels = 256;
    constexpr int64_t kMinElements = 1 << 21;
    constexpr int64_t kMaxCachedElements = 1 << 22;
    const int64_t channels = map.sizes[1];
    const int64_t per_image = channels * pixels_of(map);
    const bool is_deep = channels > kMaxWholeChannels && pixels_of(map) >= kMinPixels &&
                         map.sizes[0] * per_image >= kMinElements;
    const bool is_large = channels > kChannels && per_image > kMaxCachedElements;
    const bool divides = map.strides[1] != 1 && (is_deep || is_large);
    return divides ? ChannelChunks(channels, kChannels) : whole(channels);
  }

  static ChannelChunks whole(int64_t channels) { return {channels, channels}; }

  ChannelChunks(int64_t channels, int64_t per_chunk)
      : count_(ceil_div(channels, per_chunk)),
        channels_(static_cast<int>(channels)),
        per_chunk_(static_cast<int>(per_chunk)) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int count() const { return count_.divisor(); }

  // `number` is the image that the kernel's grid gives a thread.
  [[nodiscard]] __device__ __forceinline__ Chunk operator[](int number) const {
    const auto [image, chunk] = count_.divide(number);
    return {image, chunk * per_chunk_, min((chunk + 1) * per_chunk_, channels_)};
  }

 private:
  IntDivisor count_;
  int channels_;
  int per_chunk_;
};

namespace detail {

inline constexpr int kChunkSumThreads = 256;

template <typename Real, typename Result>
__global__ void sum_chunks_kernel(const PixelOrder order, int chunks,
                                  const View<const Real, 4> partial_sums, const Result result) {
  const auto [image, pixel, has_pixel] =
      order.place_of(int64_t{blockIdx.x} * kChunkSumThreads + threadIdx.x);
  if (!has_pixel) return;
  Real sums[2] = {};
#pragma unroll 4
  for (int chunk = 0; chunk < chunks; ++chunk) {
#pragma unroll
    for (int c = 0; c < 2; ++c)
      sums[c] += partial_sums(image * chunks + chunk, c, pixel.y, pixel.x);
  }
  store_pixel(result, static_cast<int>(image), pixel, sums);
}

}  // namespace detail

// A flow's gradient is a sum over the channels of `map`. This calls fill(partial sums, with an
// image for each chunk), and adds those up in order. They go into `workspace`, or into scratch
// memory if that is null.
template <typename T, typename Result, typename Fill>
void sum_over_chunks(const CudaContext& context, const View<const T, 4>& map, const Result& result,
                     void* workspace, const Fill& fill) {
  using Real = Compute<T>;
  const auto chunks = ChannelChunks::of(map);
  const Point frame = frame_of(map);
  const PixelOrder order(map.sizes[0], frame);
  Real* const memory = workspace != nullptr
                           ? static_cast<Real*>(workspace)
                           : context.scratch<Real>(2 * chunks.count() * order.count());
  const View<Real, 4> partial_sums = dense_map(memory, map.sizes[0] * chunks.count(), 2, frame);
  fill(partial_sums);
  launch(context, detail::sum_chunks_kernel<Real, Result>,
         LaunchShape{.blocks = ceil_div(order.count(), detail::kChunkSumThreads),
                     .threads = detail::kChunkSumThreads},
         order, chunks.count(), partial_sums.as_const(), result);
}

}  // namespace encoding_ops::kernels
