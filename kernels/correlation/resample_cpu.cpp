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

// One thread's buffers, and its passes over some rows of an image.
template <typename T>
class Worker {
  using Real = Compute<T>;

 public:
  Worker(const CpuContext& context, const ResampleInputs<T>& inputs)
      : context_(context),
        inputs_(inputs),
        layout_(inputs.input),
        max_run_(std::min<int64_t>(RunTaps<Real>::kMaxLength, layout_.width)),
        taps_{.layout = layout_, .bilinear = inputs.bilinear},
        values_(layout_.lanes_are_channels ? Rows<Real>(1, max_run_ * layout_.channels)
                                           : Rows<Real>(layout_.channels, max_run_)),
        slopes_(2, max_run_) {}

  void write_output(int64_t image, Span rows, const View<T, 4>& output) {
    for_each_run(image, rows, layout_.width, max_run_, [&](const Run& run) {
      load_flow(run, {0, 2});
      values_.clear();
      for_each_kernel_shift(run, [&] { add_samples(context_, taps_, input(image), values()); });
      copy_matrix(context_, values(), run.part_of(output), layout_.channels, run.size);
    });
  }

  void write_flow_gradient(int64_t image, Span rows, const ResampleGradients<T>& gradients) {
    for_each_run(image, rows, layout_.width, max_run_, [&](const Run& run) {
      slopes_.clear();
      if (inputs_.bilinear) {
        load_flow(run, {0, 2});
        load_grad_output(run, gradients);
        for_each_kernel_shift(
            run, [&] { add_slopes(context_, taps_, input(image), values(), slopes_.all()); });
      }
      run.with_part_of(gradients.of_flow, [&](auto of_flow) {
        copy_matrix(context_, slopes_.all(), of_flow, 2, run.size);
      });
    });
  }

  void write_input_gradient(int64_t image, Span rows, const ResampleGradients<T>& gradients) {
    const Matrix<T> band = image_row(gradients.of_input, image, rows.begin);
    const int64_t pixels = rows.size() * layout_.width;
    const bool is_nchw = band.column_stride == 1;
    if constexpr (std::is_same_v<T, Real>) {
      for (int64_t c = 0; c < layout_.channels; ++c) {
        std::fill_n(is_nchw ? band[c] : band.data + c * pixels, pixels, Real{0});
      }
      add_input_gradient(image, rows, gradients, band);
    } else {
      std::vector<Real> storage(layout_.channels * pixels);
      const Matrix<Real> sums{storage.data(), is_nchw ? pixels : 1, band.column_stride};
      add_input_gradient(image, rows, gradients, sums);
      copy_matrix(context_, sums, band, layout_.channels, pixels);
    }
  }

 private:
  // Goes through all outputs of the image, and adds the terms that fall in these rows. Each sum is
  // thus added in the order of the outputs, with any number of threads.
  void add_input_gradient(int64_t image, Span rows, const ResampleGradients<T>& gradients,
                          Matrix<Real> sums) {
    for_each_run(image, {0, layout_.height}, layout_.width, max_run_, [&](const Run& run) {
      load_flow(run, {1, 2});
      const Span reach = taps_.reach(context_, run);
      if (reach.begin >= rows.end || reach.end + inputs_.kernel_size - 1 <= rows.begin) return;
      load_flow(run, {0, 1});
      load_grad_output(run, gradients);
      for_each_kernel_shift(run, [&] {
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
    run.with_part_of(inputs_.flow, [&](auto flow) {
      copy_matrix(context_, flow.from(axes.begin), to, axes.size(), run.size);
    });
  }

  void load_grad_output(const Run& run, const ResampleGradients<T>& gradients) {
    copy_matrix(context_, run.part_of(gradients.of_output), values(), layout_.channels, run.size);
  }

  template <typename Visit>
  void for_each_kernel_shift(const Run& run, const Visit& visit) {
    for (int down = 0; down < inputs_.kernel_size; ++down) {
      for (int across = 0; across < inputs_.kernel_size; ++across) {
        taps_.locate(context_, run, down, across);
        visit();
      }
    }
  }

  const CpuContext& context_;
  const ResampleInputs<T>& inputs_;
  InputLayout layout_;
  int64_t max_run_;
  RunTaps<Real> taps_;
  Rows<Real> values_;  // of a run: its outputs, or their gradients
  Rows<Real> slopes_;
  PartialSums<Real> partial_sums_;
};

// Runs one of Worker's passes, with all rows divided among the threads.
template <auto kPass, typename T, typename Results>
void run_pass(const CpuContext& context, const ResampleInputs<T>& inputs, const Results& results) {
  const auto& sizes = inputs.input.sizes;
  const double cost = cost_of(4, sizes[1], sizes[3], inputs.kernel_size, inputs.kernel_size);
  parallel_rows(context, {0, sizes[0]}, sizes[2], cost, [&] {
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
