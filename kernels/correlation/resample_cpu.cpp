// The reads of a run of outputs are found once for all channels. A kernel larger than 1 repeats
// that for each offset within it.
#include <vector>

#include "kernels/core/cpu/partial_sums.h"
#include "kernels/correlation/cpu/warp.h"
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
        frame_(inputs.input),
        longest_(std::min<int64_t>(Reads<Real>::kLongest, frame_.width)),
        reads_{.frame = frame_, .bilinear = inputs.bilinear},
        values_(frame_.lanes_are_channels ? Rows<Real>(1, longest_ * frame_.channels)
                                          : Rows<Real>(frame_.channels, longest_)),
        slopes_(2, longest_) {}

  void write_output(int64_t image, Span rows, const View<T, 4>& output) {
    for_each_run(image, rows, frame_.width, longest_, [&](const Run& run) {
      load_flow(run, {0, 2});
      values_.clear();
      for_each_offset(run, [&] { add_samples(context_, reads_, input(image), values()); });
      copy_matrix(context_, values(), run.part_of(output), frame_.channels, run.size);
    });
  }

  void write_flow_gradient(int64_t image, Span rows, const ResampleGradients<T>& gradients) {
    for_each_run(image, rows, frame_.width, longest_, [&](const Run& run) {
      slopes_.clear();
      if (inputs_.bilinear) {
        load_flow(run, {0, 2});
        load_incoming(run, gradients);
        for_each_offset(
            run, [&] { add_slopes(context_, reads_, input(image), values(), slopes_.all()); });
      }
      run.with_part_of(gradients.of_flow, [&](auto of_flow) {
        copy_matrix(context_, slopes_.all(), of_flow, 2, run.size);
      });
    });
  }

  void write_input_gradient(int64_t image, Span rows, const ResampleGradients<T>& gradients) {
    const Matrix<T> band = image_row(gradients.of_input, image, rows.begin);
    const int64_t pixels = rows.size() * frame_.width;
    const bool planar = band.column_stride == 1;
    if constexpr (std::is_same_v<T, Real>) {
      for (int64_t c = 0; c < frame_.channels; ++c) {
        std::fill_n(planar ? band[c] : band.data + c * pixels, pixels, Real{0});
      }
      add_input_gradient(image, rows, gradients, band);
    } else {
      std::vector<Real> storage(frame_.channels * pixels);
      const Matrix<Real> sums{storage.data(), planar ? pixels : 1, band.column_stride};
      add_input_gradient(image, rows, gradients, sums);
      copy_matrix(context_, sums, band, frame_.channels, pixels);
    }
  }

 private:
  // Adds what every output brings to these rows. Each sum thus goes in the order of the outputs,
  // however the rows are shared among threads.
  void add_input_gradient(int64_t image, Span rows, const ResampleGradients<T>& gradients,
                          Matrix<Real> sums) {
    for_each_run(image, {0, frame_.height}, frame_.width, longest_, [&](const Run& run) {
      load_flow(run, {1, 2});
      const Span reach = reads_.reach(context_, run);
      if (reach.begin >= rows.end || reach.end + inputs_.kernel_size - 1 <= rows.begin) return;
      load_flow(run, {0, 1});
      load_incoming(run, gradients);
      for_each_offset(run, [&] {
        scatter(context_, reads_, values(), sums, rows);
        probe(run, sums, frame_.places(rows));
      });
    });
    partial_sums_.restore();
  }

  void probe(const Run& run, Matrix<Real> sums, Span owned) {
    const Probe probe(run);
    reads_.for_each_tap([&](int tap) {
      const int64_t place = reads_.place[tap][probe.index];
      if (!owned.contains(place)) return;
      // With a larger kernel, each pixel brings many terms.
      if (inputs_.kernel_size == 1 && !probe.is_far_from(place / frame_.unit, frame_.width)) return;
      for (int64_t c = 0; c < frame_.channels; ++c) {
        partial_sums_.check(reads_.weight[tap][probe.index] * values()(c, probe.index),
                            sums(c, (place - owned.begin) / frame_.unit));
      }
    });
  }

  [[nodiscard]] Matrix<const T> input(int64_t image) const {
    return image_row(inputs_.input, image, 0);
  }

  Matrix<Real> values() {
    return frame_.lanes_are_channels ? Matrix<Real>{values_[0], 1, frame_.channels} : values_.all();
  }

  void load_flow(const Run& run, Span axes) {
    const Matrix<Real> to{reads_.flow[axes.begin], Reads<Real>::kLongest};
    run.with_part_of(inputs_.flow, [&](auto flow) {
      copy_matrix(context_, flow.from(axes.begin), to, axes.size(), run.size);
    });
  }

  void load_incoming(const Run& run, const ResampleGradients<T>& gradients) {
    copy_matrix(context_, run.part_of(gradients.of_output), values(), frame_.channels, run.size);
  }

  template <typename Visit>
  void for_each_offset(const Run& run, const Visit& visit) {
    for (int down = 0; down < inputs_.kernel_size; ++down) {
      for (int across = 0; across < inputs_.kernel_size; ++across) {
        reads_.locate(context_, run, down, across);
        visit();
      }
    }
  }

  const CpuContext& context_;
  const ResampleInputs<T>& inputs_;
  Frame frame_;
  int64_t longest_;
  Reads<Real> reads_;
  Rows<Real> values_;  // of a run: its outputs, or their gradients
  Rows<Real> slopes_;
  PartialSums<Real> partial_sums_;
};

// Shares all rows among the threads, for one of Worker's passes.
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
