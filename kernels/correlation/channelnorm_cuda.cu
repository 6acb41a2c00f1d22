// A thread takes one pixel, or 16 bytes of them where the results allow it. With many channels, a
// team of adjacent lanes shares the pixels and takes the channels in turn.
#include <algorithm>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/vectors.h"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/core/integer.h"
#include "kernels/correlation/channelnorm.h"

namespace encoding_ops::kernels::correlation {
namespace {

constexpr int kThreads = 256;

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pixels {
  T at[kCount];

  __device__ static Pixels load(const T* from) { return *reinterpret_cast<const Pixels*>(from); }
  __device__ static Pixels gather(const T* from, int64_t stride) {
    Pixels pixels;
#pragma unroll
    for (int i = 0; i < kCount; ++i) pixels.at[i] = from[i * stride];
    return pixels;
  }
  __device__ void store(T* to) const { *reinterpret_cast<Pixels*>(to) = *this; }
};

struct NormGrid {
  int log2_team;
  int64_t teams_per_image;
  int64_t teams;
  Divisor by_teams_per_image{teams_per_image};
};

// The norms of a team's pixels. Only single pixels take a degree other than 2.
template <typename T, int kCount, bool kGathers>
class TeamNorms {
  using Real = Compute<T>;

 public:
  int64_t image;
  int64_t pixel;
  int rank;
  bool has_pixels;
  Real norms[kCount] = {};

  __device__ __forceinline__ TeamNorms(const NormGrid& grid, const View<const T, 3>& input,
                                       int64_t degree)
      : input_(input), team_(1 << grid.log2_team), is_euclidean_(kCount > 1 || degree == 2) {
    const int64_t number = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> grid.log2_team;
    image = number / grid.by_teams_per_image;
    pixel = (number - image * grid.teams_per_image) * kCount;
    rank = threadIdx.x & (team_ - 1);
    has_pixels = number < grid.teams;

    const Norm<Real> norm{static_cast<Real>(degree)};
    for_each_channel([&](int64_t /*channel*/, const Pixels<T, kCount>& values) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Real value = widen(values.at[i]);
        norms[i] += is_euclidean_ ? value * value : norm.term(value);
      }
    });
    unsigned out_of_range = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      subwarp_sum(team_, norms[i]);
      out_of_range |= unsigned{norm.is_out_of_range(norms[i])} << i;
      norms[i] = is_euclidean_ ? sqrt(norms[i]) : norm.of_sum(norms[i]);
    }
#pragma unroll 1
    for (; has_pixels && out_of_range != 0; out_of_range &= out_of_range - 1) {
      const int index = __ffs(static_cast<int>(out_of_range)) - 1;
      const Real rescaled = Norm<Real>{is_euclidean_ ? 2 : norm.degree}.rescaled(
          input.sizes[1], [&](int64_t c) { return widen(input(image, c, pixel + index)); });
#pragma unroll
      for (int i = 0; i < kCount; ++i) norms[i] = i == index ? rescaled : norms[i];
    }
  }

  [[nodiscard]] __device__ bool is_euclidean() const { return is_euclidean_; }

  // Of this thread. A batch's loads are in flight together.
  template <typename Use>
  __device__ __forceinline__ void for_each_channel(const Use& use) const {
    constexpr int kBatch = 4;
    const int64_t channels = has_pixels ? input_.sizes[1] : 0;
    const T* from = &input_(image, rank, pixel);
#pragma unroll 1
    for (int64_t first = rank; first < channels; first += kBatch * team_) {
      Pixels<T, kCount> values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from += team_ * input_.strides[1]) {
        if (i * team_ >= channels - first) continue;
        values[i] = kGathers ? Pixels<T, kCount>::gather(from, input_.strides[2])
                             : Pixels<T, kCount>::load(from);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * team_ < channels - first) use(first + i * team_, values[i]);
      }
    }
  }

 private:
  const View<const T, 3>& input_;
  int team_;
  bool is_euclidean_;
};

template <typename T, int kCount, bool kGathers>
__global__ void __launch_bounds__(kThreads)
    norm_kernel(const NormGrid grid, const NormParams<T> p) {
  const TeamNorms<T, kCount, kGathers> team(grid, p.input, p.degree);
  if (!team.has_pixels || team.rank != 0) return;
  Pixels<T, kCount> results;
#pragma unroll
  for (int i = 0; i < kCount; ++i) results.at[i] = narrow<T>(team.norms[i]);
  results.store(&p.output(team.image, team.pixel));
}

