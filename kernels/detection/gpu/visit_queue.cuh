// Holds a warp's visits back while their gradients are on the way into shared memory.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/gpu/indices.cuh"

namespace encoding_ops::kernels::detection {

// The values of all bins, densely packed.
struct BinRows {
  const char* data;
  uint32_t row_bytes;

  template <typename T>
  static BinRows of(const View<const T, 4>& dense) {
    return {reinterpret_cast<const char*>(dense.data),
            static_cast<uint32_t>(dense.strides[3] * sizeof(T))};
  }

  [[nodiscard]] __device__ BinRows from_byte(size_t first) const {
    return {data + first, row_bytes};
  }
  [[nodiscard]] __device__ const char* row(uint32_t bin) const {
    return data + uint64_t{bin} * row_bytes;
  }
};

struct Incoming {
  BinRows gradient;
  BinRows argmax;  // if each value belongs to one pixel of its bin
};

// The whole warp calls each function. `add` is a function (Visit, Lanes, PieceOfIndices).
template <typename T, bool kHasArgmax, typename Visit>
class VisitQueue {
  using Indices = PieceOfIndices<T>;
  using Part = std::conditional_t<sizeof(Indices) < sizeof(uint4), uint2, uint4>;  // one access
  static constexpr int kParts = sizeof(Indices) / sizeof(Part);
  static constexpr unsigned kInFlight = kHasArgmax ? 4 : 8;
  static constexpr unsigned kCapacity = 2 * kWarpSize;

 public:
  struct Memory {
    Visit visits[kCapacity];
    uint4 gradients[kInFlight][kWarpSize];
    Indices argmax[kHasArgmax ? kInFlight : 1][kHasArgmax ? kWarpSize : 1];
  };

  __device__ VisitQueue(Memory& shared, const Incoming& incoming, int piece)
      : shared_(shared),
        gradients_(shared_address(&shared.gradients[0][0]) + lane_index() * sizeof(uint4)),
        argmax_(shared_address(&shared.argmax[0][0]) + lane_index() * sizeof(Indices)),
        incoming_{incoming.gradient.from_byte(piece * sizeof(uint4)),
                  incoming.argmax.from_byte(piece * sizeof(Indices))} {}

  // Takes a visit from each lane, and adds all but the latest few.
  template <typename Add>
  __device__ __forceinline__ void push(const Visit& mine, const Add& add) {
    const unsigned visitors = warp_ballot(mine.has_weight());
    if (mine.has_weight()) visit(fetched_ + count_before_lane(visitors)) = mine;
    __syncwarp();
    const unsigned end = fetched_ + __popc(visitors);
#pragma unroll 1
    for (; fetched_ != end && waiting_ < kInFlight; ++waiting_) fetch(visit(fetched_).bin);
#pragma unroll 1
    while (fetched_ != end) {
      const int bin = visit(fetched_).bin;
      cp_async_wait<kInFlight - 1>();
      const Arrived oldest = arrived(fetched_ - kInFlight);
      add(oldest.visit, oldest.gradient, oldest.argmax);
      fetch(bin);
    }
    __syncwarp();
  }

  template <typename Add>
  __device__ __forceinline__ void finish(const Add& add) {
    cp_async_wait<0>();
#pragma unroll 1
    for (; waiting_ > 0; --waiting_) {
      const Arrived oldest = arrived(fetched_ - waiting_);
      add(oldest.visit, oldest.gradient, oldest.argmax);
    }
  }

 private:
  struct Arrived {
    Visit visit;
    ThreadVector<T> gradient;
    Indices argmax;
  };

  __device__ Visit& visit(unsigned number) const { return shared_.visits[number % kCapacity]; }

  template <typename Value>
  __device__ static SharedAddress slot(SharedAddress first, unsigned number) {
    return first + number % kInFlight * unsigned{sizeof(Value[kWarpSize])};
  }

  __device__ __forceinline__ void fetch(int bin) {
    cp_async(slot<uint4>(gradients_, fetched_), incoming_.gradient.row(bin));
    if constexpr (kHasArgmax) {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const SharedAddress to = slot<Indices>(argmax_, fetched_) + i * sizeof(Part);
        const Part* const from = reinterpret_cast<const Part*>(incoming_.argmax.row(bin)) + i;
        if constexpr (sizeof(Part) == sizeof(uint4)) {
          cp_async(to, from);
        } else {
          store_shared(to, *from);
        }
      }
    }
    cp_async_commit();
    ++fetched_;
  }

  __device__ __forceinline__ Arrived arrived(unsigned number) const {
    Arrived result{visit(number),
                   ThreadVector<T>::unpack(load_shared(slot<uint4>(gradients_, number)))};
    if constexpr (kHasArgmax) {
      Part parts[kParts];
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        parts[i] = load_shared<Part>(slot<Indices>(argmax_, number) + i * sizeof(Part));
      }
      memcpy(&result.argmax, parts, sizeof(parts));
    }
    return result;
  }

  Memory& shared_;
  SharedAddress gradients_;  // this lane's
  SharedAddress argmax_;
  Incoming incoming_;
  unsigned fetched_ = 0;
  unsigned waiting_ = 0;  // fetched, and not yet added
};

}  // namespace encoding_ops::kernels::detection
