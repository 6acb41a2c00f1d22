#include "kernels/core/launch.cuh"
#include "kernels/correlation/gpu/scatter.cuh"
#include "kernels/correlation/resample.h"

namespace encoding_ops::kernels::correlation {
namespace {

// Calls use(channel, place in its batch, what read(channel) gave) for this thread's channels. A
// batch's reads are in flight together.
template <typename Read, typename Use, typename FinishBatch>
__device__ __forceinline__ void for_each_channel(const SamplingThread& thread, int channels,
                                                 const Read& read, const Use& use,
                                                 const FinishBatch& finish_batch) {
#pragma unroll 1
  for (int first = thread.first_channel; first < channels; first += kBatchChannels * thread.team) {
    if (thread.has_pixel) {
      decltype(read(0)) values[kBatchChannels];
#pragma unroll
      for (int i = 0; i < kBatchChannels; ++i) {
        if (first + i * thread.team < channels) values[i] = read(first + i * thread.team);
      }
#pragma unroll
      for (int i = 0; i < kBatchChannels; ++i) {
        if (first + i * thread.team < channels) use(first + i * thread.team, i, values[i]);
      }
    }
    finish_batch(first);
  }
}

template <typename T>
__global__ void __launch_bounds__(512)
    resample_kernel(const SamplingGrid grid, const ResampleInputs<T> inputs,
                    const View<T, 4> output) {
  const SamplingThread thread(grid, frame_of(output));
  if (!thread.has_pixel) return;
  const T* const image = &inputs.input(thread.image, 0, 0, 0);
  T* const results = &output(thread.image, 0, thread.pixel.y, thread.pixel.x);
  for_sampling(inputs, [&](auto sampling) {
    const Sampler<T, decltype(sampling)::value> sampler(inputs, thread.image, thread.pixel);
    for_each_channel(
        thread, output.sizes[1],
        [&](int channel) { return sampler.read(image + channel * output.strides[1]); },
        [&](int channel, int, const auto& values) {
          results[channel * output.strides[1]] = narrow<T>(sampler.blend(values));
        },
        [](int) {});
  });
}

template <typename T, typename Scatter>
__global__ void __launch_bounds__(512, sizeof(T) == 8 ? 1 : 2)
    resample_backward_kernel(const SamplingGrid grid, const ResampleInputs<T> inputs,
                             const ResampleGradients<T> gradients, const Scatter scatter) {
  using Real = Compute<T>;
  const Point frame = frame_of(inputs.input);
  const SamplingThread thread(grid, frame);
  const Point pixel = thread.has_pixel ? thread.pixel : thread.corner;
  const T* const image = &inputs.input(thread.image, 0, 0, 0);
  const T* const grads = &gradients.of_output(thread.image, 0, pixel.y, pixel.x);
  Real grad_x = 0;
  Real grad_y = 0;

  for_sampling(inputs, [&](auto sampling) {
    using Sample = Sampler<T, decltype(sampling)::value>;
    const Sample sampler(inputs, thread.image, pixel);
    Point centre{min(thread.corner.y + int(blockDim.x) / 64, frame.y - 1), min(thread.corner.x + 16, frame.x - 1)};
    Sampler<T, Sampling::kNearest>(inputs, thread.image, centre).for_each_pixel(0, [&](Point at) { centre = at; });
    const auto sums = scatter.start(thread.image, centre);
    const bool has_slopes = Sample::kTaps > 1 && gradients.of_flow;

    struct Channel {
      T grad;
      typename Sample::Values values;
    };
    const auto read = [&](int channel) {
      Channel result{grads[channel * gradients.of_output.strides[1]], {}};
      if (has_slopes) result.values = sampler.read(image + channel * inputs.input.strides[1]);
      return result;
    };
    const auto use = [&](int channel, int in_batch, const Channel& values) {
      const Real grad = widen(values.grad);
      if constexpr (Sample::kTaps > 1) {
        grad_x += grad * sampler.slope_x(values.values);
        grad_y += grad * sampler.slope_y(values.values);
      }
      if (!scatter.sums) return;
#pragma unroll
      for (int tap = 0; tap < Sample::kTaps; ++tap) {
        sampler.for_each_pixel(
            tap, [&](Point at) { sums.add(channel, in_batch, at, grad * sampler.weight(tap)); });
      }
    };
    for_each_channel(thread, inputs.input.sizes[1], read, use,
                     [&](int first) { sums.finish_batch(first); });
  });

  for (int bit = 1; bit < thread.team; bit *= 2) {
    grad_x += __shfl_xor_sync(~0U, grad_x, bit);
    grad_y += __shfl_xor_sync(~0U, grad_y, bit);
  }
  if (!thread.has_pixel || thread.first_channel != 0) return;
  gradients.of_flow.set(grad_x, thread.image, 0, pixel.y, pixel.x);
  gradients.of_flow.set(grad_y, thread.image, 1, pixel.y, pixel.x);
}

// Calls visit(image, channel, y, x) for this thread's elements.
template <typename T, typename Visit>
__device__ __forceinline__ void for_each_element(const SamplingGrid& grid, const View<T, 4>& tensor,
                                                 const Visit& visit) {
  const SamplingThread thread(grid, frame_of(tensor));
  if (!thread.has_pixel) return;
#pragma unroll 4
  for (int channel = thread.first_channel; channel < tensor.sizes[1]; channel += thread.team) {
    visit(thread.image, channel, thread.pixel.y, thread.pixel.x);
  }
}

template <typename T>
__global__ void find_largest_kernel(const SamplingGrid grid, const View<const T, 4> grads,
                                    Largest<Compute<T>>* largest) {
  for_each_element(grid, grads, [&](int64_t image, int channel, int y, int x) {
    largest[image * grads.sizes[1] + channel].include(widen(grads(image, channel, y, x)));
  });
}

template <typename T>
__global__ void round_sums_kernel(const SamplingGrid grid,
                                  const FixedPointScatter<Compute<T>> scatter,
                                  const View<T, 4> result) {
  for_each_element(grid, result, [&](int64_t image, int channel, int y, int x) {
    result(image, channel, y, x) =
        narrow<T>(scatter.sums(image, channel, y, x).value(scatter.format(image, channel)));
  });
}

// `sums` is aligned scratch memory, and `result` a new tensor.
template <typename T>
__global__ void narrow_kernel(const float* sums, T* result, int64_t count) {
  const int64_t first = 4 * (int64_t{blockIdx.x} * kThreads + threadIdx.x);
  if (first + 4 <= count) {
    const auto four = *reinterpret_cast<const float4*>(sums + first);
    *reinterpret_cast<uint2*>(result + first) = {narrow_pair<T>(four.x, four.y),
                                                 narrow_pair<T>(four.z, four.w)};
  } else {
    for (int64_t i = first; i < count; ++i) result[i] = narrow<T>(sums[i]);
  }
}

template <typename T>
class Backward {
  using Real = Compute<T>;

