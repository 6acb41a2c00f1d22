// The main loop of the backward kernel, with the reduction over the splits.
#pragma once

#include "kernels/correlation/gpu/volume/gemm.cuh"
#include "kernels/correlation/gpu/volume/pipeline.cuh"

namespace encoding_ops::kernels::correlation {

// A patch that is divided among launches adds to each gradient in several passes.
struct Pass {
  bool first;
  bool last;
};

// A contiguous gradient that is summed over one or more passes and rounded once. Between passes, a
// 16-bit element holds the upper half of the float sum and `lower_halves` the rest, which takes
// half the scratch memory of a float copy.
template <typename T>
struct GradientAccumulator {
  T* data;
  uint16_t* lower_halves;  // needed only if T has 16 bits and there are several passes

  __device__ __forceinline__ void add(int64_t index, Compute<T> value, Pass pass) const {
    if constexpr (sizeof(T) == 2) {
      if (!pass.first) value += __uint_as_float(data[index].bits << 16 | lower_halves[index]);
      if (!pass.last) {
        data[index].bits = __float_as_uint(value) >> 16;
        lower_halves[index] = __float_as_uint(value);
        return;
      }
    } else {
      if (!pass.first) value += data[index];
    }
    data[index] = narrow<T>(value);
  }
};

// Where the gradient of the thread's own pixel goes.
template <typename T>
struct Destination {
  const GradientAccumulator<T>& accumulator;
  int64_t index;  // of channel 0; negative if the pixel is beyond the frame
  int64_t channel_stride;
  Compute<T> scale;
  Pass pass;
};

// weights(fragment, half) gives a lane's two weights from the staging buffer. exact(channel) sums
// the window of the thread's own pixel term by term. It replaces any sum that is not finite,
// because the GEMM also multiplies keys outside the window by zero, and 0 * Inf is NaN.
template <typename T, typename Weight, typename Weights, typename Exact>
__device__ __forceinline__ void gather_gradient(const BlockContext& block,
                                                const PipelineInputs<T>& inputs,
                                                const WarpKeys& keys, int smem_rows,
                                                const Weights& weights, const Exact& exact,
                                                const Destination<T>& to) {
  using Real = Compute<T>;
  using Vector = ThreadVector<Real>;
  const ChannelPipeline<T, sizeof(T) < sizeof(Weight) ? 2 : 4> pipeline(block, inputs, smem_rows);
  const VolumeGradientGemm<T, Weight> gemm(block, keys, pipeline.pitch(), weights);

  const auto write = [&](int channel, Real sum) {
    to.accumulator.add(to.index + channel * to.channel_stride, sum * to.scale, to.pass);
  };
  pipeline.run([&](SharedAddress step, int first_channel) {
    __syncthreads();
    gemm.write_step(step);
    __syncthreads();
    if (to.index < 0) return;
#pragma unroll 1
    for (int offset = block.rank_in_pixel() * Vector::kLanes; offset < kStepChannels<T>;
         offset += block.threads_per_pixel() * Vector::kLanes) {
      const SharedAddress partial =
          block.partials() + block.own_pixel() * kPartialPitch<T> + offset * sizeof(Real);
      // Reduce over the splits.
      Vector total = Vector::unpack(load_shared(partial));
#pragma unroll 1
      for (int row = block.tiling().pixels(); row < kWarps * kSubtilePixels;
           row += block.tiling().pixels()) {
        total = total + Vector::unpack(load_shared(partial + row * kPartialPitch<T>));
      }

      const int channel = first_channel + offset;
      const int count = inputs.channels - channel;
      if (count >= Vector::kLanes && to.pass.first && to.pass.last && isfinite(total.sum())) {
        T* result = to.accumulator.data + to.index + channel * to.channel_stride;
#pragma unroll
        for (int i = 0; i < Vector::kLanes; ++i, result += to.channel_stride) {
          *result = narrow<T>(total.get(i) * to.scale);
        }
        continue;
      }
      // The slow path indexes the sums at run time, so it reads them from shared memory.
      store_shared(partial, total.pack());
#pragma unroll 1
      for (int i = 0; i < min(count, Vector::kLanes); ++i) {
        const Real sum = load_shared<Real>(partial + i * sizeof(Real));
        write(channel + i, isfinite(sum) ? sum : exact(channel + i));
      }
    }
  });
}

}  // namespace encoding_ops::kernels::correlation
