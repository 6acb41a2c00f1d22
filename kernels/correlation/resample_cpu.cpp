// `resample2d` (resample.h) on the CPU.
//
// A thread owns rows of the result, and takes the outputs in runs of up to 256. It computes a run's
// taps once (cpu/taps.h), and applies them to all channels (cpu/resample.h). A kernel_size above 1
// repeats that for each position within the box. For the input's gradient, a thread owns rows of
// the input and ignores the taps outside them, so there are no atomics.
#include <vector>

#include "kernels/core/cpu/partial_sums.h"
#include "kernels/correlation/cpu/resample.h"
#include "kernels/correlation/resample.h"

namespace encoding_ops::kernels::correlation {
namespace {

using namespace cpu;

// A run wraps over rows and images only while the values of all its channels stay in the cache.
template <typename T>
int64_t max_run_length(const View<T, 4>& input) {
  constexpr int64_t kMaxValues = 1 << 14;
  const Frames frames = Frames::of(input);
  const int64_t wanted = std::max<int64_t>(frames.width, kMaxValues / input.sizes[1]);
  return std::min({wanted, frames.count * frames.pixels(), RunTaps<Compute<T>>::kMaxLength});
}

// One thread's buffers, and its passes over some rows of an image or a stack.
template <typename T>
class Worker {
  using Real = Compute<T>;

 public:
  Worker(const CpuContext& context, const ResampleInputs<T>& inputs)
      : context_(context),
        inputs_(inputs),
        layout_(inputs.input),
        frames_(Frames::of(inputs.input)),
        max_run_(max_run_length(inputs.input)),
        taps_{.layout = layout_, .bilinear = inputs.bilinear},
        values_(layout_.lanes_are_channels ? Rows<Real>(1, max_run_ * layout_.channels)
                                           : Rows<Real>(layout_.channels, max_run_)),
        slopes_(2, max_run_) {}

  void write_output(int64_t image, Span rows, const View<T, 4>& output) {
    for_each_run(image, rows, frames_, max_run_, [&](const Run& run) {
      load_flow(run, {0, 2});
      values_.clear();
      for_each_kernel_shift(run, [&] { add_samples(context_, taps_, input(image), values()); });
      run.store(context_, values(), output, {0, layout_.channels});
    });
  }

  void write_flow_gradient(int64_t image, Span rows, const ResampleGradients<T>& gradients) {
    for_each_run(image, rows, frames_, max_run_, [&](const Run& run) {
      slopes_.clear();
      if (inputs_.bilinear) {
        load_flow(run, {0, 2});
        load_grad_output(run, gradients);
        for_each_kernel_shift(
            run, [&] { add_slopes(context_, taps_, input(image), values(), slopes_.all()); });
      }
      run.store(context_, slopes_.all(), gradients.of_flow, {0, 2});
    });
  }

  void write_input_gradient(int64_t image, Span rows, const ResampleGradients<T>& gradients) {
    const Matrix<T> band = image_row(gradients.of_input, image, rows.begin);
    const int64_t pixels = rows.size() * layout_.width;
    // Some rows of an NCHW image are a piece of each channel. Any other band is contiguous.
    const bool is_nchw = band.column_stride == 1;
    const int64_t pieces = is_nchw && rows.size() < layout_.height ? layout_.channels : 1;
    const int64_t length = layout_.channels * pixels / pieces;
    if constexpr (std::is_same_v<T, Real>) {
      for (int64_t i = 0; i < pieces; ++i) std::fill_n(band[i], length, Real{0});
      add_input_gradient(image, rows, gradients, band);
    } else {
      std::vector<Real> storage(pieces * length);
      const int64_t channel_stride = is_nchw ? std::min(pixels, frames_.pixels()) : 1;
      add_input_gradient(image, rows, gradients,
                         {storage.data(), channel_stride, band.column_stride});
      copy_matrix(context_, Matrix<Real>{storage.data(), length},
                  Matrix<T>{band.data, band.row_stride}, pieces, length);
    }
  }

