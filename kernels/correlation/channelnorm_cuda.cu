// channelnorm on the GPU. It is bound by memory bandwidth, so the aim is wide, coalesced accesses.
//
// A *group* of threads owns a 16-byte vector of adjacent pixels, or one pixel if the degree is not
// 2 or the layout has no such vectors. Its threads take the channels round-robin, and reduce with
// shuffles and then through shared memory. With few channels a group is a single thread, and with
// few pixels it may be a whole block.
//
// A group's threads are adjacent only when forward reads NHWC. Otherwise adjacent threads belong to
// adjacent pixels, which coalesces NCHW. The input's gradient is always NCHW.
#include <algorithm>
#include <limits>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/pixel_order.cuh"
#include "kernels/core/gpu/vectors.h"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/core/integer.h"
#include "kernels/correlation/channelnorm.h"

namespace encoding_ops::kernels::correlation {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxThreads = 512;

// A *thin* map, such as an image or a flow, has too few channels to share. Its kernels leave that
// out.
constexpr int kMinChannelsPerThread = 8;
constexpr int kMaxThinChannels = 2 * kMinChannelsPerThread - 1;

// How a group reads its pixels. All but kOnePixel need degree 2.
enum class Access : uint8_t {
  kOnePixel,
  kVectors,
  kThinVectors,
  kThinGathered,  // a vector's pixels are not adjacent in the input, and are loaded one by one
};

template <typename T>
constexpr int kVecSize = 16 / sizeof(T);
template <typename T, Access kAccess>
constexpr int kGroupPixels = kAccess == Access::kOnePixel ? 1 : kVecSize<T>;
// Vectors of eight pixels take too many registers for the larger block.
template <typename T, Access kAccess>
constexpr int kMaxGroupSize = kGroupPixels<T, kAccess> == 8 ? kThreads : kMaxThreads;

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

// A thread's *rank* in its group is a field of the bits of its index, and the other bits number the
// block's groups.
struct NormGrid {
  int first_rank_bit;
  int rank_bits;
  int64_t groups_per_image;
  int64_t groups;
  Divisor by_groups_per_image{groups_per_image};

  [[nodiscard]] __device__ int group_size() const { return 1 << rank_bits; }
  [[nodiscard]] __device__ int rank() const {
    return static_cast<int>(threadIdx.x >> first_rank_bit) & (group_size() - 1);
  }
  [[nodiscard]] __device__ int64_t group() const {
    const unsigned in_block =
        first_rank_bit == 0 ? threadIdx.x >> rank_bits : threadIdx.x & ((1 << first_rank_bit) - 1);
    return int64_t{blockIdx.x} * (blockDim.x >> rank_bits) + in_block;
  }

  // An all-reduce over each group, in a fixed order. All threads of a block call it together.
  template <typename Real>
  [[nodiscard]] __device__ __forceinline__ Real sum(Real value) const {
    const int end_bit = 1 << (first_rank_bit + rank_bits);
    int bit = 1 << first_rank_bit;
#pragma unroll 1
    for (; bit < min(end_bit, kWarpSize); bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
    if (bit == end_bit) return value;
    __shared__ Real partial_sums[kMaxThreads];
    __syncthreads();
    partial_sums[threadIdx.x] = value;
    __syncthreads();
    const Real* const first = partial_sums + (threadIdx.x & ~(end_bit - bit));
    Real total = 0;
#pragma unroll 2
    for (int offset = 0; offset < end_bit; offset += bit) total += first[offset];
    return total;
  }
};

// Computes the norms of a group's pixels, in each of its threads.
template <typename T, Access kAccess>
class GroupNorms {
  static constexpr int kPixels = kGroupPixels<T, kAccess>;
  static constexpr bool kIsThin =
      kAccess == Access::kThinVectors || kAccess == Access::kThinGathered;
  using Real = Compute<T>;

 public:
  int64_t image;
  int64_t pixel;
  int rank;
  bool has_pixels;
  Real norms[kPixels] = {};

