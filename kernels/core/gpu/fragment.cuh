// 16x16 fragments held in a warp's registers, and their products on tensor cores.
//
// MMA operands have fewer mantissa bits than float32. Each is therefore split into a high and a low
// part, and a product takes three MMAs, dropping the negligible low * low:
//
//   a * b ~ a.low * b.high + a.high * b.low + a.high * b.high
//
// With TF32 parts this is 3xTF32, which keeps float32's precision. With bfloat16 parts it keeps 16
// bits at twice the speed, which is enough for 16-bit data.
#pragma once

#include <type_traits>

#include "kernels/core/dtypes.h"
#include "kernels/core/gpu/mma.cuh"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {

// The layout is that of two m16n8 accumulators side by side, and also that of the A operand of
// m16n8k16, so one product feeds the next without a shuffle. Each lane holds a pair of adjacent
// columns in each 8x8 quadrant. With r = lane / 4 and c = lane % 4 * 2:
//
//                c      c + 1    c + 8    c + 9
//   row r      at[0]    at[1]    at[4]    at[5]
//   row r + 8  at[2]    at[3]    at[6]    at[7]
struct Fragment {
  static constexpr int kSide = 16;
  static constexpr int kValues = 8;

  float at[kValues];

  // The position of at[i]: first relative to at[0], then within the fragment.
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
  // Element-wise, not a matrix product.
  __device__ friend Fragment multiply_add(const Fragment& a, const Fragment& b, const Fragment& c) {
    return generate([&](int i) { return fmaf(a.at[i], b.at[i], c.at[i]); });
  }
};

// A fragment stored as T, in the 32-bit registers that loads and MMAs use: one float or two 16-bit
// values in each.
template <typename T>
struct RawFragment {
  static constexpr int kWords = Fragment::kValues * sizeof(T) / sizeof(uint32_t);

  uint32_t words[kWords];

