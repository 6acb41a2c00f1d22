// Runs a sweep (sweep.h) over an NCHW tensor with short rows, such as 7x7, in one launch.
//
// Such rows are not whole vectors, so sweep.cuh would mask the vectors at their ends and store them
// element by element. But a *strip*, the rows of a few adjacent channels, is whole vectors:
//
//   channel   |0 0 0 0|0 0 1 1|1 1 1 1|2 2 2 2|2 2 3 3|3 3 3 3|      rows of 6, vectors of 4
//   column        0       1       2       3       4       5
//
//   block    one strip, in all images
//   thread   one column, in every thread_rows-th image; a column spans at most two channels
//   warp w   the reduction of channel w; lane 0 is its leader
//
// The whole strip is copied to shared memory, as [input][image][column], in one cp.async group. It
// stays there between summing and mapping, so each input is read once, and only by whole vectors.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/syncbn/gpu/block_reduce.cuh"
#include "kernels/syncbn/gpu/pipeline.cuh"

namespace encoding_ops::kernels::syncbn {

// One thread's vectors. In each, the first own_elements_ are of channel_ and the rest of the next.
template <typename Pass>
class StripColumn {
  using Real = Pass::Real;
  using Vec = ThreadVector<typename Pass::Element>;
  using Total = TotalOf<Pass>;

 public:
  // Starts the copies to shared memory.
  __device__ __forceinline__ StripColumn(const Pass& pass, const Strip& strip, SharedAddress buffer)
      : pass_(pass) {
    const int length = static_cast<int>(pass.geometry.length);
    const int rows = static_cast<int>(pass.geometry.rows);
    const int thread_row = threadIdx.x / strip.columns;
    const int start = (threadIdx.x - thread_row * strip.columns) * Vec::kLanes;
    const int64_t row_pitch = pass.geometry.channels * length;
    channel_ = start / length;
    own_elements_ = min((channel_ + 1) * length - start, Vec::kLanes);
    steps_ = thread_row < strip.thread_rows
                 ? (rows - thread_row + strip.thread_rows - 1) / strip.thread_rows
                 : 0;
    offset_ = thread_row * row_pitch + int64_t{blockIdx.x} * strip.channels * length + start;
    stride_ = strip.thread_rows * row_pitch;
    address_ = buffer + threadIdx.x * kVectorBytes;
    step_bytes_ = strip.thread_rows * strip.columns * kVectorBytes;
    input_bytes_ = rows * strip.columns * kVectorBytes;

    for_each_step([&](int64_t offset, SharedAddress address) {
#pragma unroll
      for (int k = 0; k < Pass::kInputs; ++k) {
        if (has_input(k)) cp_async(address + k * input_bytes_, pass.inputs[k] + offset);
      }
    });
    cp_async_commit();
  }

  // This thread's coefficients, from a table of the strip's channels.
  [[nodiscard]] __device__ __forceinline__ Coefficients<Vec> coefficients(
      const Coefficients<Real>* table) const {
    Coefficients<Vec> c = vectorize<Vec>(table + channel_, 0);
    c.zip(table[channel_ + (own_elements_ < Vec::kLanes ? 1 : 0)],
          [&](Vec& field, Real next) { field = by_channel(field, next); });
    return c;
  }

  // This thread's partials: of its own channel, and of the next one.
  __device__ __forceinline__ void sum(Coefficients<Vec> c, Total (&totals)[2]) const {
    constexpr int kLast = Vec::kLanes - 1;
    cp_async_wait<0>();
    if (Total::kNeedsPivot && steps_ > 0) {
      const Vec values = Vec::unpack(load_shared(address_));
      c.centre = by_channel(values.get(0), values.get(kLast));
    }
    Vec sum_a = 0;
    Vec sum_ab = 0;
    pass_.unswitch([&] {
      for_each_step([&](int64_t /*offset*/, SharedAddress address) {
        Vec in[Pass::kSummedInputs];
        read(address, in);
        const Factors<Vec> f = pass_.factors(c, in);
        sum_a = sum_a + f.a;
        sum_ab = multiply_add(f.a, f.b, sum_ab);
      });
    });
    totals[0] = Total::of(static_cast<Real>(steps_ * own_elements_), c.centre.get(0),
                          by_channel(sum_a, 0).sum(), by_channel(sum_ab, 0).sum());
    totals[1] =
        Total::of(static_cast<Real>(steps_ * (Vec::kLanes - own_elements_)), c.centre.get(kLast),
                  by_channel(0, sum_a).sum(), by_channel(0, sum_ab).sum());
  }