  __device__ __forceinline__ GroupNorms(const NormGrid& grid, const View<const T, 3>& input,
                                        int64_t degree)
      : input_(input),
        group_size_(kIsThin ? 1 : grid.group_size()),
        is_euclidean_(kPixels > 1 || degree == 2) {
    const int64_t number = kIsThin ? int64_t{blockIdx.x} * kThreads + threadIdx.x : grid.group();
    image = number / grid.by_groups_per_image;
    pixel = (number - image * grid.groups_per_image) * kPixels;
    rank = kIsThin ? 0 : grid.rank();
    has_pixels = number < grid.groups;

    const Norm<Real> norm{static_cast<Real>(degree)};
    // Pixels of zeros are common, as in padding. To spare them the slow path, no other pixel's sum
    // may underflow all the way to zero. In a thin map that path is short anyway.
    for_each_channel([&](int64_t /*channel*/, const PixelVector<T, kPixels>& values) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const Real value = widen(values.at[i]);
        norms[i] += is_euclidean_ ? value * value : norm.term(value);
        if (!kIsThin && value != 0) norms[i] += kSmallest;
      }
    });
    unsigned out_of_range = 0;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      if (group_size_ > 1) norms[i] = grid.sum(norms[i]);
      const bool is_all_zeros = !kIsThin && norms[i] == 0;
      out_of_range |= unsigned{!is_all_zeros && norm.is_out_of_range(norms[i])} << i;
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

  // Calls use(channel, values) for this thread's channels. All loads of a batch are issued before
  // any is used.
  template <typename Use>
  __device__ __forceinline__ void for_each_channel(const Use& use) const {
    constexpr int kBatch = kPixels == 1 ? 8 : 4;
    const int64_t channels = has_pixels ? input_.sizes[1] : 0;
    const T* from = &input_(image, rank, pixel);
#pragma unroll 1
    for (int64_t first = rank; first < channels; first += kBatch * group_size_) {
      PixelVector<T, kPixels> values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from += group_size_ * input_.strides[1]) {
        if (i * group_size_ >= channels - first) continue;
        values[i] = kAccess == Access::kThinGathered
                        ? PixelVector<T, kPixels>::gather(from, input_.strides[2])
                        : PixelVector<T, kPixels>::load(from);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * group_size_ < channels - first) use(first + i * group_size_, values[i]);
      }
    }
  }

 private:
  static constexpr Real kSmallest = std::numeric_limits<Real>::denorm_min();

  const View<const T, 3>& input_;
  int group_size_;
  bool is_euclidean_;
};

template <typename T, Access kAccess>
__global__ void __launch_bounds__(kMaxGroupSize<T, kAccess>)
    norm_kernel(const NormGrid grid, const NormParams<T> p) {
  constexpr int kPixels = kGroupPixels<T, kAccess>;
  const GroupNorms<T, kAccess> group(grid, p.input, p.degree);
  if (!group.has_pixels || group.rank != 0) return;
  PixelVector<T, kPixels> results;
#pragma unroll
  for (int i = 0; i < kPixels; ++i) results.at[i] = narrow<T>(group.norms[i]);
  results.store(&p.output(group.image, group.pixel));
}

// grad_input = grad_output * the norm's derivative. The input is read twice, the second time mostly
// from the cache.
template <typename T, Access kAccess>
__global__ void __launch_bounds__(kMaxGroupSize<T, kAccess>)
    norm_backward_kernel(const NormGrid grid, const NormBackwardParams<T> p) {
  using Real = Compute<T>;
  constexpr int kPixels = kGroupPixels<T, kAccess>;
  const GroupNorms<T, kAccess> group(grid, p.input, p.degree);
  if (!group.has_pixels) return;
  const auto grads = PixelVector<T, kPixels>::load(&p.grad_output(group.image, group.pixel));
  Real inverses[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i)
    inverses[i] = group.norms[i] < Norm<Real>::kMinNormal ? 0 : 1 / group.norms[i];

  const Norm<Real> norm{static_cast<Real>(p.degree)};
  group.for_each_channel([&](int64_t channel, const PixelVector<T, kPixels>& values) {
    PixelVector<T, kPixels> results;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const Real value = widen(values.at[i]);
      const Real slope =
          group.is_euclidean() ? value * inverses[i] : norm.slope(value, group.norms[i]);
      results.at[i] = narrow<T>(widen(grads.at[i]) * slope);
    }
    results.store(&p.grad_input(group.image, channel, group.pixel));
  });
}

