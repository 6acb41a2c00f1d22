// channelnorm on the GPU. It is bound by memory bandwidth, so the aim is wide, coalesced accesses.
//
// A sub-warp owns a 16-byte vector of adjacent pixels, or one pixel if the degree is not 2 or the
// layout has no such vectors. Its lanes take the channels round-robin and reduce with shuffles, so
// there is no shared memory. With few channels, a sub-warp is a single thread.
#include <algorithm>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/vectors.h"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/core/integer.h"
#include "kernels/correlation/channelnorm.h"

namespace encoding_ops::kernels::correlation {
namespace {

constexpr int kThreads = 256;

template <typename T, int kPixels>
struct alignas(sizeof(T) * kPixels) PixelVector {
  T at[kPixels];

  __device__ static PixelVector load(const T* from) {
    return *reinterpret_cast<const PixelVector*>(from);
  }
  __device__ static PixelVector gather(const T* from, int64_t stride) {
    PixelVector pixels;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) pixels.at[i] = from[i * stride];
    return pixels;
  }
  __device__ void store(T* to) const { *reinterpret_cast<PixelVector*>(to) = *this; }
};

struct NormGrid {
  int log2_subwarp_size;
  int64_t subwarps_per_image;
  int64_t subwarps;
  Divisor by_subwarps_per_image{subwarps_per_image};
};

// Computes the norms of a sub-warp's pixels, in every lane. With kPixels > 1 the degree must be 2.
// kGathers loads the pixels one by one, for an input in which they are not adjacent.
template <typename T, int kPixels, bool kGathers>
class SubwarpNorms {
  using Real = Compute<T>;

 public:
  int64_t image;
  int64_t pixel;
  int rank;
  bool has_pixels;
  Real norms[kPixels] = {};

  __device__ __forceinline__ SubwarpNorms(const NormGrid& grid, const View<const T, 3>& input,
                                          int64_t degree)
      : input_(input),
        subwarp_size_(1 << grid.log2_subwarp_size),
        is_euclidean_(kPixels > 1 || degree == 2) {
    const int64_t number = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> grid.log2_subwarp_size;
    image = number / grid.by_subwarps_per_image;
    pixel = (number - image * grid.subwarps_per_image) * kPixels;
    rank = threadIdx.x & (subwarp_size_ - 1);
    has_pixels = number < grid.subwarps;

    const Norm<Real> norm{static_cast<Real>(degree)};
    for_each_channel([&](int64_t /*channel*/, const PixelVector<T, kPixels>& values) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const Real value = widen(values.at[i]);
        norms[i] += is_euclidean_ ? value * value : norm.term(value);
      }
    });
    unsigned out_of_range = 0;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      subwarp_sum(subwarp_size_, norms[i]);
      out_of_range |= unsigned{norm.is_out_of_range(norms[i])} << i;
      norms[i] = is_euclidean_ ? sqrt(norms[i]) : norm.of_sum(norms[i]);
    }
    // The slow path, for each pixel whose sum is out of range.
#pragma unroll 1
    for (; has_pixels && out_of_range != 0; out_of_range &= out_of_range - 1) {
      const int index = __ffs(static_cast<int>(out_of_range)) - 1;
      const Real rescaled = Norm<Real>{is_euclidean_ ? 2 : norm.degree}.rescaled(
          input.sizes[1], [&](int64_t c) { return widen(input(image, c, pixel + index)); });
#pragma unroll
      for (int i = 0; i < kPixels; ++i) norms[i] = i == index ? rescaled : norms[i];
    }
  }

  [[nodiscard]] __device__ bool is_euclidean() const { return is_euclidean_; }

  // Calls use(channel, values) for this lane's channels. All loads of a batch are issued before any
  // is used.
  template <typename Use>
  __device__ __forceinline__ void for_each_channel(const Use& use) const {
    constexpr int kBatch = 4;
    const int64_t channels = has_pixels ? input_.sizes[1] : 0;
    const T* from = &input_(image, rank, pixel);
#pragma unroll 1
    for (int64_t first = rank; first < channels; first += kBatch * subwarp_size_) {
      PixelVector<T, kPixels> values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from += subwarp_size_ * input_.strides[1]) {
        if (i * subwarp_size_ >= channels - first) continue;
        values[i] = kGathers ? PixelVector<T, kPixels>::gather(from, input_.strides[2])
                             : PixelVector<T, kPixels>::load(from);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * subwarp_size_ < channels - first) use(first + i * subwarp_size_, values[i]);
      }
    }
  }

 private:
  const View<const T, 3>& input_;
  int subwarp_size_;
  bool is_euclidean_;
};

