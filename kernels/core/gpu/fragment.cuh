// 16x16 matrices held by a warp, and their products on tensor cores.
//
// Tensor cores take short numbers, so each operand is split into a high and a low part and the
// product is summed from three. Two TF32 parts keep float32's precision. Two bfloat16 parts keep
// 16 bits at twice the speed, and serve 16-bit data.
#pragma once

#include <type_traits>

#include "kernels/core/dtypes.h"
#include "kernels/core/gpu/mma.cuh"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {

// Each lane has eight values: a pair of neighbours from each 8x8 quarter.
struct Fragment {
  static constexpr int kSide = 16;
  static constexpr int kValues = 8;

  float at[kValues];

  // Of at[i], relative to at[0].
  __device__ static constexpr int row_step(int i) { return i / 2 % 2 * 8; }
  __device__ static constexpr int column_step(int i) { return i / 4 * 8 + i % 2; }
  __device__ static int row(int i) { return lane_index() / 4 + row_step(i); }
  __device__ static int column(int i) { return lane_index() % 4 * 2 + column_step(i); }

  template <typename Function>
  __device__ __forceinline__ static Fragment generate(Function value) {
    Fragment result;
#pragma unroll
    for (int i = 0; i < kValues; ++i) result.at[i] = value(i);
    return result;
  }

  __device__ friend Fragment operator+(const Fragment& a, const Fragment& b) {
    return generate([&](int i) { return a.at[i] + b.at[i]; });
  }
  __device__ friend Fragment operator-(const Fragment& a, const Fragment& b) {
    return generate([&](int i) { return a.at[i] - b.at[i]; });
  }
  // Element by element.
  __device__ friend Fragment multiply_add(const Fragment& a, const Fragment& b, const Fragment& c) {
    return generate([&](int i) { return fmaf(a.at[i], b.at[i], c.at[i]); });
  }
};

// A square in the form in which memory holds a T.
template <typename T>
struct RawFragment {
  static constexpr int kWords = Fragment::kValues * sizeof(T) / sizeof(uint32_t);

  uint32_t words[kWords];

  __device__ static RawFragment of(const Fragment& square) {
    RawFragment result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2) {
        result.words[i] = narrow_pair<T>(square.at[2 * i], square.at[2 * i + 1]);
      } else {
        result.words[i] = __float_as_uint(square.at[i]);
      }
    }
    return result;
  }

  [[nodiscard]] __device__ Fragment values() const {
    return Fragment::generate([&](int i) {
      if constexpr (sizeof(T) == 2) {
        return widen_from_pair<T>(words[i / 2], i % 2);
      } else {
        return __uint_as_float(words[i]);
      }
    });
  }
};

// Which factor of a product a square is meant for. It only saves moves between registers.
enum class Side : uint8_t { kLeft, kRight };

// A row-major matrix of T in shared memory. `row` and `column` count squares.
template <typename T, int kPitchBytes>
struct SharedMatrix {
  SharedAddress start;

  [[nodiscard]] __device__ SharedAddress address(int row, int column) const {
    return start + row * kPitchBytes + column * static_cast<int>(sizeof(T));
  }

  // With kTransposed, a square of the transposed matrix.
  template <bool kTransposed = false, Side kSide = Side::kLeft>
  [[nodiscard]] __device__ __forceinline__ RawFragment<T> load(int row, int column) const {
    const int top = (kTransposed ? column : row) * Fragment::kSide;
    const int left = (kTransposed ? row : column) * Fragment::kSide;
    const int lane = lane_index();
    RawFragment<T> square;
    if constexpr (sizeof(T) == 2) {
      constexpr bool kSwaps = kSide == Side::kRight;
      const SharedAddress mine = kTransposed != kSwaps
                                     ? address(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8)
                                     : address(lane % 16, lane / 16 * 8);
      uint32_t words[4];
      ldmatrix_x4<kTransposed>(words, mine + (address(top, left) - start));
      square = {{words[0], words[kSwaps ? 2 : 1], words[kSwaps ? 1 : 2], words[3]}};
    } else if constexpr (kTransposed) {
#pragma unroll
      for (int i = 0; i < Fragment::kValues; ++i) {
        square.words[i] =
            load_shared<uint32_t>(address(top + Fragment::column(i), left + Fragment::row(i)));
      }
    } else {
#pragma unroll
      for (int i = 0; i < Fragment::kValues; i += 2) {
        const auto pair =
            load_shared<uint2>(address(top + Fragment::row(i), left + Fragment::column(i)));
        square.words[i] = pair.x;
        square.words[i + 1] = pair.y;
      }
    }
    return square;
  }

