// The GEMM of both maps' gradients: for each pixel of a tile, a weighted sum of listed pixels of
// the other map.
#pragma once

#include "kernels/core/drift.h"
#include "kernels/core/gpu/mma.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/gpu/two_level_sums.cuh"
#include "kernels/correlation/gpu/local/tile.cuh"
#include "kernels/correlation/gpu/nhwc_image.cuh"

namespace encoding_ops::kernels::correlation {

// The list in shared memory. plan.h has the layout.
template <typename T>
struct WeightedList {
  using Real = Compute<T>;
  static constexpr int kPitch = GradientPlan<T>::kWeightsPitch;

  // One listed pixel's weights for a column of the tile.
  struct alignas(kVectorBytes) Column {
    Real at[kTileHeight];
  };

  int* pixels;
  Real* weights;

  __device__ static WeightedList of(const GradientPlan<T>& plan) {
    extern __shared__ uint4 shared[];
    int* const pixels = reinterpret_cast<int*>(shared);
    return {pixels, reinterpret_cast<Real*>(pixels + plan.max_list_length)};
  }
  __device__ static int padded(int length) {
    return (length + GradientPlan<T>::kStagePixels - 1) & -GradientPlan<T>::kStagePixels;
  }

  [[nodiscard]] __device__ Real& weight(int position, int tile_pixel) const {
    return weights[position * kPitch + tile_pixel];
  }
  [[nodiscard]] __device__ Column& column(int position, int x) const {
    return *reinterpret_cast<Column*>(&weight(position, x * kTileHeight));
  }

  // The whole block must call it.
  __device__ void clear_weights(int length) const {
    for (int i = threadIdx.x; i < length * kPitch / kVectorChannels<Real>; i += kThreads) {
      reinterpret_cast<uint4*>(weights)[i] = {};
    }
  }
};

// gradient (32 pixels x channels) = weights (32 x list) * listed pixels (list x channels).
//
// A warp owns 32 channels, and a lane the accumulators of eight adjacent channels for its column of
// the tile. The weights come from shared memory, and take a high and a low TF32 part. The listed
// pixels come from global memory in stages of 16, double-buffered in registers.
template <typename T>
class LocalGradientGemm {
  using Real = Compute<T>;
  using FourChannels = std::conditional_t<sizeof(T) == 2, uint2, uint4>;
  static constexpr int kLaneChannels = 8;

 public:
  // `map` is compact NHWC.
  __device__ LocalGradientGemm(const FeatureMap<T>& map, int64_t image, int channel_chunk)
      : image_(map, image),
        channels_(static_cast<int>(map.sizes[1])),
        first_channel_(channel_chunk * GradientPlan<T>::kBlockChannels +
                       warp_index() * GradientPlan<T>::kWarpChannels) {}

  // The whole block must call it. for_each_list(add) fills the list and calls add(padded length),
  // as often as it needs to. add() starts and ends with a barrier.
  template <typename ForEachList>
  __device__ __forceinline__ void compute(const WeightedList<T>& list,
                                          const ForEachList& for_each_list) {
    // The GEMM multiplies pixels outside a window by zero, and 0 * Inf is NaN. So if any sum is not
    // finite, the block starts again term by term, skipping the zero weights.
    for (bool uses_mma = kUsesTensorCores<T>;; uses_mma = false) {
      for_each([](Real& sum, int, int) { sum = 0; });
      // Any number of queries may look at one key, so a sum may have millions of terms.
      TwoLevelSums<Real, kTileHeight * kLaneChannels> totals;
      const auto accumulator = [&](int i) -> Real& {
        return accumulators_[i / 16][i / 4 % 4][i % 4];
      };
      int terms = 0;  // since the last flush
      bool has_flushed = false;
      for_each_list([&](int length) {
        __syncthreads();
        if (first_channel_ < channels_) {
          uses_mma ? add_with_mma(list, length) : add_term_by_term(list, length);
        }
        __syncthreads();
        if ((terms += length) < kPlainTerms) return;
        totals.flush(accumulator, !has_flushed);
        terms = 0;
        has_flushed = true;
      });
      if (has_flushed) totals.restore(accumulator);
      Real checksum = 0;
      for_each([&](Real& sum, int, int) { checksum += sum; });
      if (!uses_mma || !__syncthreads_or(!isfinite(checksum))) return;
    }
  }

  template <typename Result>
  __device__ __forceinline__ void write(const View<Result, 4>& to, int64_t image,
                                        const Tile& tile) {
    const Point top = tile.pixel(Tile::in_lane_column(0));
    const int rows = top.x < frame_of(to).x ? frame_of(to).y - top.y : 0;
    Result* const first = &to(image, lane_channel(), top.y, top.x);
    for_each([&](Real& sum, int row, int i) {
      store_if(row < rows && i < channels_ - lane_channel(),
               first + i * to.strides[1] + row * to.strides[2], narrow<Result>(sum));
    });
  }

