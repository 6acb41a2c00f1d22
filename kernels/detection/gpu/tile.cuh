// The gradient of a few pixels, which a warp sums in registers. Each lane has one piece of them.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/gpu/indices.cuh"
#include "kernels/detection/gpu/regions.cuh"

namespace encoding_ops::kernels::detection {

inline constexpr int kTilesPerBlock = 4;  // side by side, so that their rows are whole sectors

template <typename T, bool kHasArgmax>
class Tile {
  using Real = Compute<T>;
  static constexpr int kChannels = kVectorChannels<T>;

 public:
  static constexpr int kRows = sizeof(T) == 2 ? 2 : 4;  // 64 registers either way
  static constexpr int kColumns = 4;
  using Visit = detection::Visit<Real, kRows, kColumns>;

  // The tiles of a block, in shared memory. The pitch is odd in words.
  static constexpr int kWidth = kTilesPerBlock * kColumns;
  static constexpr int kPixels = kRows * kWidth;
  using Turned = T[kChannels][kWarpSize][kPixels + (sizeof(T) == 2 ? 2 : 1)];

  __device__ Tile(int top, int left, int map_width)
      : top_(top), left_(left), map_width_(map_width) {
    for_each_pixel([&](int y, int x) { sums_[y][x] = Real{0}; });
  }

  // The whole warp skips a pixel without weight. That also keeps a NaN from reaching it.
  __device__ __forceinline__ void add(const Visit& visit, const ThreadVector<T>& gradient,
                                      const PieceOfIndices<T>& argmax) {
#pragma unroll
    for (int y = 0; y < kRows; ++y) {
      if (visit.row_weights[y] == 0) continue;
#pragma unroll
      for (int x = 0; x < kColumns; ++x) {
        if (visit.column_weights[x] == 0) continue;
        ThreadVector<T>& sum = sums_[y][x];
        if constexpr (kHasArgmax) {
          const int pixel = (top_ + y) * map_width_ + left_ + x;
#pragma unroll
          for (int i = 0; i < kChannels; ++i) {
            if (argmax.at[i] == pixel) sum.set(i, sum.get(i) + gradient.get(i));
          }
        } else {
          sum = multiply_add(gradient, visit.row_weights[y] * visit.column_weights[x], sum);
        }
      }
    }
  }

  // Sums that are set aside now and then, and start again from zero, do not drift (drift.h).
  struct Aside {
    ThreadVector<T> latest[kRows * kColumns];
    ThreadVector<T> total[kRows * kColumns];
  };

  __device__ __forceinline__ void set_aside(Aside& aside, bool is_first_time) {
    for_each_pixel([&](int y, int x) {
      aside.latest[y * kColumns + x] = sums_[y][x];
      sums_[y][x] = Real{0};
    });
    // Not unrolled, so that both arrays stay in local memory and cost no registers.
#pragma unroll 1
    for (int i = 0; i < kRows * kColumns; ++i)
      aside.total[i] = is_first_time ? aside.latest[i] : aside.total[i] + aside.latest[i];
  }

  __device__ __forceinline__ void take_back(Aside& aside) {
    set_aside(aside, /*is_first_time=*/false);
    for_each_pixel([&](int y, int x) { sums_[y][x] = aside.total[y * kColumns + x]; });
  }

  __device__ __forceinline__ void store_packed(const View<T, 4>& map, int image, int piece) const {
    for_each_pixel([&](int y, int x) {
      if (top_ + y < map.sizes[2] && left_ + x < map.sizes[3]) {
        store_vector(&map(image, piece * kChannels, top_ + y, left_ + x), sums_[y][x].pack(),
                     /*evict_first=*/false);
      }
    });
  }

  // The whole block calls this. It turns its tiles, so that neighbouring lanes write neighbouring
  // pixels.
  __device__ __forceinline__ void store_strided(const View<T, 4>& map, int image, int first_piece,
                                                Turned& turned) const {
    __syncthreads();  // `turned` had another use
    const int indent = warp_index() * kColumns;
    for_each_pixel([&](int y, int x) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        turned[i][lane_index()][y * kWidth + indent + x] = narrow<T>(sums_[y][x].get(i));
      }
    });
    __syncthreads();

    const int pixel = threadIdx.x % kPixels;
    const int y = top_ + pixel / kWidth;
    const int x = left_ - indent + pixel % kWidth;
    if (y >= map.sizes[2] || x >= map.sizes[3]) return;
    const unsigned channels =
        min(kWarpSize * kChannels, static_cast<int>(map.sizes[1]) - first_piece * kChannels);
    T* const to = &map(image, first_piece * kChannels, y, x);
    const int64_t stride = map.strides[1];
#pragma unroll 8
    for (unsigned channel = threadIdx.x / kPixels; channel < channels;
         channel += kTilesPerBlock * kWarpSize / kPixels) {
      to[channel * stride] = turned[channel % kChannels][channel / kChannels][pixel];
    }
  }

 private:
  template <typename Use>
  __device__ __forceinline__ static void for_each_pixel(const Use& use) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) use(i / kColumns, i % kColumns);
  }

  int top_;
  int left_;
  int map_width_;
  ThreadVector<T> sums_[kRows][kColumns];
};

}  // namespace encoding_ops::kernels::detection
