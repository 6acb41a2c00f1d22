// The gradient of one warp's tile, in registers. Each lane holds one vector of channels for every
// pixel of the tile.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/gpu/two_level_sums.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/gpu/argmax_vector.cuh"
#include "kernels/detection/gpu/regions.cuh"

namespace encoding_ops::kernels::detection {

// A block's tiles lie side by side, so that its NCHW rows are at least a 32-byte sector long.
inline constexpr int kTilesPerBlock = 4;

template <typename T, bool kHasArgmax>
class TileAccumulator {
  using Real = Compute<T>;
  static constexpr int kVecSize = kVectorChannels<T>;
  static constexpr int kVectorsPerSum = sizeof(ThreadVector<T>) / sizeof(uint4);

 public:
  static constexpr int kRows = sizeof(T) == 2 ? 2 : 4;  // 64 registers either way
  static constexpr int kColumns = 4;
  using Bin = WeightedBin<Real, kRows, kColumns>;

  // A block's tiles in shared memory, as [element][lane][pixel]. The pitch is an odd number of
  // words (of doubles, for float64), which avoids bank conflicts between lanes.
  static constexpr int kWidth = kTilesPerBlock * kColumns;
  static constexpr int kPixels = kRows * kWidth;
  using TransposeBuffer = T[kVecSize][kWarpSize][kPixels + (sizeof(T) == 2 ? 2 : 1)];

  __device__ TileAccumulator(int top, int left, int map_width) : top_(top), left_(left) {
    clear();
    if constexpr (kHasArgmax) {
      for_each_pixel([&](int y, int x) {
        // The shuffle hides the value, or the compiler would recompute it for every bin.
        pixels_[y][x] = __shfl_sync(kAllLanes, (top + y) * map_width + left + x, 0);
      });
    }
  }

  __device__ __forceinline__ void clear() {
    for_each_pixel([&](int y, int x) { sums_[y][x] = Real{0}; });
  }

  // All lanes have the same bin, so skipping a pixel of zero weight does not diverge. It also keeps
  // a NaN gradient out of pixels that the bin does not touch.
  __device__ __forceinline__ void add(const Bin& bin, const ThreadVector<T>& gradient,
                                      const ArgmaxVector<T>& argmax) {
#pragma unroll
    for (int y = 0; y < kRows; ++y) {
      if (bin.row_weights[y] == 0) continue;
#pragma unroll
      for (int x = 0; x < kColumns; ++x) {
        if (bin.column_weights[x] == 0) continue;
        ThreadVector<T>& sum = sums_[y][x];
        if constexpr (kHasArgmax) {
#pragma unroll
          for (int i = 0; i < kVecSize; ++i) {
            if (argmax.at[i] == pixels_[y][x]) sum.set(i, sum.get(i) + gradient.get(i));
          }
        } else {
          sum = multiply_add(gradient, bin.row_weights[y] * bin.column_weights[x], sum);
        }
      }
    }
  }

  using Totals = TwoLevelSums<ThreadVector<T>, kRows * kColumns>;

  __device__ __forceinline__ auto accumulators() {
    return [this](int i) -> ThreadVector<T>& { return sums_[i / kColumns][i % kColumns]; };
  }

  // A lane's sums as 16-byte vectors, `pitch` apart in scratch memory that other blocks read.
  static constexpr int kSavedVectors = sizeof(ThreadVector<T>[kRows][kColumns]) / sizeof(uint4);

  __device__ __forceinline__ void save(uint4* to, int pitch) const {
    for_each_pixel([&](int y, int x) {
      uint4 vectors[kVectorsPerSum];
      memcpy(vectors, &sums_[y][x], sizeof(vectors));
#pragma unroll
      for (int i = 0; i < kVectorsPerSum; ++i, to += pitch) __stcg(to, vectors[i]);
    });
  }

  __device__ __forceinline__ void add_saved(const uint4* from, int pitch) {
    for_each_pixel([&](int y, int x) {
      uint4 vectors[kVectorsPerSum];
#pragma unroll
      for (int i = 0; i < kVectorsPerSum; ++i, from += pitch) vectors[i] = __ldcg(from);
      ThreadVector<T> saved;
      memcpy(&saved, vectors, sizeof(saved));
      sums_[y][x] = sums_[y][x] + saved;
    });
  }

  __device__ __forceinline__ void store_vectorized(const View<T, 4>& map, int image,
                                                   int vector) const {
    for_each_pixel([&](int y, int x) {
      if (top_ + y < map.sizes[2] && left_ + x < map.sizes[3]) {
        store_vector(&map(image, vector * kVecSize, top_ + y, left_ + x), sums_[y][x].pack(),
                     /*evict_first=*/false);
      }
    });
  }

  // The whole block calls this. It transposes the tiles through shared memory, so that adjacent
  // lanes write adjacent pixels for NCHW, and otherwise adjacent channels.
  __device__ __forceinline__ void store_transposed(const View<T, 4>& map, int image,
                                                   int first_vector,
                                                   TransposeBuffer& buffer) const {
    __syncthreads();  // `buffer` aliases the storage of the main loop
    const int warp_column = warp_index() * kColumns;
    for_each_pixel([&](int y, int x) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        buffer[i][lane_index()][y * kWidth + warp_column + x] = narrow<T>(sums_[y][x].get(i));
      }
    });
    __syncthreads();

    const unsigned channels =
        min(kWarpSize * kVecSize, static_cast<int>(map.sizes[1]) - first_vector * kVecSize);
    if (map.strides[1] == 1) {
#pragma unroll 1
      for (int i = 0; i < kRows * kColumns; ++i) {
        const int y = top_ + i / kColumns;
        const int x = left_ + i % kColumns;
        if (y >= map.sizes[2] || x >= map.sizes[3]) continue;
        const int pixel = i / kColumns * kWidth + warp_column + i % kColumns;
        T* const to = &map(image, first_vector * kVecSize, y, x);
        for (unsigned channel = lane_index(); channel < channels; channel += kWarpSize) {
          to[channel] = buffer[channel % kVecSize][channel / kVecSize][pixel];
        }
      }
      return;
    }
    const int pixel = threadIdx.x % kPixels;
    const int y = top_ + pixel / kWidth;
    const int x = left_ - warp_column + pixel % kWidth;
    if (y >= map.sizes[2] || x >= map.sizes[3]) return;
    T* const to = &map(image, first_vector * kVecSize, y, x);
    const int64_t stride = map.strides[1];
#pragma unroll 8
    for (unsigned channel = threadIdx.x / kPixels; channel < channels;
         channel += kTilesPerBlock * kWarpSize / kPixels) {
      to[channel * stride] = buffer[channel % kVecSize][channel / kVecSize][pixel];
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
  int pixels_[kRows][kColumns];  // as argmax numbers them
  ThreadVector<T> sums_[kRows][kColumns];
};

}  // namespace encoding_ops::kernels::detection