// The last dimension is that of the pixels.
template <typename T, int kRank>
bool has_pixel_vectors(const View<T, kRank>& view) {
  return has_vectors(view, kRank - 1, kVecSize<T>);
}

template <Access kAccess, typename T, template <typename> typename Params>
void launch_norm(const CudaContext& context, void (*kernel)(NormGrid, Params<T>),
                 const Params<T>& params) {
  constexpr int64_t kThreadsToFillGpu = 1 << 17;
  constexpr int kMinGroupsForFour = 32;
  constexpr bool kIsForward = std::is_same_v<Params<T>, NormParams<T>>;
  constexpr int kMostThreads = kMaxGroupSize<T, kAccess>;
  const auto& input = params.input;
  const int64_t per_image = input.sizes[2] / kGroupPixels<T, kAccess>;
  const int64_t groups = input.sizes[0] * per_image;
  // In NHWC, more threads for a pixel make its loads coalesced. In NCHW, they only help to fill the
  // GPU. A block of one group would use a small part of each sector, so it takes four if it can.
  const bool is_nhwc = input.strides[1] == 1;
  const int64_t useful = std::max<int64_t>(kThreadsToFillGpu / groups, is_nhwc ? kWarpSize : 1);
  const bool takes_four = kAccess == Access::kOnePixel && groups >= kMinGroupsForFour;
  const int group_size =
      subwarp_size_within(std::min(useful, input.sizes[1] / kMinChannelsPerThread),
                          takes_four ? kMostThreads / TUNE("T_NORM", 4) : kMostThreads);
  const int threads = group_size > kWarpSize ? kMostThreads : kThreads;
  const auto log2 = [](int power) { return std::countr_zero(static_cast<unsigned>(power)); };
  const NormGrid grid{is_nhwc && kIsForward ? 0 : log2(threads / group_size), log2(group_size),
                      per_image, groups};
  launch(context, kernel,
         LaunchShape{.blocks = ceil_div(groups * group_size, threads), .threads = threads}, grid,
         params);
}

// Calls run<access>(). `takes_vectors` says whether the degree and the other tensors allow them.
template <typename T, typename Run>
void for_access(const View<const T, 3>& input, bool takes_vectors, const Run& run) {
  const bool is_thin = input.sizes[1] <= kMaxThinChannels;
  if (takes_vectors && has_pixel_vectors(input)) {
    is_thin ? run.template operator()<Access::kThinVectors>()
            : run.template operator()<Access::kVectors>();
  } else if (takes_vectors && is_thin && input.strides[2] <= 4) {
    // An NHWC image or flow has so few channels that one pixel is too little work for a thread.
    run.template operator()<Access::kThinGathered>();
  } else {
    run.template operator()<Access::kOnePixel>();
  }
}

}  // namespace

template <typename T>
void channel_norm(const CudaContext& context, const NormParams<T>& p) {
  const bool takes_vectors = p.degree == 2 && has_pixel_vectors(p.output);
  for_access(p.input, takes_vectors,
             [&]<Access kAccess>() { launch_norm<kAccess>(context, norm_kernel<T, kAccess>, p); });
}

template <typename T>
void channel_norm_backward(const CudaContext& context, const NormBackwardParams<T>& p) {
  const bool takes_vectors =
      p.degree == 2 && has_pixel_vectors(p.grad_output) && has_pixel_vectors(p.grad_input);
  for_access(p.input, takes_vectors, [&]<Access kAccess>() {
    launch_norm<kAccess>(context, norm_backward_kernel<T, kAccess>, p);
  });
}

#define INSTANTIATE(T)                                                  \
  template void channel_norm(const CudaContext&, const NormParams<T>&); \
  template void channel_norm_backward(const CudaContext&, const NormBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
