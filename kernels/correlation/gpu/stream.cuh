// Streams the channels of a block's pixels through their slots, whatever the maps' strides.
#pragma once

#include "kernels/correlation/correlation.h"
#include "kernels/correlation/gpu/block.cuh"

namespace encoding_ops::kernels::correlation {

// One image of a feature map.
template <typename T>
struct Image {
  const T* data;
  int64_t channel_stride;
  int64_t pixel_stride;

  __device__ static Image of(const FeatureMap<T>& map, int64_t image, int first_channel = 0) {
    return {&map(image, first_channel, 0, 0), map.strides[1], map.strides[3]};
  }
  [[nodiscard]] __device__ const T* address(int pixel, int channel) const {
    return data + pixel * pixel_stride + channel * channel_stride;
  }
  [[nodiscard]] __device__ Compute<T> at(int pixel, int channel) const {
    return widen(*address(pixel, channel));
  }
};

template <typename T>
struct Operands {
  Image<T> own;  // fills the first `own_slots`, which may be none
  Image<T> listed;
  int own_slots;
  int channels;
  int mode;  // both pass is_packed()

  [[nodiscard]] __device__ Image<T> of_slot(int slot) const {
    return slot < own_slots ? own : listed;
  }
};

// Reads the first `count` channels from `from`, and pads them with zeros.
template <typename T, int kPieces>
__device__ __forceinline__ void read_pieces(uint4 (&pieces)[kPieces], const T* from, int64_t stride,
                                            int count) {
  constexpr int kCount = kPieces * kPieceChannels<T>;
  T values[kCount];
  if (count >= kCount) {
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += stride) values[i] = *from;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += stride) values[i] = i < count ? *from : T{};
  }
  memcpy(pieces, values, sizeof(values));
}

// A *round* is as many steps as fit. Where copies are asynchronous, two rounds take turns.
template <typename T>
class ChannelStream {
 public:
  // Slot number `slots` holds zeros.
  __device__ ChannelStream(const Block& block, const Operands<T>& operands, int slots)
      : block_(block), operands_(operands), slots_(slots) {
    const int steps = (operands.channels + kStepChannels<T> - 1) / kStepChannels<T>;
    const int room = block.plan.shared.bytes - block.plan.shared.slots;
    const auto wants_two = [&] { return operands.mode != 0 && steps_ < steps; };
    while (steps_ > 1 &&
           (steps_ >= 2 * steps || buffer_bytes() * (wants_two() ? 2 : 1) > room)) {
      steps_ /= 2;
    }
    overlaps_ = wants_two() && 2 * buffer_bytes() <= room;
  }

  [[nodiscard]] __device__ int pitch() const { return slot_pitch(steps_); }

  // Calls use(address in slot 0, first channel) for each step. It starts with a barrier.
  template <typename Use>
  __device__ __forceinline__ void run(const Use& use) const {
    const int per_round = steps_ * kStepChannels<T>;
    const int lead = overlaps_ ? per_round : 0;
    SharedAddress filling = block_.shared + block_.plan.shared.slots;
    SharedAddress ready = filling + (overlaps_ ? buffer_bytes() : 0);
    for (int first = -lead; first < operands_.channels; first += per_round) {
      wait_for_block();
      if (first + lead < operands_.channels) fill(filling, first + lead);
      if (!overlaps_) wait_for_block();
      const int end = min(first + per_round, operands_.channels);
      SharedAddress step = ready;
      for (int channel = max(first, 0); channel < end; channel += kStepChannels<T>) {
        use(step, channel);
        step += kStepBytes;
      }
      const SharedAddress filled = filling;
      filling = ready;
      ready = filled;
    }
  }

 private:
  static constexpr int kStepPieces = kStepBytes / kPieceBytes;

  [[nodiscard]] __device__ int buffer_bytes() const { return (slots_ + 1) * pitch(); }

  __device__ static void wait_for_block() {
    wait_for_copies<0>();
    __syncthreads();
  }

  [[nodiscard]] __device__ const T* address(int slot, int channel) const {
    return operands_.of_slot(slot).address(load_shared<int>(block_.source_of(slot)), channel);
  }

  __device__ __forceinline__ void fill(SharedAddress buffer, int first) const {
    const int left = operands_.channels - first;
    const int steps = min(steps_, (left + kStepChannels<T> - 1) / kStepChannels<T>);
    if (threadIdx.x < steps * kStepPieces) {
      store_shared(buffer + slots_ * pitch() + threadIdx.x * kPieceBytes, uint4{});
    }
    if (operands_.mode == 1) {
      copy_pieces(buffer, first, steps);
    } else if (sizeof(T) > 2 && operands_.mode == 2) {
      copy_elements(buffer, first, steps);
    } else {
      transpose(buffer, first, steps);
    }
    commit_copies();
  }

  __device__ __forceinline__ void copy_pieces(SharedAddress buffer, int first, int steps) const {
    const int log2_pieces = __ffs(steps_ * kStepPieces) - 1;
    const int piece = threadIdx.x & (steps_ * kStepPieces - 1);
    if (piece >= steps * kStepPieces) return;
    const int channel = first + piece * kPieceChannels<T>;
#pragma unroll 2
    for (int slot = threadIdx.x >> log2_pieces; slot < slots_; slot += kThreads >> log2_pieces) {
      const SharedAddress to = buffer + slot * pitch() + piece * kPieceBytes;
      if (channel < operands_.channels) {
        copy_async(to, address(slot, channel));
      } else {
        store_shared(to, uint4{});
      }
    }
  }

  // A warp's copy covers one piece of adjacent slots.
  __device__ __forceinline__ void copy_elements(SharedAddress buffer, int first, int steps) const {
    if constexpr (sizeof(T) > 2) {
      constexpr int kLanes = kPieceChannels<T>;
      const int within = threadIdx.x % kLanes;
      const int pieces = steps * kStepPieces;
      const int filled = min(pieces, (operands_.channels - first - within + kLanes - 1) / kLanes);
      for (int slot = threadIdx.x / kLanes; slot < slots_; slot += kThreads / kLanes) {
        const int64_t stride = kLanes * operands_.of_slot(slot).channel_stride;
        const T* from = address(slot, first + within);
        const SharedAddress to = buffer + slot * pitch() + within * sizeof(T);
#pragma unroll 4
        for (int piece = 0; piece < filled; ++piece, from += stride) {
          copy_element_async(to + piece * kPieceBytes, from);
        }
#pragma unroll 1
        for (int piece = filled; piece < pieces; ++piece) store_shared(to + piece * kPieceBytes, T{});
      }
    }
  }

  // Lanes take adjacent slots, which are mostly adjacent pixels.
  __device__ __forceinline__ void transpose(SharedAddress buffer, int first, int steps) const {
    const SmallDivisor by_slots(slots_);
#pragma unroll 1
    for (int item = threadIdx.x; item < slots_ * steps; item += kThreads) {
      const int step = item / by_slots;
      const int slot = item - step * slots_;
      const int channel = first + step * kStepChannels<T>;
      uint4 pieces[kStepPieces];
      read_pieces(pieces, address(slot, channel), operands_.of_slot(slot).channel_stride,
                  operands_.channels - channel);
#pragma unroll
      for (int i = 0; i < kStepPieces; ++i) {
        store_shared(buffer + slot * pitch() + step * kStepBytes + i * kPieceBytes, pieces[i]);
      }
    }
  }

  const Block& block_;
  const Operands<T>& operands_;
  int slots_;
  int steps_ = kMostStepsPerRound;
  bool overlaps_;
};

}  // namespace encoding_ops::kernels::correlation
