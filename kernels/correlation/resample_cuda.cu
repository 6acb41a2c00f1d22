// resample2d's kernels and their launches. gpu/resample/sampling.cuh says what a thread owns.
#include "kernels/core/gpu/float_accumulator.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/correlation/gpu/resample/scatter.cuh"
#include "kernels/correlation/resample.h"

namespace encoding_ops::kernels::correlation {
namespace {

// Calls use(first channel, count, values) for this thread's channels, kBatch at a time, where
// values[i] comes from read(channel). All loads of a batch are issued before any is used.
template <int kBatch, typename Read, typename Use>
__device__ __forceinline__ void for_each_batch(const SamplingThread& thread, int channels,
                                               const Read& read, const Use& use) {
#pragma unroll 1
  for (int first = thread.first_channel; first < channels; first += kBatch * thread.subwarp_size) {
    decltype(read(0)) values[kBatch] = {};
    int count = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * thread.subwarp_size >= channels) break;
      values[i] = read(first + i * thread.subwarp_size);
      ++count;
    }
    use(first, count, values);
  }
}

// A thread reads its pixel's flow and finds the taps once, and then loops over its channels. There
// is no shared memory: neighbouring pixels share their taps through the cache.
template <typename T, int kBatch>
__global__ void __launch_bounds__(kThreads)
    resample_kernel(const SamplingGrid grid, const ResampleInputs<T> inputs,
                    const View<T, 4> output) {
  constexpr Tiling kTiling = kBatch < kBatchChannels ? Tiling::kWholeWarps : Tiling::kAny;
  const SamplingThread thread(grid, frame_of(output), kTiling);
  if (!thread.has_pixel) return;
  const T* const image = &inputs.input(thread.image, 0, 0, 0);
  T* const results = &output(thread.image, 0, thread.pixel.y, thread.pixel.x);
  dispatch_sampling<kTiling>(inputs, [&](auto sampling) {
    const Sampler<T, decltype(sampling)::value> sampler(inputs, thread.image, thread.pixel);
    for_each_batch<kBatch>(
        thread, kBatch < kBatchChannels ? kBatch : output.sizes[1],
        [&](int channel) {
          return sampler.read(image + channel * output.strides[1], [](const T* at) { return *at; });
        },
        [&](int first, int count, const auto& values) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const int channel = first + i * thread.subwarp_size;
            if (i < count)
              results[channel * output.strides[1]] = narrow<T>(sampler.blend(values[i]));
          }
        });
  });
}

// The blocks per multiprocessor to ask of __launch_bounds__.
template <typename T, typename Scatter>
constexpr int backward_blocks() {
  if (sizeof(T) == 8) return 1;
  if (Scatter::kBatch < kBatchChannels)
    return resident_blocks(kThreads, Scatter::kBatch == 1 ? 6 : 5);
  return Scatter::kTiling == Tiling::kSubwarps && sizeof(T) == 2 ? 4 : 3;
}

// A function, since in a generic lambda nvcc 12.1 would compile the discarded branch.
template <typename SamplerType, typename Scatter, typename Run>
__device__ __forceinline__ void run_without_drift(const SamplingThread& thread,
                                                  const SamplerType& sampler,
                                                  const Scatter& scatter, const Run& run) {
  if constexpr (Scatter::kCanDrift) {
    if (scatter.may_drift(thread, sampler))
      return run(sampler, UnbiasedScatter<Scatter::kTiling>{scatter.sums});
  }
  run(sampler, scatter);
}

