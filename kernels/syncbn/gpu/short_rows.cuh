// Runs a sweep (sweep.h) over NCHW tensors with short rows, one strip (schedule.h) to a block. All
// accesses are whole slots, and the strip stays in shared memory between summing and mapping.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/syncbn/gpu/block_merge.cuh"
#include "kernels/syncbn/gpu/slot_stream.cuh"

namespace encoding_ops::kernels::syncbn {

// One thread's slots. In each, the first lanes are of one channel and any others of the next.
template <typename Pass>
class StripColumn {
  using Real = Pass::Real;
  using Pack = ThreadVector<typename Pass::Element>;
  using Total = TotalOf<Pass>;

 public:
  // Starts copying them.
  __device__ __forceinline__ StripColumn(const Pass& pass, const Strip& strip, SharedAddress tiles)
      : pass_(pass) {
    const int length = static_cast<int>(pass.geometry.length);
    const int rows = static_cast<int>(pass.geometry.rows);
    const int band = threadIdx.x / strip.columns;
    const int start = (threadIdx.x - band * strip.columns) * Pack::kLanes;
    const int64_t row_pitch = pass.geometry.channels * length;
    channel_ = start / length;
    own_lanes_ = min((channel_ + 1) * length - start, Pack::kLanes);
    steps_ = band < strip.bands ? (rows - band + strip.bands - 1) / strip.bands : 0;
    offset_ = band * row_pitch + int64_t{blockIdx.x} * strip.channels * length + start;
    stride_ = strip.bands * row_pitch;
    cell_ = tiles + threadIdx.x * kSlotBytes;
    step_bytes_ = strip.bands * strip.columns * kSlotBytes;
    input_bytes_ = rows * strip.columns * kSlotBytes;

    for_each_step([&](int64_t offset, SharedAddress cell) {
#pragma unroll
      for (int k = 0; k < Pass::kInputs; ++k) {
        if (has_input(k)) cp_async(cell + k * input_bytes_, pass.inputs[k] + offset);
      }
    });
    cp_async_commit();
  }

  // From a table of the strip's channels.
  [[nodiscard]] __device__ __forceinline__ Coefficients<Pack> coefficients(
      const Coefficients<Real>* table) const {
    Coefficients<Pack> c = spread_over_lanes<Pack>(table + channel_, 0);
    c.zip(table[channel_ + (own_lanes_ < Pack::kLanes ? 1 : 0)],
          [&](Pack& field, Real next) { field = by_channel(field, next); });
    return c;
  }

  // The totals of this thread's channel and of the next one.
  __device__ __forceinline__ void sum(Coefficients<Pack> c, Total (&totals)[2]) const {
    constexpr int kLast = Pack::kLanes - 1;
    cp_async_wait<0>();
    if (Total::kNeedsPivot && steps_ > 0) {
      const Pack values = Pack::unpack(load_shared(cell_));
      c.centre = by_channel(values.get(0), values.get(kLast));
    }
    Pack first = 0;
    Pack second = 0;
    pass_.unswitch([&] {
      for_each_step([&](int64_t /*offset*/, SharedAddress cell) {
        Pack in[Pass::kSummedInputs];
        read(cell, in);
        const Factors<Pack> f = pass_.factors(c, in);
        first = first + f.a;
        second = multiply_add(f.a, f.b, second);
      });
    });
    totals[0] = Total::of(static_cast<Real>(steps_ * own_lanes_), c.centre.get(0),
                          by_channel(first, 0).sum(), by_channel(second, 0).sum());
    totals[1] =
        Total::of(static_cast<Real>(steps_ * (Pack::kLanes - own_lanes_)), c.centre.get(kLast),
                  by_channel(0, first).sum(), by_channel(0, second).sum());
  }

  __device__ __forceinline__ void map(const Coefficients<Pack>& c) const {
    cp_async_wait<0>();
    pass_.unswitch([&] {
      for_each_step([&](int64_t offset, SharedAddress cell) {
        Pack in[Pass::kInputs];
        Pack out[Pass::kOutputs];
        read(cell, in);
        pass_.map(c, in, out);
#pragma unroll
        for (int k = 0; k < Pass::kOutputs; ++k) {
          if (pass_.outputs[k] != nullptr) {
            store_vector(pass_.outputs[k] + offset, out[k].pack(), /*evict_first=*/false);
          }
        }
      });
    });
  }

 private:
  __device__ bool has_input(int k) const {
    return k == 0 || (pass_.inputs[k] != nullptr && (k < Pass::kSummedInputs || pass_.maps));
  }