// The input is read twice, the second time mostly from the cache.
template <typename T, int kCount, bool kGathers>
__global__ void __launch_bounds__(kThreads)
    norm_backward_kernel(const NormGrid grid, const NormBackwardParams<T> p) {
  using Real = Compute<T>;
  const TeamNorms<T, kCount, kGathers> team(grid, p.input, p.degree);
  if (!team.has_pixels) return;
  const auto grads = Pixels<T, kCount>::load(&p.grad_output(team.image, team.pixel));
  Real inverses[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    inverses[i] = team.norms[i] < Norm<Real>::kLeastNormal ? 0 : 1 / team.norms[i];

  const Norm<Real> norm{static_cast<Real>(p.degree)};
  team.for_each_channel([&](int64_t channel, const Pixels<T, kCount>& values) {
    Pixels<T, kCount> results;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Real value = widen(values.at[i]);
      const Real slope =
          team.is_euclidean() ? value * inverses[i] : norm.slope(value, team.norms[i]);
      results.at[i] = narrow<T>(widen(grads.at[i]) * slope);
    }
    results.store(&p.grad_input(team.image, channel, team.pixel));
  });
}

template <typename T>
constexpr int kVector = 16 / sizeof(T);

// The last dimension is that of the pixels.
template <typename T, int kRank>
bool has_pixel_vectors(const View<T, kRank>& view) {
  return has_vectors(view, kRank - 1, kVector<T>);
}

// A channels-last image or flow has too little in a pixel for a thread.
template <typename T>
bool is_worth_gathering(const View<T, 3>& input) {
  return input.strides[2] <= 4;
}

template <typename Params>
void launch_norm(const CudaContext& context, void (*kernel)(NormGrid, Params), int pixels_per_team,
                 const Params& params) {
  constexpr int64_t kThreadsThatFillAGpu = 1 << 17;
  const auto& input = params.input;
  const int64_t per_image = input.sizes[2] / pixels_per_team;
  const int64_t teams = input.sizes[0] * per_image;
  const int64_t useful = input.strides[1] == 1 ? kWarpSize : kThreadsThatFillAGpu / teams;
  const auto team =
      static_cast<uint64_t>(clamp(std::min(useful, input.sizes[1] / 4), 1, kWarpSize));
  const NormGrid grid{static_cast<int>(std::bit_width(team)) - 1, per_image, teams};
  launch(context, kernel,
         LaunchShape{.blocks = ceil_div(teams << grid.log2_team, kThreads), .threads = kThreads},
         grid, params);
}

}  // namespace

template <typename T>
void channel_norm(const CudaContext& context, const NormParams<T>& p) {
  const bool takes_vectors = p.degree == 2 && has_pixel_vectors(p.output);
  if (takes_vectors && has_pixel_vectors(p.input)) {
    launch_norm(context, norm_kernel<T, kVector<T>, false>, kVector<T>, p);
  } else if (takes_vectors && is_worth_gathering(p.input)) {
    launch_norm(context, norm_kernel<T, kVector<T>, true>, kVector<T>, p);
  } else {
    launch_norm(context, norm_kernel<T, 1, false>, 1, p);
  }
}

template <typename T>
void channel_norm_backward(const CudaContext& context, const NormBackwardParams<T>& p) {
  const bool takes_vectors =
      p.degree == 2 && has_pixel_vectors(p.grad_output) && has_pixel_vectors(p.grad_input);
  if (takes_vectors && has_pixel_vectors(p.input)) {
    launch_norm(context, norm_backward_kernel<T, kVector<T>, false>, kVector<T>, p);
  } else if (takes_vectors && is_worth_gathering(p.input)) {
    launch_norm(context, norm_backward_kernel<T, kVector<T>, true>, kVector<T>, p);
  } else {
    launch_norm(context, norm_backward_kernel<T, 1, false>, 1, p);
  }
}

#define INSTANTIATE(T)                                                  \
  template void channel_norm(const CudaContext&, const NormParams<T>&); \
  template void channel_norm_backward(const CudaContext&, const NormBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
