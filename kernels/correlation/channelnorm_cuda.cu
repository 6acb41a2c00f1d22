// channelnorm on the GPU. It is bound by memory bandwidth, so the aim is wide, coalesced accesses.
//
// A *group* of threads owns a 16-byte vector of adjacent pixels, if the layout allows (see Access).
// Its threads take the channels round-robin, and reduce with shuffles and then through shared
// memory. With few channels a group is a single thread, and with few pixels it may be a whole
// block. If that still leaves the GPU idle, the channels are cut into *splits*, and a first kernel
// sums each.
//
// A group's threads are adjacent only when forward reads NHWC. Otherwise adjacent threads belong to
// adjacent pixels, which coalesces NCHW. The input's gradient is always NCHW.
#include <algorithm>
#include <limits>

#include "kernels/core/aligned_array.h"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/pixel_order.cuh"
#include "kernels/core/gpu/vectors.h"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/core/integer.h"
#include "kernels/correlation/channelnorm.h"

namespace encoding_ops::kernels::correlation {
namespace {

constexpr int kThreads = 256;

// A *thin* map, such as an image or a flow, has too few channels to share. Its kernels leave that
// out, and give a thread several pixels even without vectors.
constexpr int kMinChannelsPerThread = 8;
constexpr int kMaxThinChannels = 2 * kMinChannelsPerThread - 1;

// How a group reads its pixels. All but kOnePixel need degree 2.
enum class Access : uint8_t {
  kOnePixel,
  kVectors,
  kThinVectors,
  kThinGathered,  // a vector's pixels are not adjacent in the input, and are loaded one by one
  kThinSpread,    // no vectors: four pixels, a quarter of the image apart
};

template <typename T, Access kAccess>
constexpr int kGroupPixels = kAccess == Access::kOnePixel     ? 1
                             : kAccess == Access::kThinSpread ? 4
                                                              : kVectorChannels<T>;
template <Access kAccess>
constexpr bool kIsThin = kAccess != Access::kOnePixel && kAccess != Access::kVectors;

// A thread's *rank* in its group is a field of the bits of its index, and the other bits number the
// block's groups.
struct NormGrid {
  int first_rank_bit;
  int rank_bits;
  int64_t groups_per_image;
  int64_t groups;
  int64_t split_channels;  // blockIdx.x counts the splits last
  IntDivisor blocks_per_split;
  Divisor by_groups_per_image{groups_per_image};

  [[nodiscard]] __device__ int group_size() const { return 1 << rank_bits; }
  [[nodiscard]] __device__ int rank() const {
    return static_cast<int>(threadIdx.x >> first_rank_bit) & (group_size() - 1);
  }
  [[nodiscard]] __device__ int split() const {
    return blocks_per_split.divide(blockIdx.x).quotient;
  }
  [[nodiscard]] __device__ int64_t group() const {
    const unsigned in_block =
        first_rank_bit == 0 ? threadIdx.x >> rank_bits : threadIdx.x & ((1 << first_rank_bit) - 1);
    return int64_t{blocks_per_split.divide(blockIdx.x).remainder} * (kThreads >> rank_bits) +
           in_block;
  }

