// For each member and channel, a weighted sum of listed pixels.
#pragma once

#include "kernels/core/gpu/mma.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/correlation/gpu/local/tile.cuh"
#include "kernels/correlation/gpu/packed_image.cuh"

namespace encoding_ops::kernels::correlation {

// In shared memory.
template <typename T>
struct WeightedList {
  using Real = Compute<T>;
  static constexpr int kPitch = SumsPlan<T>::kWeightsPitch;

  // Those of one listed pixel for a column of the tile.
  struct alignas(kVectorBytes) Column {
    Real at[kTileHeight];
  };

  int* pixels;
  Real* weights;

  __device__ static WeightedList of(const SumsPlan<T>& plan) {
    extern __shared__ uint4 shared[];
    int* const pixels = reinterpret_cast<int*>(shared);
    return {pixels, reinterpret_cast<Real*>(pixels + plan.longest_list)};
  }
  __device__ static int padded(int length) {
    return (length + SumsPlan<T>::kBatch - 1) & -SumsPlan<T>::kBatch;
  }

  [[nodiscard]] __device__ Real& weight(int position, int member) const {
    return weights[position * kPitch + member];
  }
  [[nodiscard]] __device__ Column& column(int position, int x) const {
    return *reinterpret_cast<Column*>(&weight(position, x * kTileHeight));
  }

  // The whole block calls it.
  __device__ void clear_weights(int length) const {
    for (int i = threadIdx.x; i < length * kPitch / kVectorChannels<Real>; i += kThreads) {
      reinterpret_cast<uint4*>(weights)[i] = {};
    }
  }
};

// A lane holds eight adjacent channels for its column of the tile.
template <typename T>
class TileSums {
  using Real = Compute<T>;
  using Quad = std::conditional_t<sizeof(T) == 2, uint2, uint4>;
  static constexpr int kLaneChannels = 8;

 public:
  // `map` is packed.
  __device__ TileSums(const FeatureMap<T>& map, int64_t image, int range)
      : image_(map, image),
        channels_(static_cast<int>(map.sizes[1])),
        first_channel_(range * SumsPlan<T>::kRangeChannels +
                       warp_index() * SumsPlan<T>::kWarpChannels) {}

  // The whole block calls it. for_each_list(add) fills the list, and calls add(padded length), as
  // often as it needs to. add() starts and ends with a barrier.
  template <typename ForEachList>
  __device__ __forceinline__ void compute(const WeightedList<T>& list,
                                          const ForEachList& for_each_list) {
    // The zeros that make a product dense would spread a NaN, so then the block starts again.
    for (bool is_dense = kUsesTensorCores<T>;; is_dense = false) {
      for_each([](Real& sum, int, int) { sum = 0; });
      for_each_list([&](int length) {
        __syncthreads();
        if (first_channel_ < channels_) {
          is_dense ? add_densely(list, length) : add_exactly(list, length);
        }
        __syncthreads();
      });
      Real total = 0;
      for_each([&](Real& sum, int, int) { total += sum; });
      if (!is_dense || !__syncthreads_or(!isfinite(total))) return;
    }
  }

  template <typename Result>
  __device__ __forceinline__ void write(const View<Result, 4>& to, int64_t image,
                                        const Tile& tile) {
    const Point top = tile.member(Tile::in_lane_column(0));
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
  // Sums beyond the last channel are dropped, so they may read any.
  [[nodiscard]] __device__ int readable(int channel) const {
    return channel < channels_ ? channel : 0;
  }

  // Calls visit(sum, row, number among the lane's channels).
  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
#pragma unroll
      for (int row = 0; row < kTileHeight; ++row) {
        visit(sums_[row / 2][i % 4][row % 2 * 2 + i / 4], row, i);
      }
    }
  }

  // A lane loads four adjacent channels of two pixels of each strip. Product j takes the j-th.
  struct TwoStrips {
    Quad quads[4];

    [[nodiscard]] __device__ __forceinline__ uint32_t widened(int pixel, int j) const {
      uint32_t words[sizeof(T)];
      memcpy(words, &quads[pixel], sizeof(words));
      if constexpr (sizeof(T) == 2) {
        return __float_as_uint(widen_from_pair<T>(words[j / 2], j % 2));
      } else {
        return words[j];
      }
    }
  };

  __device__ __forceinline__ void add_densely(const WeightedList<T>& list, int length) {
    if constexpr (kUsesTensorCores<T>) {
      constexpr int kBatch = SumsPlan<T>::kBatch;
      static_assert(kBatch == 2 * kStrip);
      const int channel = readable(first_channel_ + lane_index() / 4 * 4);
      const int within = lane_index() % 4 * 2;
      const auto load = [&](int first) {
        const auto* const pairs = reinterpret_cast<const int2*>(list.pixels + first + within);
        const int2 pixels[] = {pairs[0], pairs[kStrip / 2]};
        const auto read = [&](int pixel) { return image_.template read<Quad>(pixel, channel); };
        return TwoStrips{
            {read(pixels[0].x), read(pixels[0].y), read(pixels[1].x), read(pixels[1].y)}};
      };
      // One batch is on its way while the other is used.
      TwoStrips even = load(0);
#pragma unroll 1
      for (int first = 0;; first += 2 * kBatch) {
        const TwoStrips odd = load(min(first + kBatch, length - kBatch));
        add_strips(list, first + within, even);
        if (first + kBatch == length) break;
        even = load(min(first + 2 * kBatch, length - kBatch));
        add_strips(list, first + kBatch + within, odd);
        if (first + 2 * kBatch == length) break;
      }
    }
  }

  __device__ __forceinline__ void add_strips(const WeightedList<T>& list, int position,
                                             const TwoStrips& strips) {
    Operand<float, uint4> weights[kTileHeight / 2][2];
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const auto first = list.column(position + strip * kStrip, lane_index() / 4);
      const auto second = list.column(position + strip * kStrip + 1, lane_index() / 4);
#pragma unroll
      for (int row = 0; row < kTileHeight; row += 2) {
        weights[row / 2][strip] =
            make_uint4(__float_as_uint(first.at[row]), __float_as_uint(first.at[row + 1]),
                       __float_as_uint(second.at[row]), __float_as_uint(second.at[row + 1]));
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Operand<T, uint2> listed[] = {make_uint2(strips.widened(0, j), strips.widened(1, j)),
                                          make_uint2(strips.widened(2, j), strips.widened(3, j))};
      mma_accumulate(sums_[0][j], weights[0], listed);
      mma_accumulate(sums_[1][j], weights[1], listed);
    }
  }

  __device__ __forceinline__ void add_exactly(const WeightedList<T>& list, int length) {
    constexpr int kPerPiece = kVectorChannels<T>;
#pragma unroll 2
    for (int position = 0; position < length; ++position) {
      const auto weights = list.column(position, lane_index() / 4);
      ThreadVector<T> pieces[kLaneChannels / kPerPiece];
#pragma unroll
      for (int i = 0; i < kLaneChannels; i += kPerPiece) {
        pieces[i / kPerPiece] = ThreadVector<T>::unpack(
            image_.read(list.pixels[position], readable(lane_channel() + i)));
      }
      for_each([&](Real& sum, int row, int i) {
        if (weights.at[row] != 0) sum += weights.at[row] * pieces[i / kPerPiece].get(i % kPerPiece);
      });
    }
  }

  PackedImage<T> image_;
  int channels_;
  int first_channel_;  // of this warp
  Real sums_[kTileHeight / 2][4][4];
};

}  // namespace encoding_ops::kernels::correlation
