// A warp's GEMMs, for its n keys and the c channels of one step:
//
//   forward     dots (16 x n) += queries (16 x c) * transpose(keys (n x c))
//   backward    sums (16 x c)  = weights (16 x n) * keys (n x c)
//
// Both keep the 16 x n matrix in registers, in the layout of MMA accumulators. A lane's element
// [fragment][2 * half + i] belongs to mma_row(half) and to its i-th key of that fragment. float32
// takes 3xTF32. Without tensor cores, plain multiply-adds use the same layout.
#pragma once

#include <type_traits>

#include "kernels/core/gpu/mma.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/correlation/gpu/image.cuh"
#include "kernels/correlation/gpu/volume/block.cuh"

namespace encoding_ops::kernels::correlation {

// Loads 32 bytes of channels for two fragments of keys with one ldmatrix. The four words come in
// the pairs that an MMA takes as its B operand: a pair for each fragment, or if kTransposed, for
// each vector of channels.
template <bool kTransposed>
class KeyLoader {
 public:
  __device__ KeyLoader(const WarpKeys& warp_keys, int pitch) {
    const int lane = lane_index();
    const int within_pair = lane / 8 % 2;
    const int pair = lane / 16;
    warp_keys.for_each_fragment<2>([&](int fragment) {
      const int smem_row = warp_keys.smem_row(
          kFragmentPixels * (fragment + (kTransposed ? within_pair : pair)) + lane % 8);
      offsets_[fragment / 2] = smem_row * pitch + (kTransposed ? pair : within_pair) * kVectorBytes;
    });
  }

  __device__ __forceinline__ void load(uint32_t (&words)[4], int fragment,
                                       SharedAddress step) const {
    ldmatrix_x4<kTransposed>(words, step + offsets_[fragment / 2]);
  }

 private:
  int offsets_[WarpKeys::kFragments / 2];
};

// The forward GEMM: the dot products of the subtile's queries with this warp's keys.
template <typename T>
class VolumeGemm {
  using Real = Compute<T>;

 public:
  Real accumulators[WarpKeys::kFragments][4] = {};

  __device__ VolumeGemm(const BlockContext& block, const WarpKeys& warp_keys, int pitch)
      : block_(block), warp_keys_(warp_keys), key_loader_(warp_keys, pitch), pitch_(pitch) {}

  __device__ __forceinline__ void add_step(SharedAddress step) {
    if constexpr (kUsesTensorCores<T>) {
      const int query_offset =
          block_.pixel_of(lane_index() % 16) * pitch_ + lane_index() / 16 * kVectorBytes;
      add_32_bytes(step, query_offset);
      add_32_bytes(step + 32, query_offset);
    } else {
#pragma unroll 1
      for (int offset = 0; offset < kStepBytes; offset += kVectorBytes) add_vector(step + offset);
    }
  }

 private:
  __device__ __forceinline__ void add_32_bytes(SharedAddress start, int query_offset) {
    uint32_t words[4];
    ldmatrix_x4<false>(words, start + query_offset);
    const uint4 queries{words[0], words[1], words[2], words[3]};
    const uint4 queries_low = tf32_low_part(queries);
    warp_keys_.for_each_fragment<2>([&](int fragment) {
      key_loader_.load(words, fragment, start);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 keys{words[2 * i], words[2 * i + 1]};
        if constexpr (sizeof(T) == 2) {
          mma_16_bit<T>(accumulators[fragment + i], queries, keys);
        } else {
          // Tensor cores truncate as they accumulate, so the running sum is added outside them.
          float sum[4] = {};
          mma_tf32(sum, queries_low, keys);
          mma_tf32(sum, queries, tf32_low_part(keys));
          mma_tf32(sum, queries, keys);
#pragma unroll
          for (int j = 0; j < 4; ++j) accumulators[fragment + i][j] += sum[j];
        }
      }
    });
  }

  __device__ __forceinline__ void add_vector(SharedAddress start) {
    const auto load = [&](int smem_row) {
      return ThreadVector<T>::unpack(load_shared(start + smem_row * pitch_));
    };
    const ThreadVector<T> queries[] = {load(block_.pixel_of(BlockContext::mma_row(0))),
                                       load(block_.pixel_of(BlockContext::mma_row(1)))};
    warp_keys_.for_each_fragment([&](int fragment) {
      const int2 smem_rows = warp_keys_.lane_smem_rows(fragment);
      const ThreadVector<T> keys[] = {load(smem_rows.x), load(smem_rows.y)};
#pragma unroll
      for (int j = 0; j < 4; ++j) accumulators[fragment][j] += (queries[j / 2] * keys[j % 2]).sum();
    });
  }

  const BlockContext& block_;
  const WarpKeys& warp_keys_;
  KeyLoader<false> key_loader_;
  int pitch_;
};

// Two adjacent elements in a row of the staging buffer.
template <typename Element>
struct Pair {
  Element at[2];
};

// The backward GEMM: for each query, a weighted sum of this warp's keys. Weight is T, or its
// compute type. Weights wider than T are not rounded to T, but take a high and a low TF32 part.
template <typename T, typename Weight>
class VolumeGradientGemm {
  using Real = Compute<T>;
  static constexpr bool kUses16BitMma = kUsesTensorCores<T> && sizeof(Weight) == 2;