  __device__ __forceinline__ Pack by_channel(const Pack& own, const Pack& next) const {
    return Pack::generate([&](int i) { return i < own_lanes_ ? own.get(i) : next.get(i); });
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_step(Visit visit) const {
    int64_t offset = offset_;
    SharedAddress cell = cell_;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, offset += stride_, cell += step_bytes_) {
      visit(offset, cell);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void read(SharedAddress cell, Pack (&in)[kCount]) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      in[k] = has_input(k) ? Pack::unpack(load_shared(cell + k * input_bytes_)) : 0;
    }
  }

  const Pass& pass_;
  int channel_;  // within the strip
  int own_lanes_;
  int steps_;
  int64_t offset_;
  int64_t stride_;
  SharedAddress cell_;
  uint32_t step_bytes_;
  uint32_t input_bytes_;
};

// For lane 0 of a warp: the total of the channel that has the warp's number.
template <int kLanes, typename Total>
__device__ __forceinline__ Total merge_channel(const Total (*thread_totals)[2], const Strip& strip,
                                               int length) {
  const int start = warp_index() * length;
  const int column = start / kLanes + lane_index();
  Total total{};
  if (column * kLanes < start + length) {
    const int part = column * kLanes < start ? 1 : 0;
    for (int band = 0; band < strip.bands; ++band) {
      total = merge(total, thread_totals[band * strip.columns + column][part]);
    }
  }
#pragma unroll 1
  for (int distance = 1; distance < length / kLanes + 2; distance *= 2) {
    total = merge_with_lane_above(total, distance);
  }
  return total;
}

template <typename Pass>
__global__ void __launch_bounds__(kMaxThreads)
    short_rows_kernel(const Pass pass, const Strip strip) {
  using Pack = ThreadVector<typename Pass::Element>;
  using Total = TotalOf<Pass>;
  extern __shared__ uint4 tiles[];
  __shared__ Coefficients<typename Pass::Real> table[Strip::kMaxChannels];
  const int warp = warp_index();
  const int64_t channel = int64_t{blockIdx.x} * strip.channels + warp;
  const bool owns_channel = warp < strip.channels && lane_index() == 0;

  // Parameters are asked for first, or they would queue behind the data.
  Coefficients<typename Pass::Real> owned{};
  if (owns_channel) owned = pass.load(channel);
  const StripColumn<Pass> column(pass, strip, shared_address(tiles));
  Total total{};
  if (owns_channel) {
    pass.prepare(owned);
    if (!pass.sums) total = pass.given_total(channel, owned);
  }
  const auto share_coefficients = [&] {
    if (owns_channel) table[warp] = owned;
    __syncthreads();
    return column.coefficients(table);
  };

  if constexpr (Pass::kSummedInputs > 0) {
    __shared__ Total thread_totals[kMaxThreads][2];
    if (pass.sums) {
      column.sum(Total::kNeedsPivot ? Coefficients<Pack>{} : share_coefficients(),
                 thread_totals[threadIdx.x]);
      __syncthreads();
      if (warp < strip.channels) {
        total = merge_channel<Pack::kLanes>(thread_totals, strip,
                                            static_cast<int>(pass.geometry.length));
      }
    }
  }
  if (owns_channel) pass.finish(owned, total);
  if constexpr (Pass::kOutputs > 0) {
    if (pass.maps) column.map(share_coefficients());
  }
  if (owns_channel) pass.record(channel, owned, total);
}

// Returns false, having queued nothing, if the tensors do not suit this kernel.
template <typename Pass>
bool sweep_short_rows(const CudaContext& context, const GpuLimits& gpu, const Pass& pass) {
  constexpr auto kKernel = short_rows_kernel<Pass>;
  if (!(pass.sums || pass.maps) || !pass.aligned_to(kSlotBytes)) return false;
  const int inputs = pass.inputs_to_read();
  const std::optional<Strip> strip =
      choose_strip(pass.geometry, ThreadVector<typename Pass::Element>::kLanes, inputs,
                   prepare_kernel<kKernel>(context, gpu).dynamic_shared_bytes, gpu);
  if (!strip) return false;
  const int64_t slots = pass.geometry.rows * strip->columns * inputs;
  return launch(context, kKernel,
                LaunchShape{.blocks = pass.geometry.channels / strip->channels,
                            .threads = strip->threads,
                            .shared_bytes = static_cast<size_t>(slots * kSlotBytes)},
                pass, *strip);
}

}  // namespace encoding_ops::kernels::syncbn
