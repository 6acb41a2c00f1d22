// `separable_conv` on the CPU; separable.h has the formula.
//
// A thread owns a band of rows, and the lanes of a vector are adjacent pixels, so every load is
// contiguous although each pixel has its own filters. The output and all three gradients use one
// micro-kernel, filter_lines(), which applies a 1-D filter to the rows or columns of a window. The
// input's gradient is a gather along x, and its threads own rows of the input, so it needs no
// atomics.
#include "kernels/core/cpu/run.h"
#include "kernels/interpolation/separable.h"

namespace encoding_ops::kernels::interpolation {
namespace {

// For each of `lines`, calls use(line, sum over taps of filter[tap] * window(line, tap)). Each
// element of the two matrices is the start of a vector. Up to eight lines are accumulated in
// registers at once, and share each load of the filter.
template <typename Vec, typename Real, typename Use>
void filter_lines(Matrix<Real> filter, int64_t taps, Matrix<Real> window, Span lines,
                  const Use& use) {
  for_each_block<8>(lines, [&]<int kLines>(int64_t first) {
    Vec sums[kLines];
    unrolled<kLines>([&](int line) { sums[line] = 0; });
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Vec weight = Vec::load(filter[tap]);
      const Matrix<Real> values = window.from(first, tap);
      unrolled<kLines>([&](int line) {
        sums[line] = multiply_add(weight, Vec::load(values[line]), sums[line]);
      });
    }
    unrolled<kLines>([&](int line) { use(first + line, sums[line]); });
  });
}

// An NCHW copy, in the compute type, of some images of the input or of its gradient. Rows are
// padded, so that a vector may run past their end.
template <typename Real>
class PaddedPlanes {
 public:
  PaddedPlanes(const CpuContext& context, const AnyMap<const Real>& input)
      : frames_(Frames::of(input)),
        channels_(input.size(1)),
        pitch_(padded_pitch(frames_.width)),
        images_per_round_(images_per_round(frames_.count, channels_ * frames_.pixels())),
        data_(context.scratch<Real>(images_per_round_ * channels_ * frames_.height * pitch_)) {}

  // Calls visit(images) for as many at a time as there is room for.
  template <typename Visit>
  void for_each_round(const Visit& visit) const {
    for_each_chunk(frames_.count, images_per_round_, visit);
  }

  // As (y, x).
  [[nodiscard]] Matrix<Real> plane(int64_t image, int64_t channel) const {
    const int64_t index = image % images_per_round_ * channels_ + channel;
    return {data_ + index * frames_.height * pitch_, pitch_};
  }

  void clear(int64_t image, Span rows) const {
    for (int64_t c = 0; c < channels_; ++c) {
      std::fill_n(plane(image, c)[rows.begin], rows.size() * pitch_, Real{0});
    }
  }

  void load(const CpuContext& context, Span images, const AnyMap<const Real>& from) const {
    parallel_rows(context, images, frames_.height, cost_of(channels_, frames_.width), [&] {
      return [&](int64_t image, Span rows) {
        clear(image, rows);  // stale padding might be subnormal, which is slow
        for_each_run(image, rows, frames_.width, frames_.width,
                     [&](const Run& run) { run.load(context, from, {0, channels_}, part(run)); });
      };
    });
  }

  void store(const CpuContext& context, int64_t image, Span rows, const AnyMap<Real>& to) const {
    for_each_run(image, rows, frames_.width, frames_.width,
                 [&](const Run& run) { run.store(context, part(run), to, {0, channels_}); });
  }

 private:
  // As (channel, pixel of the run).
  [[nodiscard]] Matrix<Real> part(const Run& run) const {
    return {&plane(run.image, 0)(run.y, run.x), frames_.height * pitch_};
  }