// Either or both gradients, in one pass over the output's gradient. The input's is scattered to the
// taps (scatter.cuh). The flow's is a sum over the channels of grad_output times the blend's
// derivative, reduced over the sub-warp. Threads beyond the frame do not exit early, since the
// scatters need whole warps.
template <typename T, typename Scatter>
__global__ void __launch_bounds__(kThreads, backward_blocks<T, Scatter>())
    resample_backward_kernel(const SamplingGrid grid, const ResampleInputs<T> inputs,
                             const ResampleGradients<T> gradients, const Scatter scatter) {
  using Real = Compute<T>;
  constexpr int kBatch = Scatter::kBatch;
  SamplingThread thread(grid, frame_of(inputs.input), Scatter::kTiling);
  const Point pixel = thread.pixel;
  const int64_t grid_image = thread.image;  // counts each chunk as an image
  const bool leads_subwarp = thread.has_pixel && thread.first_channel == 0;
  int end_channel = kBatch < kBatchChannels ? kBatch : static_cast<int>(inputs.input.sizes[1]);
  if (kBatch == kBatchChannels && Scatter::kTiling != Tiling::kSubwarps &&
      grid.chunks.count() > 1) {
    const ChannelChunks::Chunk chunk = grid.chunks[static_cast<int>(grid_image)];
    thread.image = chunk.image;
    thread.first_channel = chunk.first_channel;
    end_channel = chunk.end_channel;
  }
  const T* const image = &inputs.input(thread.image, 0, 0, 0);
  const T* const grads = &gradients.of_output(thread.image, 0, pixel.y, pixel.x);
  Real grad_x = 0;
  Real grad_y = 0;

  const auto run_with = [&]<typename SamplerType>(const SamplerType& sampler,
                                                  const auto& chosen_scatter) {
    const auto add_batch = chosen_scatter.start(thread, sampler);
    const bool has_slopes = SamplerType::kTaps > 1 && gradients.of_flow;

#pragma unroll 1
    for (int first = thread.first_channel; first < end_channel;
         first += kBatch * thread.subwarp_size) {
      // The loads are predicated instead of branched over, so that they are all in flight together.
      T grad_output[kBatch];
      typename SamplerType::Values values[kBatch];
      int count = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int channel = first + i * thread.subwarp_size;
        const bool exists = channel < end_channel;
        grad_output[i] = load_or_zero(exists, grads + channel * gradients.of_output.strides[1]);
        values[i] = sampler.read(image + channel * inputs.input.strides[1], [&](const T* at) {
          return load_or_zero(exists && has_slopes, at);
        });
        count += exists;
      }
      // With plain Real, nvcc 12.1 would check the asm below for float64 too.
      ChannelPack<decltype(sampler.blend(values[0])), kBatch> batch;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch.at[i] = widen(grad_output[i]);
        // Pins the widened value. Otherwise the compiler widens it again for each tap, which then
        // needs a branch.
        if constexpr (sizeof(T) == 2) asm volatile("" : "+f"(batch.at[i]));
        if constexpr (SamplerType::kTaps > 1) {
          grad_x += batch.at[i] * sampler.slope_x(values[i]);
          grad_y += batch.at[i] * sampler.slope_y(values[i]);
        }
      }
      add_batch(first, count, batch);
    }
  };
  dispatch_sampling<Scatter::kTiling>(inputs, [&](auto sampling) {
    const Sampler<T, decltype(sampling)::value> sampler(inputs, thread.image, pixel);
    run_without_drift(thread, sampler, scatter, run_with);
  });

  subwarp_sum(thread.subwarp_size, grad_x, grad_y);
  if (leads_subwarp) store_pixel(gradients.of_flow, grid_image, pixel, {grad_x, grad_y});
}

template <typename T>
__global__ void round_sums_kernel(const SamplingGrid grid, const FixedPointSums<Compute<T>> sums,
                                  const View<T, 4> result) {
  constexpr int kBatch = kBatchChannels;
  const SamplingThread thread(grid, frame_of(result));
  if (!thread.has_pixel) return;
  const auto [y, x] = thread.pixel;
  for_each_batch<kBatch>(
      thread, result.sizes[1], [&](int channel) { return sums(thread.image, channel, y, x); },
      [&](int first, int count, const auto& values) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int channel = first + i * thread.subwarp_size;
          if (i < count)
            result(thread.image, channel, y, x) =
                narrow<T>(values[i].value(sums.format(thread.image, channel)));
        }
      });
}

LaunchShape shape_of(const SamplingGrid& grid) {
  return {.blocks = grid.blocks, .threads = kThreads};
}

// Calls run<batch size>(). Only the common kinds of thin images are worth kernels of their own.
template <typename T, typename Run>
void for_batch_size(const View<const T, 4>& input, const Run& run) {
  if constexpr (sizeof(T) <= 4) {
    if (input.sizes[1] == 1) return run.template operator()<1>();
  }
  if constexpr (sizeof(T) == 4) {
    if (input.sizes[1] == 2) return run.template operator()<2>();
  }
  run.template operator()<kBatchChannels>();
}

// `sums` is absent if only the flow's gradient is wanted.
template <typename T, typename Sums>
void launch_backward(const CudaContext& context, const ResampleInputs<T>& inputs,
                     const ResampleGradients<T>& gradients, const Sums& sums) {
  const auto grid = SamplingGrid::of(
      inputs.input, sums ? scattering_lanes(inputs.input) : interleaved_lanes(inputs.input),
      ChannelChunks::of(inputs.input));
  const auto run = [&](const MixedView<T, 4>& grad_flow) {
    const auto launch_with = [&]<typename Scatter>(const Scatter& scatter) {
      launch(context, resample_backward_kernel<T, Scatter>, shape_of(grid), grid, inputs,
             {gradients.of_output, {}, grad_flow}, scatter);
    };
    const Tiling tiling = grid.tiling(inputs);
    if constexpr (std::is_same_v<Sums, FloatingSums<float>>) {
      if (tiling == Tiling::kSubwarps)
        return launch_with(GlobalScatter<Sums, Tiling::kSubwarps>{sums});
    }
    if (tiling != Tiling::kWholeWarps) return launch_with(GlobalScatter<Sums>{sums});
    for_batch_size(inputs.input, [&]<int kBatch>() {
      sums ? launch_with(PrivatizedScatter<Sums, kBatch>{sums}) : launch_with(NoScatter<kBatch>{});
    });
  };
  if (grid.chunks.count() == 1 || !gradients.of_flow) return run(gradients.of_flow);
  // Unless it holds the sums itself, the input's gradient is still unwritten, and can lend its
  // memory.
  void* const unwritten = gradients.of_input.data;
  sum_over_chunks(
      context, inputs.input, gradients.of_flow, unwritten == sums.data ? nullptr : unwritten,
      [&](const View<Compute<T>, 4>& partial_sums) { run(MixedView<T, 4>(partial_sums)); });
}