template <typename T, int kPixels, bool kGathers>
__global__ void __launch_bounds__(kThreads)
    norm_kernel(const NormGrid grid, const NormParams<T> p) {
  const SubwarpNorms<T, kPixels, kGathers> subwarp(grid, p.input, p.degree);
  if (!subwarp.has_pixels || subwarp.rank != 0) return;
  PixelVector<T, kPixels> results;
#pragma unroll
  for (int i = 0; i < kPixels; ++i) results.at[i] = narrow<T>(subwarp.norms[i]);
  results.store(&p.output(subwarp.image, subwarp.pixel));
}

// grad_input = grad_output * the norm's derivative. The input is read twice, the second time mostly
// from the cache.
template <typename T, int kPixels, bool kGathers>
__global__ void __launch_bounds__(kThreads)
    norm_backward_kernel(const NormGrid grid, const NormBackwardParams<T> p) {
  using Real = Compute<T>;
  const SubwarpNorms<T, kPixels, kGathers> subwarp(grid, p.input, p.degree);
  if (!subwarp.has_pixels) return;
  const auto grads = PixelVector<T, kPixels>::load(&p.grad_output(subwarp.image, subwarp.pixel));
  Real inverses[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i)
    inverses[i] = subwarp.norms[i] < Norm<Real>::kMinNormal ? 0 : 1 / subwarp.norms[i];

  const Norm<Real> norm{static_cast<Real>(p.degree)};
  subwarp.for_each_channel([&](int64_t channel, const PixelVector<T, kPixels>& values) {
    PixelVector<T, kPixels> results;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const Real value = widen(values.at[i]);
      const Real slope =
          subwarp.is_euclidean() ? value * inverses[i] : norm.slope(value, subwarp.norms[i]);
      results.at[i] = narrow<T>(widen(grads.at[i]) * slope);
    }
    results.store(&p.grad_input(subwarp.image, channel, subwarp.pixel));
  });
}

template <typename T>
constexpr int kVecSize = 16 / sizeof(T);

// The last dimension is that of the pixels.
template <typename T, int kRank>
bool has_pixel_vectors(const View<T, kRank>& view) {
  return has_vectors(view, kRank - 1, kVecSize<T>);
}

// An NHWC image or flow has so few channels that one pixel is too little work for a thread.
template <typename T>
bool is_worth_gathering(const View<T, 3>& input) {
  return input.strides[2] <= 4;
}

template <typename Params>
void launch_norm(const CudaContext& context, void (*kernel)(NormGrid, Params),
                 int pixels_per_subwarp, const Params& params) {
  constexpr int64_t kThreadsToFillGpu = 1 << 17;
  const auto& input = params.input;
  const int64_t per_image = input.sizes[2] / pixels_per_subwarp;
  const int64_t subwarps = input.sizes[0] * per_image;
  // In NHWC, more lanes for a pixel make its loads coalesced. In NCHW, they only help to fill the
  // GPU. A sub-warp has at most one lane for every four channels.
  const int64_t useful_lanes = input.strides[1] == 1 ? kWarpSize : kThreadsToFillGpu / subwarps;
  const auto subwarp_size =
      static_cast<uint64_t>(clamp(std::min(useful_lanes, input.sizes[1] / 4), 1, kWarpSize));
  const NormGrid grid{static_cast<int>(std::bit_width(subwarp_size)) - 1, per_image, subwarps};
  launch(context, kernel,
         LaunchShape{.blocks = ceil_div(subwarps << grid.log2_subwarp_size, kThreads),
                     .threads = kThreads},
         grid, params);
}

}  // namespace

template <typename T>
void channel_norm(const CudaContext& context, const NormParams<T>& p) {
  const bool takes_vectors = p.degree == 2 && has_pixel_vectors(p.output);
  if (takes_vectors && has_pixel_vectors(p.input)) {
    launch_norm(context, norm_kernel<T, kVecSize<T>, false>, kVecSize<T>, p);
  } else if (takes_vectors && is_worth_gathering(p.input)) {
    launch_norm(context, norm_kernel<T, kVecSize<T>, true>, kVecSize<T>, p);
  } else {
    launch_norm(context, norm_kernel<T, 1, false>, 1, p);
  }
}

template <typename T>
void channel_norm_backward(const CudaContext& context, const NormBackwardParams<T>& p) {
  const bool takes_vectors =
      p.degree == 2 && has_pixel_vectors(p.grad_output) && has_pixel_vectors(p.grad_input);
  if (takes_vectors && has_pixel_vectors(p.input)) {
    launch_norm(context, norm_backward_kernel<T, kVecSize<T>, false>, kVecSize<T>, p);
  } else if (takes_vectors && is_worth_gathering(p.input)) {
    launch_norm(context, norm_backward_kernel<T, kVecSize<T>, true>, kVecSize<T>, p);
  } else {
    launch_norm(context, norm_backward_kernel<T, 1, false>, 1, p);
  }
}

#define INSTANTIATE(T)                                                  \
  template void channel_norm(const CudaContext&, const NormParams<T>&); \
  template void channel_norm_backward(const CudaContext&, const NormBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