  Frames frames_;
  int64_t channels_;
  int64_t pitch_;
  int64_t images_per_round_;
  Real* data_;
};

// One thread's buffers for a run of outputs, and its passes over some rows of an image.
template <typename Real>
class Worker {
 public:
  Worker(const CpuContext& context, const SeparableInputs<Real>& inputs,
         const PaddedPlanes<Real>& planes)
      : context_(context),
        inputs_(inputs),
        planes_(planes),
        outputs_(Frames::of(inputs.vertical)),
        channels_(inputs.input.size(1)),
        taps_(inputs.vertical.size(1)),
        max_run_(std::min<int64_t>(kMaxRunLength, outputs_.width)),
        vertical_(taps_, max_run_),
        horizontal_(taps_, max_run_ + taps_),
        values_(channels_, max_run_),
        products_(taps_ + 1, max_run_ + taps_) {}

  void write_output(int64_t image, Span rows, const AnyMap<Real>& output) {
    for_each_run(image, rows, outputs_.width, max_run_, [&](const Run& run) {
      load_filters(run, {0, taps_});
      for (int64_t c = 0; c < channels_; ++c) {
        const auto visit = [window = window(run, c), vertical = vertical_.all(),
                            horizontal = horizontal_.all(), taps = taps_,
                            results = values_[c]]<typename Vec>(int64_t x) {
          Vec sum = 0;
          filter_lines<Vec>(horizontal.from(0, x), taps, window.from(0, x), {0, taps},
                            [&](int64_t row, const Vec& filtered) {
                              sum = multiply_add(Vec::load(vertical[row] + x), filtered, sum);
                            });
          sum.store(results + x);
        };
        for_each_vector<Real>(context_, run.size, visit);
      }
      run.store(context_, values_.all(), output, {0, channels_});
    });
  }

  void write_filter_gradients(int64_t image, Span rows, const SeparableGradients<Real>& gradients) {
    for_each_run(image, rows, outputs_.width, max_run_, [&](const Run& run) {
      load_filters(run, {0, taps_});
      run.load(context_, gradients.of_output, {0, channels_}, values_.all());
      write_filter_gradient(run, horizontal_.all(), /*of_columns=*/false, gradients.of_vertical);
      write_filter_gradient(run, vertical_.all(), /*of_columns=*/true, gradients.of_horizontal);
    });
  }

  // Here `rows` are rows of the input. Terms are added in the order of the output pixels, with any
  // number of threads.
  void write_input_gradient(int64_t image, Span rows, const SeparableGradients<Real>& gradients) {
    planes_.clear(image, rows);
    const Span outputs{std::max<int64_t>(rows.begin - taps_ + 1, 0),
                       std::min<int64_t>(rows.end, outputs_.height)};
    for_each_run(image, outputs, outputs_.width, max_run_, [&](const Run& run) {
      const Span lines{std::max<int64_t>(rows.begin - run.y, 0), std::min(rows.end - run.y, taps_)};
      load_filters(run, lines);
      run.load(context_, gradients.of_output, {0, channels_}, values_.all());
      for (int64_t c = 0; c < channels_; ++c) add_to_input_gradient(run, c, lines);
    });
    planes_.store(context_, image, rows, gradients.of_input);
  }

 private:
  [[nodiscard]] Matrix<Real> window(const Run& run, int64_t channel) const {
    return planes_.plane(run.image, channel).from(run.y, run.x);
  }

  void load_filters(const Run& run, Span lines) {
    run.load(context_, inputs_.vertical, lines, vertical_.from(lines.begin));
    run.load(context_, inputs_.horizontal, {0, taps_}, horizontal_.all());
  }

  // The gradient of one filter's tap is grad_output times the other filter, applied to the row or
  // column of the window that this tap weighs.
  void write_filter_gradient(const Run& run, Matrix<Real> other, bool of_columns,
                             const AnyMap<Real>& gradient) {
    if (!gradient) return;
    products_.clear();
    const Matrix<Real> sums = products_.all();
    for (int64_t c = 0; c < channels_; ++c) {
      const auto visit = [=, window = window(run, c), taps = taps_,
                          grad = values_[c]]<typename Vec>(int64_t x) {
        const Vec grad_output = Vec::load(grad + x);
        const Matrix<Real> own = window.from(0, x);
        filter_lines<Vec>(other.from(0, x), taps, of_columns ? own.transposed() : own, {0, taps},
                          [&](int64_t line, const Vec& filtered) {
                            Real* const sum = sums[line] + x;
                            multiply_add(grad_output, filtered, Vec::load(sum)).store(sum);
                          });
      };
      for_each_vector<Real>(context_, run.size, visit);
    }
    run.store(context_, sums, gradient, {0, taps_});
  }