  __device__ __forceinline__ void store(int row, int column, const RawFragment<T>& square) const {
    if constexpr (sizeof(T) == 2) {
      stmatrix_x4<kPitchBytes>(address(row * Fragment::kSide, column * Fragment::kSide),
                               square.words);
    } else {
#pragma unroll
      for (int i = 0; i < Fragment::kValues; i += 2) {
        store_shared(address(row * Fragment::kSide + Fragment::row(i),
                             column * Fragment::kSide + Fragment::column(i)),
                     uint2{square.words[i], square.words[i + 1]});
      }
    }
  }
};

// What the operands that go with data of type T are split into. float stands for TF32.
template <typename T>
using SplitType = std::conditional_t<sizeof(T) == 2, BFloat16, float>;

template <typename Part>
struct SplitFragment {
  RawFragment<Part> high;
  RawFragment<Part> low;

  __device__ static SplitFragment of(const Fragment& square) {
    RawFragment<Part> high;
    if constexpr (std::is_same_v<Part, float>) {
#pragma unroll
      for (int i = 0; i < Fragment::kValues; ++i) high.words[i] = round_to_tf32(square.at[i]);
    } else {
      high = RawFragment<Part>::of(square);
    }
    return {high, RawFragment<Part>::of(square - high.values())};
  }

  [[nodiscard]] __device__ Fragment values() const { return high.values() + low.values(); }
};

// The functions below do sum += a * transpose(b). Tensor cores truncate each sum, so a long one
// should be added up in pieces.

__device__ __forceinline__ void mma_fragments(Fragment& sum, const RawFragment<BFloat16>& a,
                                              const RawFragment<BFloat16>& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    mma_bfloat16(sum.at + 4 * half, {a.words[0], a.words[1], a.words[2], a.words[3]},
                 {b.words[half], b.words[half + 2]});
  }
}

// The instruction pairs column j with j + 4. Any pairing will do if both operands share it.
__device__ __forceinline__ void mma_fragments(Fragment& sum, const RawFragment<float>& a,
                                              const RawFragment<float>& b) {
#pragma unroll
  for (int i = 0; i < Fragment::kValues; i += 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mma_tf32(sum.at + 4 * half, {a.words[i], a.words[i + 2], a.words[i + 1], a.words[i + 3]},
               {b.words[i + 2 * half], b.words[i + 2 * half + 1]});
    }
  }
}

template <typename Part>
__device__ __forceinline__ void mma_fragments(Fragment& sum, const RawFragment<Part>& a,
                                              const SplitFragment<Part>& b) {
  mma_fragments(sum, a, b.low);
  mma_fragments(sum, a, b.high);
}

template <typename Part>
__device__ __forceinline__ void mma_fragments(Fragment& sum, const SplitFragment<Part>& a,
                                              const RawFragment<Part>& b) {
  mma_fragments(sum, a.low, b);
  mma_fragments(sum, a.high, b);
}

template <typename Part>
__device__ __forceinline__ void mma_fragments(Fragment& sum, const SplitFragment<Part>& a,
                                              const SplitFragment<Part>& b) {
  mma_fragments(sum, a.low, b.high);
  mma_fragments(sum, a.high, b);
}

}  // namespace encoding_ops::kernels