// The deterministic path: find each plane's scale, scatter in fixed point, and round. A sum takes 8
// bytes or more, so to bound the scratch memory, 16-bit data takes half of the channels at a time.
template <typename T>
void sum_in_fixed_point(const CudaContext& context, const ResampleInputs<T>& inputs,
                        const ResampleGradients<T>& gradients) {
  using Real = Compute<T>;
  const auto log2 = [](uint64_t count) { return static_cast<int>(std::bit_width(count - 1)); };
  constexpr int kMaxLog2Terms = 56;  // more would take years to add
  const int log2_terms =
      std::min(2 + log2(pixels_of(inputs.input)) + 2 * log2(inputs.kernel_size), kMaxLog2Terms);
  const int64_t images = inputs.input.sizes[0];
  const int64_t channels = inputs.input.sizes[1];
  const int64_t chunk_channels = sizeof(T) == 2 ? std::max<int64_t>(channels / 2, 1) : channels;
  // One allocation, because a small problem's time is the host's.
  const int64_t planes = images * chunk_channels;
  const int64_t sum_count = planes * pixels_of(inputs.input);
  const int64_t words = sum_count + ceil_div(planes, 2);
  static_assert(sizeof(FixedPointSum<Real>) == 2 * sizeof(MaxMagnitude<Real>));
  auto* const memory = context.scratch<FixedPointSum<Real>>(words);
  auto* const max_magnitudes = reinterpret_cast<MaxMagnitude<Real>*>(memory + sum_count);
  // The flow's gradient sums over all channels, so it can join the scatter only if that does too.
  const bool is_one_chunk = chunk_channels == channels;
  if (gradients.of_flow && !is_one_chunk)
    launch_backward(context, inputs, gradients, FloatingSums<Real>{});

  for (int64_t first = 0; first < channels; first += chunk_channels) {
    const auto chunk_of = [&](auto view) {
      view.data += first * view.strides[1];
      view.sizes[1] = std::min(chunk_channels, channels - first);
      return view;
    };
    ResampleInputs<T> chunk_inputs = inputs;
    chunk_inputs.input = chunk_of(inputs.input);
    const ResampleGradients<T> chunk_gradients{
        chunk_of(gradients.of_output), chunk_of(gradients.of_input),
        is_one_chunk ? gradients.of_flow : MixedView<T, 4>{}};
    const FixedPointSums<Real> sums{dense_like(memory, chunk_inputs.input), max_magnitudes,
                                    log2_terms};
    prepare_sums(context, chunk_gradients.of_output, sums);
    launch_backward(context, chunk_inputs, chunk_gradients, sums);
    const auto grid = SamplingGrid::of(chunk_inputs.input);
    launch(context, round_sums_kernel<T>, shape_of(grid), grid, sums, chunk_gradients.of_input);
  }
}

}  // namespace

template <typename T>
void resample(const CudaContext& context, const ResampleInputs<T>& inputs,
              const View<T, 4>& output) {
  const auto grid = SamplingGrid::of(output);
  const auto run = [&]<int kBatch>() {
    launch(context, resample_kernel<T, kBatch>, shape_of(grid), grid, inputs, output);
  };
  if (grid.tiling(inputs) != Tiling::kWholeWarps) return run.template operator()<kBatchChannels>();
  for_batch_size(inputs.input, run);
}

template <typename T>
void resample_backward(const CudaContext& context, const ResampleInputs<T>& inputs,
                       const ResampleGradients<T>& gradients) {
  const auto add_to = [&](const View<Compute<T>, 4>& sums) {
    launch_backward(context, inputs, gradients, FloatingSums<Compute<T>>{sums});
  };
  if (!gradients.of_input) return add_to({});
  if (context.deterministic) return sum_in_fixed_point(context, inputs, gradients);
  sum_into(context, gradients.of_input, add_to);
}

#define INSTANTIATE(T)                                                                     \
  template void resample(const CudaContext&, const ResampleInputs<T>&, const View<T, 4>&); \
  template void resample_backward(const CudaContext&, const ResampleInputs<T>&,            \
                                  const ResampleGradients<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
