// A warp's two dense products. Both have a 16 x list matrix in registers: at[strip][2 * half + i]
// belongs to member(half) and to the lane's i-th pixel of the strip.
#pragma once

#include <type_traits>

#include "kernels/core/gpu/mma.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/correlation/gpu/image.cuh"
#include "kernels/correlation/gpu/volume/block.cuh"

namespace encoding_ops::kernels::correlation {

// Where this lane points ldmatrix_x4(), for 32 bytes of two strips. The words come in the pairs
// that a product takes: of one strip, or if transposed, of one piece.
template <bool kTransposed>
class StripRows {
 public:
  __device__ StripRows(const WarpList& list, int pitch) {
    const int lane = lane_index();
    const int within_pair = lane / 8 % 2;
    const int pair = lane / 16;
    list.for_each_strip<2>([&](int strip) {
      const int slot = list.slot(8 * (strip + (kTransposed ? within_pair : pair)) + lane % 8);
      offsets_[strip / 2] = slot * pitch + (kTransposed ? pair : within_pair) * kVectorBytes;
    });
  }

  __device__ __forceinline__ void load(uint32_t (&words)[4], int strip, SharedAddress step) const {
    ldmatrix_x4<kTransposed>(words, step + offsets_[strip / 2]);
  }

 private:
  int offsets_[WarpList::kStrips / 2];
};

// The dot products over channels of the group's own pixels with the listed ones.
template <typename T>
class Dots {
  using Real = Compute<T>;

 public:
  Real at[WarpList::kStrips][4] = {};

  __device__ Dots(const Block& block, const WarpList& list, int pitch)
      : block_(block), list_(list), rows_(list, pitch), pitch_(pitch) {}

  __device__ __forceinline__ void add_step(SharedAddress step) {
    if constexpr (kUsesTensorCores<T>) {
      const int own =
          block_.pixel_of(lane_index() % 16) * pitch_ + lane_index() / 16 * kVectorBytes;
      add_32_bytes(step, own);
      add_32_bytes(step + 32, own);
    } else {
#pragma unroll 1
      for (int offset = 0; offset < kStepBytes; offset += kVectorBytes) add_piece(step + offset);
    }
  }

 private:
  __device__ __forceinline__ void add_32_bytes(SharedAddress start, int own_offset) {
    uint32_t words[4];
    ldmatrix_x4<false>(words, start + own_offset);
    const uint4 own{words[0], words[1], words[2], words[3]};
    const uint4 own_rest = tf32_low_part(own);
    list_.for_each_strip<2>([&](int strip) {
      rows_.load(words, strip, start);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 listed{words[2 * i], words[2 * i + 1]};
        if constexpr (sizeof(T) == 2) {
          mma_16_bit<T>(at[strip + i], own, listed);
        } else {
          float sum[4] = {};  // tensor cores truncate, so they are not given the long sum
          mma_tf32(sum, own_rest, listed);
          mma_tf32(sum, own, tf32_low_part(listed));
          mma_tf32(sum, own, listed);
#pragma unroll
          for (int j = 0; j < 4; ++j) at[strip + i][j] += sum[j];
        }
      }
    });
  }

  __device__ __forceinline__ void add_piece(SharedAddress start) {
    const auto piece = [&](int slot) {
      return ThreadVector<T>::unpack(load_shared(start + slot * pitch_));
    };
    const ThreadVector<T> own[] = {piece(block_.pixel_of(Block::member(0))),
                                   piece(block_.pixel_of(Block::member(1)))};
    list_.for_each_strip([&](int strip) {
      const int2 slots = list_.lane_slots(strip);
      const ThreadVector<T> listed[] = {piece(slots.x), piece(slots.y)};
#pragma unroll
      for (int j = 0; j < 4; ++j) at[strip][j] += (own[j / 2] * listed[j % 2]).sum();
    });
  }

  const Block& block_;
  const WarpList& list_;
  StripRows<false> rows_;
  int pitch_;
};

// Two neighbours in a row of the table.
template <typename Element>
struct Pair {
  Element at[2];
};

// For each of the group's pixels, a weighted sum of the listed ones. The weights are exact in
// Weight, which is T or its compute type.
template <typename T, typename Weight>
class WeightedSums {
  using Real = Compute<T>;
  static constexpr bool kNarrow = kUsesTensorCores<T> && sizeof(Weight) == 2;