 public:
  // Loads the weights into registers. weights(fragment, half) gives a Pair<Weight>.
  template <typename Weights>
  __device__ __forceinline__ VolumeGradientGemm(const BlockContext& block,
                                                const WarpKeys& warp_keys, int pitch,
                                                const Weights& weights)
      : warp_keys_(warp_keys), key_loader_(warp_keys, pitch), pitch_(pitch) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pixel = block.pixel_of(BlockContext::mma_row(half));
      partials_[half] =
          block.partials() + (block.split() * block.tiling().pixels() + pixel) * kPartialPitch<T>;
    }
    warp_keys.for_each_fragment([&](int fragment) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Pair<Weight> pair = weights(fragment, half);
        if constexpr (kUses16BitMma) {
          memcpy(&weights_[fragment][half], &pair, sizeof(pair));
        } else {
          weights_[fragment][2 * half] = widen(pair.at[0]);
          weights_[fragment][2 * half + 1] = widen(pair.at[1]);
        }
      }
    });
  }

  // Multiplies one step, and stores this split's partial sums in shared memory.
  __device__ __forceinline__ void write_step(SharedAddress step) const {
    if constexpr (!kUsesTensorCores<T>) {
#pragma unroll 1
      for (int vector = 0; vector < kStepBytes / kVectorBytes; ++vector) write_vector(step, vector);
    } else if constexpr (sizeof(T) == 2) {
      write_16_bit_step(step);
    } else {
      write_float_step(step);
    }
  }

 private:
  // The A operand of a TF32 MMA. The instruction expects a lane to hold columns j and j + 4, and
  // ours holds two adjacent keys. That only permutes K, which is harmless since B does the same.
  [[nodiscard]] __device__ __forceinline__ uint4 wide_weights(int fragment) const {
    return {__float_as_uint(weights_[fragment][0]), __float_as_uint(weights_[fragment][2]),
            __float_as_uint(weights_[fragment][1]), __float_as_uint(weights_[fragment][3])};
  }

  __device__ __forceinline__ void write_16_bit_step(SharedAddress step) const {
    float sums[4][4] = {};  // an accumulator fragment for each eight channels
    warp_keys_.for_each_fragment<2>([&](int fragment) {
      uint32_t words[2][4];
      key_loader_.load(words[0], fragment, step);
      key_loader_.load(words[1], fragment, step + 32);
      if constexpr (kUses16BitMma) {
        const uint4 weights{weights_[fragment][0], weights_[fragment][1], weights_[fragment + 1][0],
                            weights_[fragment + 1][1]};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          mma_16_bit<T>(sums[j], weights, {words[j / 2][j % 2 * 2], words[j / 2][j % 2 * 2 + 1]});
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint4 weights = wide_weights(fragment + i);
          const uint4 weights_low = tf32_low_part(weights);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const uint32_t pair = words[j / 2][j % 2 * 2 + i];  // TF32 holds these exactly
            const uint2 keys{__float_as_uint(widen_from_pair<T>(pair, 0)),
                             __float_as_uint(widen_from_pair<T>(pair, 1))};
            mma_tf32(sums[j], weights_low, keys);
            mma_tf32(sums[j], weights, keys);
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

  // One MMA takes the even channels and another the odd ones, so that a lane loads two channels at
  // once.
  __device__ __forceinline__ void write_float_step(SharedAddress step) const {
    float sums[2][4] = {};
    float corrections[2][4] = {};
    const SharedAddress start = step + lane_index() / 4 * sizeof(uint2);
    warp_keys_.for_each_fragment([&](int fragment) {
      const int2 smem_rows = warp_keys_.lane_smem_rows(fragment);
      const auto first = load_shared<uint2>(start + smem_rows.x * pitch_);
      const auto second = load_shared<uint2>(start + smem_rows.y * pitch_);
      const uint2 keys[] = {{first.x, second.x}, {first.y, second.y}};
      const uint4 weights = wide_weights(fragment);
      const uint4 weights_low = tf32_low_part(weights);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        mma_tf32(corrections[j], weights_low, keys[j]);
        mma_tf32(sums[j], weights, keys[j]);
        mma_tf32(corrections[j], weights, tf32_low_part(keys[j]));
      }
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto sum = [&](int j, int i) {
        return sums[j][2 * half + i] + corrections[j][2 * half + i];
      };
      store_shared(partials_[half] + lane_index() % 4 * sizeof(float4),
                   float4{sum(0, 0), sum(1, 0), sum(0, 1), sum(1, 1)});
    }
  }

  __device__ __forceinline__ void write_vector(SharedAddress step, int vector) const {
    const auto load_key = [&](int smem_row) {
      return ThreadVector<T>::unpack(load_shared(step + vector * kVectorBytes + smem_row * pitch_));
    };
    ThreadVector<T> sums[] = {Real{0}, Real{0}};
    warp_keys_.for_each_fragment([&](int fragment) {
      const int2 smem_rows = warp_keys_.lane_smem_rows(fragment);
      const ThreadVector<T> values[] = {load_key(smem_rows.x), load_key(smem_rows.y)};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[j / 2] =
            multiply_add(ThreadVector<T>(weights_[fragment][j]), values[j % 2], sums[j / 2]);
      }
    });
#pragma unroll
    for (int i = 0; i < 2 * ThreadVector<T>::kLanes; ++i) {
      const Real sum = sum_lanes<1, 4>(sums[i % 2].get(i / 2));
      const int channel = vector * ThreadVector<T>::kLanes + i / 2;
      if (lane_index() % 4 == 0) store_shared(partials_[i % 2] + channel * sizeof(Real), sum);
    }
  }

  const WarpKeys& warp_keys_;
  KeyLoader<true> key_loader_;
  int pitch_;
  SharedAddress partials_[2];
  std::conditional_t<kUses16BitMma, uint32_t[2], Real[4]> weights_[WarpKeys::kFragments];
};

}  // namespace encoding_ops::kernels::correlation
