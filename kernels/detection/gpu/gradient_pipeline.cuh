// One warp's multistage cp.async pipeline, which hides the latency of loading grad_output.
//
// Bins with a weight are compacted into a circular queue. The gradient of the bin at position p is
// copied into stage p % kStages, and accumulated when that stage is needed again:
//
//   queue:  ... accumulated | in flight (up to kStages) | not yet issued (up to 32) |
//                                                       ^ issued_
//
// A stage holds one vector for each lane. A lane reads back only what it copied itself, so no
// barrier follows cp_async_wait().
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/gpu/argmax_vector.cuh"

namespace encoding_ops::kernels::detection {

// A dense NHWC tensor as a matrix with one row of channels for each bin.
struct BinMatrix {
  const char* data;
  uint32_t row_bytes;

  template <typename T>
  static BinMatrix of(const View<const T, 4>& dense) {
    return {reinterpret_cast<const char*>(dense.data),
            static_cast<uint32_t>(dense.strides[3] * sizeof(T))};
  }

  [[nodiscard]] __device__ BinMatrix advanced(size_t first) const {
    return {data + first, row_bytes};
  }
  [[nodiscard]] __device__ const char* row(uint32_t bin) const {
    return data + uint64_t{bin} * row_bytes;
  }
};

struct GradOutput {
  BinMatrix gradient;
  BinMatrix argmax;  // roi_pool only
};

// The whole warp calls each function. `add` takes a WeightedBin, a ThreadVector of its gradient and
// an ArgmaxVector.
template <typename T, bool kHasArgmax, typename Bin>
class GradientPipeline {
  using Argmax = ArgmaxVector<T>;
  using Access = std::conditional_t<sizeof(Argmax) < sizeof(uint4), uint2, uint4>;
  static constexpr int kAccesses = sizeof(Argmax) / sizeof(Access);
  static constexpr unsigned kStages = kHasArgmax ? 4 : 8;
  static constexpr unsigned kCapacity = 2 * kWarpSize;

 public:
  struct SharedStorage {
    Bin queue[kCapacity];
    uint4 gradients[kStages][kWarpSize];
    Argmax argmax[kHasArgmax ? kStages : 1][kHasArgmax ? kWarpSize : 1];
  };

  __device__ GradientPipeline(SharedStorage& shared, const GradOutput& grad_output, int vector)
      : shared_(shared),
        gradients_(shared_address(&shared.gradients[0][0]) + lane_index() * sizeof(uint4)),
        argmax_(shared_address(&shared.argmax[0][0]) + lane_index() * sizeof(Argmax)),
        grad_output_{grad_output.gradient.advanced(vector * sizeof(uint4)),
                     grad_output.argmax.advanced(vector * sizeof(Argmax))} {}

  // Queues one bin from each lane, and accumulates all queued bins but the last kStages.
  template <typename Add>
  __device__ __forceinline__ void push(const Bin& bin, const Add& add) {
    const unsigned active_lanes = warp_ballot(bin.has_weight());
    if (bin.has_weight()) queued(issued_ + count_before_lane(active_lanes)) = bin;
    __syncwarp();
    const unsigned end = issued_ + __popc(active_lanes);
    // Prologue: fill the stages that are still empty.
#pragma unroll 1
    for (; issued_ != end && in_flight_ < kStages; ++in_flight_) issue_copy(queued(issued_).index);
    // Main loop: accumulate the oldest stage, and reuse it for the next bin.
#pragma unroll 1
    while (issued_ != end) {
      const int next = queued(issued_).index;
      cp_async_wait<kStages - 1>();
      const Operands oldest = load_operands(issued_ - kStages);
      add(oldest.bin, oldest.gradient, oldest.argmax);
      issue_copy(next);
    }
    __syncwarp();
  }

  // Accumulates the bins that are still in flight.
  template <typename Add>
  __device__ __forceinline__ void drain(const Add& add) {
    cp_async_wait<0>();
#pragma unroll 1
    for (; in_flight_ > 0; --in_flight_) {
      const Operands oldest = load_operands(issued_ - in_flight_);
      add(oldest.bin, oldest.gradient, oldest.argmax);
    }
  }

 private:
  struct Operands {
    Bin bin;
    ThreadVector<T> gradient;
    Argmax argmax;
  };

  __device__ Bin& queued(unsigned position) const { return shared_.queue[position % kCapacity]; }

  template <typename Value>
  __device__ static SharedAddress stage_address(SharedAddress first, unsigned position) {
    return first + position % kStages * unsigned{sizeof(Value[kWarpSize])};
  }

  __device__ __forceinline__ void issue_copy(int bin) {
    cp_async(stage_address<uint4>(gradients_, issued_), grad_output_.gradient.row(bin));
    if constexpr (kHasArgmax) {
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) {
        const SharedAddress to = stage_address<Argmax>(argmax_, issued_) + i * sizeof(Access);
        const Access* const from =
            reinterpret_cast<const Access*>(grad_output_.argmax.row(bin)) + i;
        if constexpr (sizeof(Access) == sizeof(uint4)) {
          cp_async(to, from);
        } else {
          store_shared(to, *from);
        }
      }
    }
    cp_async_commit();
    ++issued_;
  }

  __device__ __forceinline__ Operands load_operands(unsigned position) const {
    Operands result{queued(position), ThreadVector<T>::unpack(
                                          load_shared(stage_address<uint4>(gradients_, position)))};
    if constexpr (kHasArgmax) {
      Access accesses[kAccesses];
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) {
        accesses[i] =
            load_shared<Access>(stage_address<Argmax>(argmax_, position) + i * sizeof(Access));
      }
      memcpy(&result.argmax, accesses, sizeof(accesses));
    }
    return result;
  }

  SharedStorage& shared_;
  SharedAddress gradients_;  // this lane's part of stage 0
  SharedAddress argmax_;
  GradOutput grad_output_;
  unsigned issued_ = 0;
  unsigned in_flight_ = 0;  // issued, and not yet accumulated
};

}  // namespace encoding_ops::kernels::detection