 public:
  // weights(strip, half) gives a Pair<Weight>.
  template <typename Weights>
  __device__ __forceinline__ WeightedSums(const Block& block, const WarpList& list, int pitch,
                                          const Weights& weights)
      : list_(list), rows_(list, pitch), pitch_(pitch) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pixel = block.pixel_of(Block::member(half));
      partials_[half] =
          block.partials() + (block.split() * block.tiling().pixels() + pixel) * kPartialPitch<T>;
    }
    list.for_each_strip([&](int strip) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Pair<Weight> pair = weights(strip, half);
        if constexpr (kNarrow) {
          memcpy(&at_[strip][half], &pair, sizeof(pair));
        } else {
          at_[strip][2 * half] = widen(pair.at[0]);
          at_[strip][2 * half + 1] = widen(pair.at[1]);
        }
      }
    });
  }

  // Into the block's partial sums.
  __device__ __forceinline__ void write_step(SharedAddress step) const {
    if constexpr (!kUsesTensorCores<T>) {
#pragma unroll 1
      for (int piece = 0; piece < kStepBytes / kVectorBytes; ++piece) write_piece(step, piece);
    } else if constexpr (sizeof(T) == 2) {
      write_16_bit_step(step);
    } else {
      write_float_step(step);
    }
  }

 private:
  // The instruction pairs position j with j + 4. Any pairing will do if both operands share it.
  [[nodiscard]] __device__ __forceinline__ uint4 wide_weights(int strip) const {
    return {__float_as_uint(at_[strip][0]), __float_as_uint(at_[strip][2]),
            __float_as_uint(at_[strip][1]), __float_as_uint(at_[strip][3])};
  }

  __device__ __forceinline__ void write_16_bit_step(SharedAddress step) const {
    float sums[4][4] = {};  // for each eight channels
    list_.for_each_strip<2>([&](int strip) {
      uint32_t words[2][4];
      rows_.load(words[0], strip, step);
      rows_.load(words[1], strip, step + 32);
      if constexpr (kNarrow) {
        const uint4 weights{at_[strip][0], at_[strip][1], at_[strip + 1][0], at_[strip + 1][1]};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          mma_16_bit<T>(sums[j], weights, {words[j / 2][j % 2 * 2], words[j / 2][j % 2 * 2 + 1]});
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint4 weights = wide_weights(strip + i);
          const uint4 rest = tf32_low_part(weights);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const uint32_t pair = words[j / 2][j % 2 * 2 + i];  // exact in TF32
            const uint2 listed{__float_as_uint(widen_from_pair<T>(pair, 0)),
                               __float_as_uint(widen_from_pair<T>(pair, 1))};
            mma_tf32(sums[j], rest, listed);
            mma_tf32(sums[j], weights, listed);
          }
        }
      }
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int j = i / 2;
      const int half = i % 2;
      store_shared(partials_[half] + (8 * j + lane_index() % 4 * 2) * sizeof(float),
                   float2{sums[j][2 * half], sums[j][2 * half + 1]});
    }
  }

  // One product takes the even channels and one the odd, so that a lane loads two at once.
  __device__ __forceinline__ void write_float_step(SharedAddress step) const {
    float sums[2][4] = {};
    float rests[2][4] = {};
    const SharedAddress start = step + lane_index() / 4 * sizeof(uint2);
    list_.for_each_strip([&](int strip) {
      const int2 slots = list_.lane_slots(strip);
      const auto first = load_shared<uint2>(start + slots.x * pitch_);
      const auto second = load_shared<uint2>(start + slots.y * pitch_);
      const uint2 listed[] = {{first.x, second.x}, {first.y, second.y}};
      const uint4 weights = wide_weights(strip);
      const uint4 rest = tf32_low_part(weights);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        mma_tf32(rests[j], rest, listed[j]);
        mma_tf32(sums[j], weights, listed[j]);
        mma_tf32(rests[j], weights, tf32_low_part(listed[j]));
      }
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto sum = [&](int j, int i) { return sums[j][2 * half + i] + rests[j][2 * half + i]; };
      store_shared(partials_[half] + lane_index() % 4 * sizeof(float4),
                   float4{sum(0, 0), sum(1, 0), sum(0, 1), sum(1, 1)});
    }
  }

  __device__ __forceinline__ void write_piece(SharedAddress step, int piece) const {
    const auto listed = [&](int slot) {
      return ThreadVector<T>::unpack(load_shared(step + piece * kVectorBytes + slot * pitch_));
    };
    ThreadVector<T> sums[] = {Real{0}, Real{0}};
    list_.for_each_strip([&](int strip) {
      const int2 slots = list_.lane_slots(strip);
      const ThreadVector<T> values[] = {listed(slots.x), listed(slots.y)};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[j / 2] = multiply_add(ThreadVector<T>(at_[strip][j]), values[j % 2], sums[j / 2]);
      }
    });
#pragma unroll
    for (int i = 0; i < 2 * ThreadVector<T>::kLanes; ++i) {
      const Real sum = sum_lanes<1, 4>(sums[i % 2].get(i / 2));
      const int channel = piece * ThreadVector<T>::kLanes + i / 2;
      if (lane_index() % 4 == 0) store_shared(partials_[i % 2] + channel * sizeof(Real), sum);
    }
  }

  const WarpList& list_;
  StripRows<true> rows_;
  int pitch_;
  SharedAddress partials_[2];
  std::conditional_t<kNarrow, uint32_t[2], Real[4]> at_[WarpList::kStrips];
};

}  // namespace encoding_ops::kernels::correlation
