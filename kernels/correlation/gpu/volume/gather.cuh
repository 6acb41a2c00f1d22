// For each pixel and channel, a weighted sum of listed pixels.
#pragma once

#include "kernels/correlation/gpu/volume/products.cuh"
#include "kernels/correlation/gpu/volume/stream.cuh"

namespace encoding_ops::kernels::correlation {

// Which of the passes over a result this is.
struct Pass {
  bool first;
  bool last;
};

// A contiguous gradient that is summed over one or more passes and rounded once. Between passes, a
// 16-bit element holds the upper half of a float.
template <typename T>
struct Totals {
  T* data;
  uint16_t* lower_halves;  // as many, if T has 16 bits and there may be several passes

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

// Where the sums of own_pixel() go.
template <typename T>
struct Destination {
  const Totals<T>& totals;
  int64_t index;  // of channel 0; negative if the pixel takes no part
  int64_t channel_stride;
  Compute<T> scale;
  Pass pass;
};

// weights(strip, half) gives a lane's two weights from the table. exact(channel) gives the
// sum of own_pixel() without the zeros that make the product dense, which would spread a NaN.
template <typename T, typename Weight, typename Weights, typename Exact>
__device__ __forceinline__ void gather(const Block& block, const Operands<T>& operands,
                                       const WarpList& list, int slots, const Weights& weights,
                                       const Exact& exact, const Destination<T>& to) {
  using Real = Compute<T>;
  using Sums = ThreadVector<Real>;
  const ChannelStream<T, sizeof(T) < sizeof(Weight) ? 2 : 4> stream(block, operands, slots);
  const WeightedSums<T, Weight> sums(block, list, stream.pitch(), weights);

  const auto write = [&](int channel, Real sum) {
    to.totals.add(to.index + channel * to.channel_stride, sum * to.scale, to.pass);
  };
  stream.run([&](SharedAddress step, int first_channel) {
    __syncthreads();
    sums.write_step(step);
    __syncthreads();
    if (to.index < 0) return;
#pragma unroll 1
    for (int offset = block.team_rank() * Sums::kLanes; offset < kStepChannels<T>;
         offset += block.team_size() * Sums::kLanes) {
      const SharedAddress partial =
          block.partials() + block.own_pixel() * kPartialPitch<T> + offset * sizeof(Real);
      Sums total = Sums::unpack(load_shared(partial));
#pragma unroll 1
      for (int row = block.tiling().pixels(); row < kWarps * kGroupPixels;
           row += block.tiling().pixels()) {
        total = total + Sums::unpack(load_shared(partial + row * kPartialPitch<T>));
      }

      const int channel = first_channel + offset;
      const int count = operands.channels - channel;
      if (count >= Sums::kLanes && to.pass.first && to.pass.last && isfinite(total.sum())) {
        T* result = to.totals.data + to.index + channel * to.channel_stride;
#pragma unroll
        for (int i = 0; i < Sums::kLanes; ++i, result += to.channel_stride) {
          *result = narrow<T>(total.get(i) * to.scale);
        }
        continue;
      }
      store_shared(partial, total.pack());
#pragma unroll 1
      for (int i = 0; i < min(count, Sums::kLanes); ++i) {
        const Real sum = load_shared<Real>(partial + i * sizeof(Real));
        write(channel + i, isfinite(sum) ? sum : exact(channel + i));
      }
    }
  });
}

}  // namespace encoding_ops::kernels::correlation