 public:
  Backward(const CudaContext& context, const ResampleInputs<T>& inputs,
           const ResampleGradients<T>& gradients)
      : context_(context), inputs_(inputs), gradients_(gradients) {}

  void run() const {
    if (!gradients_.of_input) return scatter(GlobalScatter<Real>{});
    context_.deterministic ? sum_in_fixed_point() : sum_in_floating_point();
  }

 private:
  [[nodiscard]] int64_t planes() const { return inputs_.input.sizes[0] * inputs_.input.sizes[1]; }
  [[nodiscard]] int64_t elements() const { return planes() * pixels_of(inputs_.input); }

  // Zeros, laid out like the input.
  template <typename Sum>
  [[nodiscard]] View<Sum, 4> sums_in(Sum* memory) const {
    View<Sum, 4> sums{zeroed(context_, memory, elements())};
    std::ranges::copy(inputs_.input.sizes, sums.sizes);
    std::ranges::copy(inputs_.input.strides, sums.strides);
    return sums;
  }

  template <typename Scatter>
  void scatter(const Scatter& scatter) const {
    launch(context_, resample_backward_kernel<T, Scatter>, shape_, grid_, inputs_, gradients_,
           scatter);
  }

  void sum_in_floating_point() const {
    View<Real, 4> sums;
    if constexpr (sizeof(T) == 2) {
      sums = sums_in(context_.scratch<Real>(elements()));
    } else {
      sums = sums_in(gradients_.of_input.data);
    }
    const bool has_aligned_planes = sums.strides[3] == 1 && sums.sizes[3] % 4 == 0;
    if constexpr (std::is_same_v<Real, float>) {
      has_aligned_planes && knob("WINDOW", 1) ? scatter(WindowedScatter{sums}) : scatter(GlobalScatter<Real>{sums});
    } else {
      scatter(GlobalScatter<Real>{sums});
    }
    if constexpr (sizeof(T) == 2) {
      launch(context_, narrow_kernel<T>,
             LaunchShape{.blocks = ceil_div(elements(), 4 * kThreads), .threads = kThreads},
             sums.data, gradients_.of_input.data, elements());
    }
  }

  void sum_in_fixed_point() const {
    const auto log2 = [](uint64_t count) { return static_cast<int>(std::bit_width(count - 1)); };
    // More terms than this would take years to add.
    constexpr int kMostLog2Terms = 56;
    const FixedPointScatter<Real> fixed{
        sums_in(context_.scratch<FixedPointSum<Real>>(elements())),
        zeroed(context_, context_.scratch<Largest<Real>>(planes()), planes()),
        std::min(2 + log2(pixels_of(inputs_.input)) + 2 * log2(inputs_.kernel_size),
                 kMostLog2Terms)};
    launch(context_, find_largest_kernel<T>, shape_, grid_, gradients_.of_output, fixed.largest);
    scatter(fixed);
    launch(context_, round_sums_kernel<T>, shape_, grid_, fixed, gradients_.of_input);
  }

  const CudaContext& context_;
  const ResampleInputs<T>& inputs_;
  const ResampleGradients<T>& gradients_;
  SamplingGrid grid_ = SamplingGrid::of(inputs_.input, knob("RT", 9), knob("RW", 5));
  LaunchShape shape_{.blocks = grid_.blocks, .threads = 1 << knob("RT", 9)};
};

}  // namespace

template <typename T>
void resample(const CudaContext& context, const ResampleInputs<T>& inputs,
              const View<T, 4>& output) {
  const auto grid = SamplingGrid::of(output, knob("RT", 8), knob("RW", 5));
  launch(context, resample_kernel<T>, LaunchShape{.blocks = grid.blocks, .threads = 1 << knob("RT", 8)}, grid,
         inputs, output);
}

template <typename T>
void resample_backward(const CudaContext& context, const ResampleInputs<T>& inputs,
                       const ResampleGradients<T>& gradients) {
  Backward<T>(context, inputs, gradients).run();
}

#define INSTANTIATE(T)                                                                     \
  template void resample(const CudaContext&, const ResampleInputs<T>&, const View<T, 4>&); \
  template void resample_backward(const CudaContext&, const ResampleInputs<T>&,            \
                                  const ResampleGradients<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