  // Input column x gets tap i of output column x - i, so both factors step back one column for each
  // tap. Both must be zero beyond the run, because 0 times a stale NaN would spread it.
  void add_to_input_gradient(const Run& run, int64_t channel, Span lines) {
    const Matrix<Real> products = products_.from(1);
    const Matrix<Real> horizontal = horizontal_.all();
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      const auto weigh = [grad = values_[channel], weights = vertical_[line],
                          results = products[line]]<typename Vec>(int64_t x) {
        (Vec::load(grad + x) * Vec::load(weights + x)).store(results + x);
      };
      for_each_vector<Real>(context_, run.size, weigh);
      std::fill(products[line] + run.size, products[line + 1], Real{0});
    }
    if (channel == 0) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        std::fill(horizontal[tap] + run.size, horizontal[tap + 1], Real{0});
      }
    }
    const auto add = [=, sums = window(run, channel), taps = taps_]<typename Vec>(int64_t x) {
      const Matrix<Real> filter{horizontal.data + x, horizontal.row_stride - 1};
      const Matrix<Real> terms{products.data + x, products.row_stride, -1};
      filter_lines<Vec>(filter, taps, terms, lines, [&](int64_t line, const Vec& filtered) {
        (Vec::load(sums[line] + x) + filtered).store(sums[line] + x);
      });
    };
    for_each_vector<Real>(context_, run.size + taps_ - 1, add);
  }

  const CpuContext& context_;
  const SeparableInputs<Real>& inputs_;
  const PaddedPlanes<Real>& planes_;
  Frames outputs_;
  int64_t channels_;
  int64_t taps_;
  int64_t max_run_;
  Rows<Real> vertical_;
  // This and `products_` have room for a window's width of zeros between their rows.
  Rows<Real> horizontal_;
  Rows<Real> values_;  // of the output, or of its gradient
  Rows<Real> products_;
};

// Divides `rows` rows of each image among the threads, for one of Worker's passes.
template <auto kPass, typename Real, typename Results>
void run_pass(const CpuContext& context, const SeparableInputs<Real>& inputs,
              const PaddedPlanes<Real>& planes, Span images, int64_t rows, const Results& results) {
  const int64_t taps = inputs.vertical.size(1);
  const double cost = cost_of(taps, taps, inputs.input.size(1), inputs.vertical.size(3));
  parallel_rows(context, images, rows, cost, [&] {
    return [&, worker = Worker(context, inputs, planes)](int64_t image, Span own) mutable {
      (worker.*kPass)(image, own, results);
    };
  });
}

}  // namespace

template <typename Real>
void convolve(const CpuContext& context, const SeparableInputs<Real>& inputs,
              const AnyMap<Real>& output) {
  const PaddedPlanes planes(context, inputs.input);
  planes.for_each_round([&](Span images) {
    planes.load(context, images, inputs.input);
    run_pass<&Worker<Real>::write_output>(context, inputs, planes, images, output.size(2), output);
  });
}

template <typename Real>
void convolve_backward(const CpuContext& context, const SeparableInputs<Real>& inputs,
                       const SeparableGradients<Real>& gradients) {
  const PaddedPlanes planes(context, inputs.input);
  planes.for_each_round([&](Span images) {
    if (gradients.of_vertical || gradients.of_horizontal) {
      planes.load(context, images, inputs.input);
      run_pass<&Worker<Real>::write_filter_gradients>(context, inputs, planes, images,
                                                      inputs.vertical.size(2), gradients);
    }
    if (gradients.of_input) {
      run_pass<&Worker<Real>::write_input_gradient>(context, inputs, planes, images,
                                                    inputs.input.size(2), gradients);
    }
  });
}

#define INSTANTIATE(Real)                                                                       \
  template void convolve(const CpuContext&, const SeparableInputs<Real>&, const AnyMap<Real>&); \
  template void convolve_backward(const CpuContext&, const SeparableInputs<Real>&,              \
                                  const SeparableGradients<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