  __device__ static RawFragment of(const Fragment& fragment) {
    RawFragment result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2) {
        result.words[i] = narrow_pair<T>(fragment.at[2 * i], fragment.at[2 * i + 1]);
      } else {
        result.words[i] = __float_as_uint(fragment.at[i]);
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

// Whether a fragment will be the A (left) or B (right) operand. The values are the same either way,
// but loading them in the order that the MMA wants saves moves between registers.
enum class Side : uint8_t { kLeft, kRight };

// A row-major matrix of T in shared memory. address() counts rows and columns in elements; load()
// and store() count them in fragments.
template <typename T, int kPitchBytes>
struct SharedMatrix {
  SharedAddress start;

  [[nodiscard]] __device__ SharedAddress address(int row, int column) const {
    return start + row * kPitchBytes + column * static_cast<int>(sizeof(T));
  }

  // With kTransposed, loads fragment (row, column) of the transposed matrix.
  template <bool kTransposed = false, Side kSide = Side::kLeft>
  [[nodiscard]] __device__ __forceinline__ RawFragment<T> load(int row, int column) const {
    const int top = (kTransposed ? column : row) * Fragment::kSide;
    const int left = (kTransposed ? row : column) * Fragment::kSide;
    const int lane = lane_index();
    RawFragment<T> fragment;
    if constexpr (sizeof(T) == 2) {
      constexpr bool kSwapsQuadrants = kSide == Side::kRight;
      const SharedAddress lane_row = kTransposed != kSwapsQuadrants
                                         ? address(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8)
                                         : address(lane % 16, lane / 16 * 8);
      uint32_t words[4];
      ldmatrix_x4<kTransposed>(words, lane_row + (address(top, left) - start));
      fragment = {
          {words[0], words[kSwapsQuadrants ? 2 : 1], words[kSwapsQuadrants ? 1 : 2], words[3]}};
    } else if constexpr (kTransposed) {
#pragma unroll
      for (int i = 0; i < Fragment::kValues; ++i) {
        fragment.words[i] =
            load_shared<uint32_t>(address(top + Fragment::column(i), left + Fragment::row(i)));
      }
    } else {
#pragma unroll
      for (int i = 0; i < Fragment::kValues; i += 2) {
        const auto pair =
            load_shared<uint2>(address(top + Fragment::row(i), left + Fragment::column(i)));
        fragment.words[i] = pair.x;
        fragment.words[i + 1] = pair.y;
      }
    }
    return fragment;
  }

  __device__ __forceinline__ void store(int row, int column, const RawFragment<T>& fragment) const {
    if constexpr (sizeof(T) == 2) {
      stmatrix_x4<kPitchBytes>(address(row * Fragment::kSide, column * Fragment::kSide),
                               fragment.words);
    } else {
#pragma unroll
      for (int i = 0; i < Fragment::kValues; i += 2) {
        store_shared(address(row * Fragment::kSide + Fragment::row(i),
                             column * Fragment::kSide + Fragment::column(i)),
                     uint2{fragment.words[i], fragment.words[i + 1]});
      }
    }
  }
};

// The type of the high and low parts for data of type T. float stands for TF32.
template <typename T>
using SplitType = std::conditional_t<sizeof(T) == 2, BFloat16, float>;

// A fragment as high + low, where `low` is the error of rounding to `high`.
template <typename Part>
struct SplitFragment {
  RawFragment<Part> high;
  RawFragment<Part> low;

  __device__ static SplitFragment of(const Fragment& fragment) {
    RawFragment<Part> high;
    if constexpr (std::is_same_v<Part, float>) {
#pragma unroll
      for (int i = 0; i < Fragment::kValues; ++i) high.words[i] = round_to_tf32(fragment.at[i]);
    } else {
      high = RawFragment<Part>::of(fragment);
    }
    return {high, RawFragment<Part>::of(fragment - high.values())};
  }

  [[nodiscard]] __device__ Fragment values() const { return high.values() + low.values(); }
};

// The functions below compute accumulator += a * transpose(b). Tensor cores truncate when they
// accumulate, so the error of a long reduction is biased: add it up in chunks.

__device__ __forceinline__ void mma_fragments(Fragment& accumulator, const RawFragment<BFloat16>& a,
                                              const RawFragment<BFloat16>& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    mma_bfloat16(accumulator.at + 4 * half, {a.words[0], a.words[1], a.words[2], a.words[3]},
                 {b.words[half], b.words[half + 2]});
  }
}

// m16n8k8 expects a lane to hold columns j and j + 4, but a Fragment holds adjacent ones. That only
// permutes the reduction index, in both operands alike, so the product is the same.
__device__ __forceinline__ void mma_fragments(Fragment& accumulator, const RawFragment<float>& a,
                                              const RawFragment<float>& b) {
#pragma unroll
  for (int i = 0; i < Fragment::kValues; i += 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mma_tf32(accumulator.at + 4 * half,
               {a.words[i], a.words[i + 2], a.words[i + 1], a.words[i + 3]},
               {b.words[i + 2 * half], b.words[i + 2 * half + 1]});
    }
  }
}

template <typename Part>
__device__ __forceinline__ void mma_fragments(Fragment& accumulator, const RawFragment<Part>& a,
                                              const SplitFragment<Part>& b) {
  mma_fragments(accumulator, a, b.low);
  mma_fragments(accumulator, a, b.high);
}

template <typename Part>
__device__ __forceinline__ void mma_fragments(Fragment& accumulator, const SplitFragment<Part>& a,
                                              const RawFragment<Part>& b) {
  mma_fragments(accumulator, a.low, b);
  mma_fragments(accumulator, a.high, b);
}

template <typename Part>
__device__ __forceinline__ void mma_fragments(Fragment& accumulator, const SplitFragment<Part>& a,
                                              const SplitFragment<Part>& b) {
  mma_fragments(accumulator, a.low, b.high);
  mma_fragments(accumulator, a.high, b);
}

}  // namespace encoding_ops::kernels