 private:
  [[nodiscard]] __device__ int lane_channel() const {
    return first_channel_ + lane_index() % 4 * kLaneChannels;
  }
  // Sums beyond the last channel are never stored, so they read channel 0 and need no predicate.
  [[nodiscard]] __device__ int safe_channel(int channel) const {
    return channel < channels_ ? channel : 0;
  }

  // Calls visit(sum, row, number among the lane's channels).
  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
#pragma unroll
      for (int row = 0; row < kTileHeight; ++row) {
        visit(accumulators_[row / 2][i % 4][row % 2 * 2 + i / 4], row, i);
      }
    }
  }

  // Two fragments. A lane loads four adjacent channels of two pixels of each, and MMA j takes the
  // j-th of those channels.
  struct Stage {
    FourChannels pixels[4];

    [[nodiscard]] __device__ __forceinline__ uint32_t widened(int pixel, int j) const {
      uint32_t words[sizeof(T)];
      memcpy(words, &pixels[pixel], sizeof(words));
      if constexpr (sizeof(T) == 2) {
        return __float_as_uint(widen_from_pair<T>(words[j / 2], j % 2));
      } else {
        return words[j];
      }
    }
  };

  __device__ __forceinline__ void add_with_mma(const WeightedList<T>& list, int length) {
    if constexpr (kUsesTensorCores<T>) {
      constexpr int kStagePixels = GradientPlan<T>::kStagePixels;
      static_assert(kStagePixels == 2 * kFragmentPixels);
      const int channel = safe_channel(first_channel_ + lane_index() / 4 * 4);
      const int within = lane_index() % 4 * 2;
      const auto load = [&](int first) {
        const auto* const pairs = reinterpret_cast<const int2*>(list.pixels + first + within);
        const int2 pixels[] = {pairs[0], pairs[kFragmentPixels / 2]};
        const auto read = [&](int pixel) {
          return image_.template read<FourChannels>(pixel, channel);
        };
        return Stage{{read(pixels[0].x), read(pixels[0].y), read(pixels[1].x), read(pixels[1].y)}};
      };
      // Each stage is loaded while the one before is multiplied.
      Stage even = load(0);
#pragma unroll 1
      for (int first = 0;; first += 2 * kStagePixels) {
        const Stage odd = load(min(first + kStagePixels, length - kStagePixels));
        multiply_stage(list, first + within, even);
        if (first + kStagePixels == length) break;
        even = load(min(first + 2 * kStagePixels, length - kStagePixels));
        multiply_stage(list, first + kStagePixels + within, odd);
        if (first + 2 * kStagePixels == length) break;
      }
    }
  }

  __device__ __forceinline__ void multiply_stage(const WeightedList<T>& list, int position,
                                                 const Stage& stage) {
    Operand<float, uint4> weights[kTileHeight / 2][2];
#pragma unroll
    for (int fragment = 0; fragment < 2; ++fragment) {
      const auto first = list.column(position + fragment * kFragmentPixels, lane_index() / 4);
      const auto second = list.column(position + fragment * kFragmentPixels + 1, lane_index() / 4);
#pragma unroll
      for (int row = 0; row < kTileHeight; row += 2) {
        weights[row / 2][fragment] =
            make_uint4(__float_as_uint(first.at[row]), __float_as_uint(first.at[row + 1]),
                       __float_as_uint(second.at[row]), __float_as_uint(second.at[row + 1]));
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Operand<T, uint2> listed[] = {make_uint2(stage.widened(0, j), stage.widened(1, j)),
                                          make_uint2(stage.widened(2, j), stage.widened(3, j))};
      mma_accumulate(accumulators_[0][j], weights[0], listed);
      mma_accumulate(accumulators_[1][j], weights[1], listed);
    }
  }

  __device__ __forceinline__ void add_term_by_term(const WeightedList<T>& list, int length) {
    constexpr int kVecSize = kVectorChannels<T>;
#pragma unroll 2
    for (int position = 0; position < length; ++position) {
      const auto weights = list.column(position, lane_index() / 4);
      ThreadVector<T> vectors[kLaneChannels / kVecSize];
#pragma unroll
      for (int i = 0; i < kLaneChannels; i += kVecSize) {
        vectors[i / kVecSize] = ThreadVector<T>::unpack(
            image_.read(list.pixels[position], safe_channel(lane_channel() + i)));
      }
      for_each([&](Real& sum, int row, int i) {
        if (weights.at[row] != 0) sum += weights.at[row] * vectors[i / kVecSize].get(i % kVecSize);
      });
    }
  }

  NhwcImage<T> image_;
  int channels_;
  int first_channel_;  // of this warp
  Real accumulators_[kTileHeight / 2][4][4];
};

}  // namespace encoding_ops::kernels::correlation