  __device__ __forceinline__ void map(const Coefficients<Vec>& c) const {
    cp_async_wait<0>();
    pass_.unswitch([&] {
      for_each_step([&](int64_t offset, SharedAddress address) {
        Vec in[Pass::kInputs];
        Vec out[Pass::kOutputs];
        read(address, in);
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

  // Takes the elements of this thread's channel from `own`, and the others from `next`.
  __device__ __forceinline__ Vec by_channel(const Vec& own, const Vec& next) const {
    return Vec::generate([&](int i) { return i < own_elements_ ? own.get(i) : next.get(i); });
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_step(Visit visit) const {
    int64_t offset = offset_;
    SharedAddress address = address_;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, offset += stride_, address += step_bytes_) {
      visit(offset, address);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void read(SharedAddress address, Vec (&in)[kCount]) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      in[k] = has_input(k) ? Vec::unpack(load_shared(address + k * input_bytes_)) : 0;
    }
  }

  const Pass& pass_;
  int channel_;  // within the strip
  int own_elements_;
  int steps_;
  int64_t offset_;
  int64_t stride_;
  SharedAddress address_;
  uint32_t step_bytes_;
  uint32_t input_bytes_;
};

// Warp w merges the partials of channel w, with a lane for each column. Lane 0 gets the total.
template <int kVecSize, typename Total>
__device__ __forceinline__ Total merge_channel(const Total (*thread_totals)[2], const Strip& strip,
                                               int length) {
  const int start = warp_index() * length;
  const int column = start / kVecSize + lane_index();
  Total total{};
  if (column * kVecSize < start + length) {
    // A column that starts in the previous channel has this one as its second partial.
    const int which = column * kVecSize < start ? 1 : 0;
    for (int thread_row = 0; thread_row < strip.thread_rows; ++thread_row) {
      total = merge(total, thread_totals[thread_row * strip.columns + column][which]);
    }
  }
#pragma unroll 1
  for (int distance = 1; distance < length / kVecSize + 2; distance *= 2) {
    total = merge_shuffled_down(total, distance);
  }
  return total;
}

// Two blocks on a multiprocessor hide each other's latency. Wider vectors need the registers more.
template <typename Pass>
inline constexpr int kShortRowsBlocks = std::is_same_v<typename Pass::Element, float> ? 2 : 1;

template <typename Pass>
__global__ void __launch_bounds__(kMaxThreads, kShortRowsBlocks<Pass>)
    short_rows_kernel(const Pass pass, const Strip strip) {
  using Vec = ThreadVector<typename Pass::Element>;
  using Total = TotalOf<Pass>;
  extern __shared__ uint4 buffer[];
  __shared__ Coefficients<typename Pass::Real> table[Strip::kMaxChannels];
  const int warp = warp_index();
  const int64_t channel = int64_t{blockIdx.x} * strip.channels + warp;
  const bool is_leader = warp < strip.channels && lane_index() == 0;

  // Load the parameters first, or they would queue behind the copies of the strip.
  Coefficients<typename Pass::Real> channel_coefficients{};
  if (is_leader) channel_coefficients = pass.load(channel);
  const StripColumn<Pass> column(pass, strip, shared_address(buffer));
  Total total{};
  if (is_leader) {
    pass.prepare(channel_coefficients);
    if (!pass.sums) total = pass.given_total(channel, channel_coefficients);
  }
  const auto broadcast_coefficients = [&] {
    if (is_leader) table[warp] = channel_coefficients;
    __syncthreads();
    return column.coefficients(table);
  };

  if constexpr (Pass::kSummedInputs > 0) {
    __shared__ Total thread_totals[kMaxThreads][2];
    if (pass.sums) {
      column.sum(Total::kNeedsPivot ? Coefficients<Vec>{} : broadcast_coefficients(),
                 thread_totals[threadIdx.x]);
      __syncthreads();
      if (warp < strip.channels) {
        total = merge_channel<Vec::kLanes>(thread_totals, strip,
                                           static_cast<int>(pass.geometry.length));
      }
    }
  }
  if (is_leader) pass.finish(channel_coefficients, total);
  if constexpr (Pass::kOutputs > 0) {
    if (pass.maps) column.map(broadcast_coefficients());
  }
  if (is_leader) pass.record(channel, channel_coefficients, total);
}

// Returns false, having queued nothing, if the tensors do not suit this kernel.
template <typename Pass>
bool try_sweep_short_rows(const CudaContext& context, const GpuLimits& gpu, const Pass& pass) {
  constexpr auto kKernel = short_rows_kernel<Pass>;
  if (!(pass.sums || pass.maps) || !pass.aligned_to(kVectorBytes)) return false;
  const int inputs = pass.inputs_to_read();
  const std::optional<Strip> strip =
      choose_strip(pass.geometry, ThreadVector<typename Pass::Element>::kLanes, inputs,
                   prepare_kernel<kKernel>(context, gpu).dynamic_shared_bytes, gpu);
  if (!strip) return false;
  const int64_t num_vectors = pass.geometry.rows * strip->columns * inputs;
  return launch(context, kKernel,
                LaunchShape{.blocks = pass.geometry.channels / strip->channels,
                            .threads = strip->threads,
                            .shared_bytes = static_cast<size_t>(num_vectors * kVectorBytes)},
                pass, *strip);
}

}  // namespace encoding_ops::kernels::syncbn
