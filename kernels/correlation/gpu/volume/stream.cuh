// Streams the channels of a block's pixels through their slots, whatever the maps' strides.
#pragma once

#include "kernels/correlation/gpu/box.cuh"
#include "kernels/correlation/gpu/image.cuh"
#include "kernels/correlation/gpu/volume/block.cuh"

namespace encoding_ops::kernels::correlation {

template <typename T>
struct Operands {
  Image<T> own;  // fills the first `own_slots`, which may be none
  Image<T> listed;
  int own_slots;
  int channels;
  bool packed;

  [[nodiscard]] __device__ Image<T> of_slot(int slot) const {
    return slot < own_slots ? own : listed;
  }
};

// A *round* is as many steps as fit. Where copies are asynchronous, two rounds take turns. A thread
// transposes kPiecesAtOnce at a time, with a register for each of their channels.
template <typename T, int kPiecesAtOnce>
class ChannelStream {
 public:
  // Slot number `slots` holds zeros.
  __device__ ChannelStream(const Block& block, const Operands<T>& operands, int slots)
      : block_(block), operands_(operands), slots_(slots) {
    const int steps = (operands.channels + kStepChannels<T> - 1) / kStepChannels<T>;
    const int room = block.plan.shared.bytes - block.plan.shared.slots;
    const auto wants_two = [&] { return operands.packed && steps_ < steps; };
    while (steps_ > 1 && (steps_ >= 2 * steps || buffer_bytes() * (wants_two() ? 2 : 1) > room)) {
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
  [[nodiscard]] __device__ int buffer_bytes() const { return (slots_ + 1) * pitch(); }

  __device__ static void wait_for_block() {
    cp_async_wait<0>();
    __syncthreads();
  }

  [[nodiscard]] __device__ int source_of(int slot) const {
    return load_shared<int>(block_.source_of(slot));
  }

  __device__ __forceinline__ void fill(SharedAddress buffer, int first) const {
    const int left = operands_.channels - first;
    const int steps = min(steps_, (left + kStepChannels<T> - 1) / kStepChannels<T>);
    if (threadIdx.x < steps * kStepPieces) {
      store_shared(buffer + slots_ * pitch() + threadIdx.x * kVectorBytes, uint4{});
    }
    operands_.packed ? copy_pieces(buffer, first, steps) : transpose(buffer, first, steps);
    cp_async_commit();
  }

  __device__ __forceinline__ void copy_pieces(SharedAddress buffer, int first, int steps) const {
    const int log2_pieces = __ffs(steps_ * kStepPieces) - 1;
    const int piece = threadIdx.x & (steps_ * kStepPieces - 1);
    if (piece >= steps * kStepPieces) return;
    const int channel = first + piece * kVectorChannels<T>;
    const int stride = kThreads >> log2_pieces;
    int slot = threadIdx.x >> log2_pieces;
    SharedAddress to = buffer + slot * pitch() + piece * kVectorBytes;
    if (channel >= operands_.channels) {
      for (; slot < slots_; slot += stride, to += stride * pitch()) store_shared(to, uint4{});
      return;
    }
    const auto copy_up_to = [&](int end, const Image<T>& image) {
      const T* const from = image.data + channel;
      const auto pixel_stride = static_cast<unsigned>(image.pixel_stride);
#pragma unroll 1
      for (; slot < end; slot += stride, to += stride * pitch()) {
        cp_async(to, from + uint64_t{pixel_stride} * static_cast<unsigned>(source_of(slot)));
      }
    };
    copy_up_to(operands_.own_slots, operands_.own);
    copy_up_to(slots_, operands_.listed);
  }

  // Lanes take adjacent slots, which are mostly adjacent pixels.
  __device__ __forceinline__ void transpose(SharedAddress buffer, int first, int steps) const {
    const RowMajor order(slots_);
#pragma unroll 1
    for (int item = threadIdx.x; item < slots_ * steps * (kStepPieces / kPiecesAtOnce);
         item += kThreads) {
      const auto [part, slot] = order.point(item);
      const int piece = part * kPiecesAtOnce;
      uint4 pieces[kPiecesAtOnce];
      operands_.of_slot(slot).read(pieces, source_of(slot), first + piece * kVectorChannels<T>,
                                   operands_.channels);
#pragma unroll
      for (int i = 0; i < kPiecesAtOnce; ++i) {
        store_shared(buffer + slot * pitch() + (piece + i) * kVectorBytes, pieces[i]);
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