  // An all-reduce over each group, in a fixed order. All threads of a block call it together.
  template <typename Real>
  [[nodiscard]] __device__ __forceinline__ Real sum(Real value) const {
    const int end_bit = 1 << (first_rank_bit + rank_bits);
    int bit = 1 << first_rank_bit;
#pragma unroll 1
    for (; bit < min(end_bit, kWarpSize); bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
    if (bit == end_bit) return value;
    __shared__ Real partial_sums[kThreads];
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

// One thread's view of its group's pixels.
template <typename T, Access kAccess>
class Group {
  using Real = Compute<T>;
  static constexpr bool kIsAlone = kIsThin<kAccess>;
  static constexpr bool kIsSpread = kAccess == Access::kThinSpread;

 public:
  static constexpr int kPixels = kGroupPixels<T, kAccess>;
  using Pixels = AlignedArray<T, kPixels>;

  int64_t image;
  int64_t pixel;  // the first
  int rank;
  bool has_pixels;

  __device__ __forceinline__ Group(const NormGrid& grid, const View<const T, 3>& input,
                                   int64_t degree)
      : grid_(grid),
        input_(input),
        norm_{static_cast<Real>(degree)},
        is_euclidean_(kPixels > 1 || degree == 2),
        size_(kIsAlone ? 1 : grid.group_size()),
        step_(kIsSpread ? input.sizes[2] / kPixels : 1) {
    const int64_t number = kIsAlone ? int64_t{blockIdx.x} * kThreads + threadIdx.x : grid.group();
    image = number / grid.by_groups_per_image;
    pixel = (number - image * grid.groups_per_image) * (kIsSpread ? 1 : kPixels);
    rank = kIsAlone ? 0 : grid.rank();
    has_pixels = number < grid.groups;
  }

  // These two take the address of the first pixel, and the tensor's pixel stride.
  [[nodiscard]] __device__ __forceinline__ Pixels load(const T* from, int64_t stride) const {
    return kIsSpread ? Pixels::gather(from, step_ * stride) : Pixels::load(from);
  }
  __device__ __forceinline__ void store(T* to, int64_t stride, const Pixels& values) const {
    kIsSpread ? values.scatter(to, step_ * stride) : values.store(to);
  }

  // Calls use(channel, values) for this thread's channels. All loads of a batch are issued before
  // any is used.
  template <typename Use>
  __device__ __forceinline__ void for_each_channel(const Use& use) const {
    constexpr int kBatch = kPixels == 1 ? 8 : 4;
    const int64_t begin = kIsAlone ? 0 : grid_.split() * grid_.split_channels;
    const int64_t split_end =
        kIsAlone ? input_.sizes[1] : min(begin + grid_.split_channels, input_.sizes[1]);
    const int64_t end = has_pixels ? split_end : 0;
    const T* from = &input_(image, begin + rank, pixel);
#pragma unroll 1
    for (int64_t first = begin + rank; first < end; first += kBatch * size_) {
      Pixels values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from += size_ * input_.strides[1]) {
        if (i * size_ >= end - first) continue;
        values[i] = kAccess == Access::kThinGathered ? Pixels::gather(from, input_.strides[2])
                                                     : load(from, input_.strides[2]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * size_ < end - first) use(first + i * size_, values[i]);
      }
    }
  }

  // The sums of the terms over the group's channels, or if `split_sums` is present over its splits.
  // All threads of a block call this together, and all get the result.
  __device__ __forceinline__ void find_sums(const View<Real, 3>& split_sums,
                                            Real (&sums)[kPixels]) const {
    if (!kIsAlone && split_sums) {
#pragma unroll 1
      for (int split = rank; has_pixels && split < split_sums.sizes[1]; split += size_) {
#pragma unroll
        for (int i = 0; i < kPixels; ++i) sums[i] += split_sums(image, split, pixel + i);
      }
    } else {
      // Pixels of zeros are common, as in padding. To spare them the slow path, no other pixel's
      // sum may underflow all the way to zero. In a thin map that path is short anyway.
      for_each_channel([&](int64_t /*channel*/, const Pixels& values) {
#pragma unroll
        for (int i = 0; i < kPixels; ++i) {
          const Real value = widen(values.at[i]);
          sums[i] += is_euclidean_ ? value * value : norm_.term(value);
          if (!kIsAlone && value != 0) sums[i] += kSmallest;
        }
      });
    }
    if (size_ == 1) return;
#pragma unroll
    for (Real& sum : sums) sum = grid_.sum(sum);
  }

  // `norms` starts at zero.
  __device__ __forceinline__ void find_norms(const View<Real, 3>& split_sums,
                                             Real (&norms)[kPixels]) const {
    find_sums(split_sums, norms);
    unsigned out_of_range = 0;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const bool is_all_zeros = !kIsAlone && norms[i] == 0;
      out_of_range |= unsigned{!is_all_zeros && norm_.is_out_of_range(norms[i])} << i;
      norms[i] = is_euclidean_ ? sqrt(norms[i]) : norm_.of_sum(norms[i]);
    }
    // The slow path, for each pixel whose sum is out of range.
#pragma unroll 1
    for (; has_pixels && out_of_range != 0; out_of_range &= out_of_range - 1) {
      const int index = __ffs(static_cast<int>(out_of_range)) - 1;
      const Real rescaled = Norm<Real>{is_euclidean_ ? 2 : norm_.degree}.rescaled(
          input_.sizes[1],
          [&](int64_t c) { return widen(input_(image, c, pixel + index * step_)); });
#pragma unroll
      for (int i = 0; i < kPixels; ++i) norms[i] = i == index ? rescaled : norms[i];
    }
  }

  [[nodiscard]] __device__ bool is_euclidean() const { return is_euclidean_; }

 private:
  static constexpr Real kSmallest = std::numeric_limits<Real>::denorm_min();

  const NormGrid& grid_;
  const View<const T, 3>& input_;
  Norm<Real> norm_;
  bool is_euclidean_;
  int size_;
  int64_t step_;  // from one of the pixels to the next
};

// In these kernels, `split_sums` is (B, splits, pixels), and absent if there is only one split.
template <typename T, Access kAccess>
__global__ void __launch_bounds__(kThreads)
    split_sums_kernel(const NormGrid grid, const View<const T, 3> input, int64_t degree,
                      const View<Compute<T>, 3> split_sums) {
  const Group<T, kAccess> group(grid, input, degree);
  Compute<T> sums[kGroupPixels<T, kAccess>] = {};
  group.find_sums({}, sums);
  if (!group.has_pixels || group.rank != 0) return;
#pragma unroll
  for (int i = 0; i < kGroupPixels<T, kAccess>; ++i)
    split_sums(group.image, grid.split(), group.pixel + i) = sums[i];
}

template <typename T, Access kAccess>
__global__ void __launch_bounds__(kThreads)
    norm_kernel(const NormGrid grid, const NormParams<T> p, const View<Compute<T>, 3> split_sums) {
  constexpr int kPixels = kGroupPixels<T, kAccess>;
  const Group<T, kAccess> group(grid, p.input, p.degree);
  Compute<T> norms[kPixels] = {};
  group.find_norms(split_sums, norms);
  if (!group.has_pixels || group.rank != 0) return;
  AlignedArray<T, kPixels> results;
#pragma unroll
  for (int i = 0; i < kPixels; ++i) results.at[i] = narrow<T>(norms[i]);
  group.store(&p.output(group.image, group.pixel), p.output.strides[1], results);
}

// grad_input = grad_output * the norm's derivative. The input is read twice, the second time mostly
// from the cache.
template <typename T, Access kAccess>
__global__ void __launch_bounds__(kThreads)
    norm_backward_kernel(const NormGrid grid, const NormBackwardParams<T> p,
                         const View<Compute<T>, 3> split_sums) {
  using Real = Compute<T>;
  constexpr int kPixels = kGroupPixels<T, kAccess>;
  const Group<T, kAccess> group(grid, p.input, p.degree);
  Real norms[kPixels] = {};
  group.find_norms(split_sums, norms);
  if (!group.has_pixels) return;
  const auto grads = group.load(&p.grad_output(group.image, group.pixel), p.grad_output.strides[1]);
  Real inverses[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i)
    inverses[i] = norms[i] < Norm<Real>::kMinNormal ? 0 : 1 / norms[i];

  const Norm<Real> norm{static_cast<Real>(p.degree)};
  group.for_each_channel([&](int64_t channel, const AlignedArray<T, kPixels>& values) {
    AlignedArray<T, kPixels> results;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const Real value = widen(values.at[i]);
      const Real slope = group.is_euclidean() ? value * inverses[i] : norm.slope(value, norms[i]);
      results.at[i] = narrow<T>(widen(grads.at[i]) * slope);
    }
    group.store(&p.grad_input(group.image, channel, group.pixel), p.grad_input.strides[2], results);
  });
}

// The last dimension is that of the pixels.
template <typename T, int kRank>
bool has_pixel_vectors(const View<T, kRank>& view) {
  return has_vectors(view, kRank - 1, kVectorChannels<T>);
}

struct Division {
  int group_size;
  int64_t splits;
};

// In NHWC, more threads for a pixel make its loads coalesced. In NCHW, they only help to fill the
// GPU.
Division divide_channels(int64_t groups, int64_t channels, bool is_nhwc) {
  constexpr int64_t kThreadsToFillGpu = 1 << 17;
  constexpr int kGroupsPerSector = 8;
  constexpr int kMaxUnsplitChannels = 64;  // for each thread
  constexpr int kMinSplits = 4;            // to pay for a launch
  const int64_t useful = std::max<int64_t>(kThreadsToFillGpu / groups, is_nhwc ? kWarpSize : 1);
  const int64_t threads = std::min(useful, channels / kMinChannelsPerThread);
  // A block with fewer groups would use only a part of each sector.
  const int group_size = subwarp_size_within(
      threads, groups < kGroupsPerSector ? kThreads : kThreads / kGroupsPerSector);
  const int64_t splits = threads / group_size;
  const bool pays = splits >= kMinSplits && channels > kMaxUnsplitChannels * group_size;
  return {group_size, pays ? splits : 1};
}

template <Access kAccess, typename T, template <typename> typename Params>
void launch_norm(const CudaContext& context,
                 void (*kernel)(NormGrid, Params<T>, View<Compute<T>, 3>),
                 const Params<T>& params) {
  constexpr bool kIsForward = std::is_same_v<Params<T>, NormParams<T>>;
  constexpr int kPixels = kGroupPixels<T, kAccess>;
  const auto [images, channels, pixels] = params.input.sizes;
  // The spread pixels of an image's last groups overlap others, which then get the same result
  // twice.
  const int64_t per_image = pixels / kPixels + pixels % kPixels;
  const int64_t groups = images * per_image;
  const bool is_nhwc = params.input.strides[1] == 1;
  const auto [group_size, splits] = divide_channels(groups, channels, is_nhwc);
  const int64_t blocks = ceil_div(groups * group_size, kThreads);
  const auto log2 = [](int power) { return std::countr_zero(static_cast<unsigned>(power)); };
  const NormGrid grid{is_nhwc && kIsForward ? 0 : log2(kThreads / group_size),
                      log2(group_size),
                      per_image,
                      groups,
                      ceil_div(channels, splits),
                      IntDivisor(blocks)};
  View<Compute<T>, 3> split_sums;
  if constexpr (!kIsThin<kAccess>) {
    if (splits > 1) {
      split_sums = {context.scratch<Compute<T>>(images * splits * pixels),
                    {images, splits, pixels},
                    {splits * pixels, pixels, 1}};
      launch(context, split_sums_kernel<T, kAccess>,
             LaunchShape{.blocks = blocks * splits, .threads = kThreads}, grid, params.input,
             params.degree, split_sums);
    }
  }
  launch(context, kernel,
         LaunchShape{.blocks = kIsForward ? blocks : blocks * splits, .threads = kThreads}, grid,
         params, split_sums);
}

// Calls run<access>().
template <typename T, typename Run>
void for_access(const View<const T, 3>& input, int64_t degree, bool others_have_vectors,
                const Run& run) {
  const bool has_vectors = others_have_vectors && has_pixel_vectors(input);
  if (degree != 2) return run.template operator()<Access::kOnePixel>();
  if (input.sizes[1] > kMaxThinChannels) {
    if (has_vectors) return run.template operator()<Access::kVectors>();
    return run.template operator()<Access::kOnePixel>();
  }
  if (has_vectors) return run.template operator()<Access::kThinVectors>();
  if (others_have_vectors && input.strides[2] <= 4)
    return run.template operator()<Access::kThinGathered>();
  run.template operator()<Access::kThinSpread>();
}

}  // namespace

template <typename T>
void channel_norm(const CudaContext& context, const NormParams<T>& p) {
  for_access(p.input, p.degree, has_pixel_vectors(p.output),
             [&]<Access kAccess>() { launch_norm<kAccess>(context, norm_kernel<T, kAccess>, p); });
}

template <typename T>
void channel_norm_backward(const CudaContext& context, const NormBackwardParams<T>& p) {
  const bool others_have_vectors =
      has_pixel_vectors(p.grad_output) && has_pixel_vectors(p.grad_input);
  for_access(p.input, p.degree, others_have_vectors, [&]<Access kAccess>() {
    launch_norm<kAccess>(context, norm_backward_kernel<T, kAccess>, p);
  });
}

#define INSTANTIATE(T)                                                  \
  template void channel_norm(const CudaContext&, const NormParams<T>&); \
  template void channel_norm_backward(const CudaContext&, const NormBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