 private:
  // Goes through all outputs of the image, and adds the terms that fall in these rows. Each sum is
  // thus added in the order of the outputs, with any number of threads.
  void add_input_gradient(int64_t image, Span rows, const ResampleGradients<T>& gradients,
                          Matrix<Real> sums) {
    const Span all_rows{0, std::max<int64_t>(layout_.height, rows.end)};
    for_each_run(image, all_rows, frames_, max_run_, [&](const Run& run) {
      load_flow(run, {1, 2});
      if (rows.size() < all_rows.size()) {
        const Span reach = taps_.reach(context_, run);
        if (!rows.overlaps({reach.begin, reach.end + inputs_.kernel_size - 1})) return;
      }
      load_flow(run, {0, 1});
      load_grad_output(run, gradients);
      for_each_kernel_shift</*kMerges=*/true>(run, [&] {
        scatter(context_, taps_, values(), sums, rows);
        probe(run, sums, layout_.offsets(rows));
      });
    });
    partial_sums_.restore();
  }

  // Checks one pixel of the run for sums that may drift (partial_sums.h).
  void probe(const Run& run, Matrix<Real> sums, Span owned) {
    const Probe probe(run);
    taps_.for_each_tap([&](int tap) {
      const int64_t offset = taps_.offset[tap][probe.index];
      if (!owned.contains(offset)) return;
      // With a kernel_size above 1, even nearby pixels add many terms.
      if (inputs_.kernel_size == 1 &&
          !probe.is_far_from(offset / layout_.pixel_stride, layout_.width))
        return;
      for (int64_t c = 0; c < layout_.channels; ++c) {
        partial_sums_.check(taps_.weight[tap][probe.index] * values()(c, probe.index),
                            sums(c, (offset - owned.begin) / layout_.pixel_stride));
      }
    });
  }

  [[nodiscard]] Matrix<const T> input(int64_t image) const {
    return image_row(inputs_.input, image, 0);
  }

  Matrix<Real> values() {
    return layout_.lanes_are_channels ? Matrix<Real>{values_[0], 1, layout_.channels}
                                      : values_.all();
  }

  void load_flow(const Run& run, Span axes) {
    const Matrix<Real> to{taps_.flow[axes.begin], RunTaps<Real>::kMaxLength};
    run.load(context_, inputs_.flow, axes, to);
  }

  void load_grad_output(const Run& run, const ResampleGradients<T>& gradients) {
    run.load(context_, gradients.of_output, {0, layout_.channels}, values());
  }

  template <bool kMerges = false, typename Visit>
  void for_each_kernel_shift(const Run& run, const Visit& visit) {
    for (int down = 0; down < inputs_.kernel_size; ++down) {
      for (int across = 0; across < inputs_.kernel_size; ++across) {
        taps_.template locate<kMerges>(context_, run, down, across);
        visit();
      }
    }
  }

  const CpuContext& context_;
  const ResampleInputs<T>& inputs_;
  InputLayout layout_;
  Frames frames_;
  int64_t max_run_;
  RunTaps<Real> taps_;
  Rows<Real> values_;  // of a run: its outputs, or their gradients
  Rows<Real> slopes_;
  PartialSums<Real> partial_sums_;
};

// Runs one of Worker's passes, with all rows divided among the threads.
template <auto kPass, typename T, typename Results>
void run_pass(const CpuContext& context, const ResampleInputs<T>& inputs, const Results& results) {
  constexpr int kCostToLocate = 2;
  const Frames frames = Frames::of(inputs.input);
  const int64_t stack = frames.images_per_run(max_run_length(inputs.input));
  const double cost =
      cost_of(4, inputs.input.sizes[1] + kCostToLocate, inputs.kernel_size, inputs.kernel_size);
  parallel_stacks(context, frames, {0, frames.count}, stack, cost, [&] {
    return [&, worker = Worker<T>(context, inputs)](int64_t image, Span rows) mutable {
      (worker.*kPass)(image, rows, results);
    };
  });
}

}  // namespace

template <typename T>
void resample(const CpuContext& context, const ResampleInputs<T>& inputs,
              const View<T, 4>& output) {
  run_pass<&Worker<T>::write_output>(context, inputs, output);
}

template <typename T>
void resample_backward(const CpuContext& context, const ResampleInputs<T>& inputs,
                       const ResampleGradients<T>& gradients) {
  if (gradients.of_flow) run_pass<&Worker<T>::write_flow_gradient>(context, inputs, gradients);
  if (gradients.of_input) run_pass<&Worker<T>::write_input_gradient>(context, inputs, gradients);
}

#define INSTANTIATE(T)                                                                    \
  template void resample(const CpuContext&, const ResampleInputs<T>&, const View<T, 4>&); \
  template void resample_backward(const CpuContext&, const ResampleInputs<T>&,            \
                                  const ResampleGradients<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
