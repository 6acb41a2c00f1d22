// For a run of pixels, a *table* holds a value for each place in their windows. Pixels are its
// lanes, so that blending and its gradients are vector arithmetic too.
#include "kernels/core/cpu/run.h"
#include "kernels/correlation/cpu/blender.h"
#include "kernels/correlation/cpu/drift_guard.h"
#include "kernels/correlation/cpu/window.h"
#include "kernels/correlation/local.h"

namespace encoding_ops::kernels::correlation {
namespace {

using namespace cpu;

constexpr int64_t kMaxRunLength = 64;

template <typename T>
Slicing slicing_of(const LocalInputs<T>& inputs) {
  return {inputs.second.sizes[1], inputs.second.sizes[3], inputs.window()};
}

template <typename T>
double row_cost(const LocalInputs<T>& inputs, int64_t channels) {
  return cost_of(inputs.first.sizes[3], inputs.window(), inputs.window(), channels + 1);
}

// A few images of the second map, in slices.
template <typename T>
class SlicedImages {
  using Real = Compute<T>;

 public:
  SlicedImages(const CpuContext& context, const LocalInputs<T>& inputs)
      : context_(context),
        map_(inputs.second),
        slicing_(slicing_of(inputs)),
        slice_step_(map_.sizes[2] * slicing_.pitch),
        capacity_(images_per_round(map_.sizes[0], slicing_.count * slice_step_)),
        data_(context.scratch<Real>(capacity_ * slicing_.count * slice_step_)) {}

  // Calls use(images) for each few images, once they are sliced.
  template <typename Use>
  void for_each_round(const Use& use) {
    const auto pack = [&](int64_t image, Span rows) {
      for (int64_t y = rows.begin; y < rows.end; ++y) {
        for (int64_t i = 0; i < slicing_.count; ++i) {
          const Matrix<Real> to = slice(image, i).row(y);
          if (slicing_[i].size() < slicing_.depth) std::fill_n(to.data, slicing_.pitch, Real{0});
          copy_matrix(context_, image_row(map_, image, y).from(slicing_[i].begin), to.transposed(),
                      slicing_[i].size(), map_.sizes[3]);
        }
      }
    };
    for_each_chunk(map_.sizes[0], capacity_, [&](Span images) {
      if (slice_step_ > 0) {
        parallel_rows(context_, images, map_.sizes[2], cost_of(map_.sizes[1], map_.sizes[3]),
                      [&] { return pack; });
      }
      use(images);
    });
  }

  [[nodiscard]] Slice<Real> slice(int64_t image, int64_t index) const {
    return {.data = data_ + (image % capacity_ * slicing_.count + index) * slice_step_,
            .rows = {0, map_.sizes[2]},
            .width = map_.sizes[3],
            .depth = slicing_.depth,
            .pitch = slicing_.pitch};
  }

 private:
  const CpuContext& context_;
  const FeatureMap<T>& map_;
  Slicing slicing_;
  int64_t slice_step_;
  int64_t capacity_;
  Real* data_;
};

// One thread's buffers, and its passes over some rows of an image.
template <typename T>
class Worker {
  using Real = Compute<T>;

 public:
  Worker(const CpuContext& context, const LocalInputs<T>& inputs)
      : context_(context),
        inputs_(inputs),
        slicing_(slicing_of(inputs)),
        outputs_(int64_t{inputs.diameter()} * inputs.diameter()),
        longest_(std::min(kMaxRunLength, inputs.first.sizes[3])),
        blender_(context, inputs.diameter(), longest_),
        table_(int64_t{inputs.window()} * inputs.window(), longest_),
        at_outputs_(outputs_, longest_),
        features_(longest_, slicing_.depth),
        slopes_(2, longest_) {}

  void write_output(int64_t image, Span rows, const SlicedImages<T>& second,
                    const View<T, 4>& output) {
    for_each_located_run(image, rows, [&](const Run& run) {
      find_dots(run, second);
      blender_.blend(run.size, table_.all(), at_outputs_.all());
      copy_matrix(context_, at_outputs_.all(), run.part_of(output), outputs_, run.size);
    });
  }

  // Those of the first map and of the coordinates, which each pixel gathers for itself.
  void write_own_gradients(int64_t image, Span rows, const SlicedImages<T>& second,
                           const LocalGradients<T>& gradients) {
    for_each_located_run(image, rows, [&](const Run& run) {
      load_incoming(run, gradients);
      run.with_part_of(gradients.of_coords, [&](auto of_coords) {
        find_dots(run, second);
        blender_.find_slopes(run.size, table_.all(), at_outputs_.all(), slopes_.all());
        copy_matrix(context_, slopes_.all(), of_coords, 2, run.size);
      });
      if (!gradients.of_first) return;
      blender_.find_weights(run.size, at_outputs_.all(), table_.all());
      for (int64_t i = 0; i < slicing_.count; ++i) {
        gather_windows(context_, windows(run), second.slice(image, i));
        copy_matrix(context_, features_.all().transposed(),
                    run.part_of(gradients.of_first).from(slicing_[i].begin), slicing_[i].size(),
                    run.size);
      }
    });
  }

  // Adds up what every window brings to these rows of one slice. Each sum thus goes in the order of
  // the pixels, however the rows are shared among threads.
  void write_second_gradient(int64_t image, Span channels, Span rows,
                             const LocalGradients<T>& gradients) {
    const int64_t width = inputs_.second.sizes[3];
    Rows<Real> storage(1, rows.size() * slicing_.pitch);
    const Slice<Real> sums{storage[0], rows, width, slicing_.depth, slicing_.pitch};
    const auto reaches_rows = [&](const Corner& corner) {
      return corner.y < rows.end && corner.y + inputs_.window() > rows.begin;
    };
    DriftGuard<Real> guard(context_, sums, inputs_.window());
    for_each_located_run(image, {0, inputs_.first.sizes[2]}, [&](const Run& run) {
      guard.count({corners_, corners_ + run.size});
      if (std::none_of(corners_, corners_ + run.size, reaches_rows)) return;
      load_incoming(run, gradients);
      blender_.find_weights(run.size, at_outputs_.all(), table_.all());
      load_features(run, channels);
      scatter_windows(context_, windows(run), sums);
    });
    guard.restore();
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      copy_matrix(context_, sums.row(y).transposed(),
                  image_row(gradients.of_second, image, y).from(channels.begin), channels.size(),
                  width);
    }
  }

 private:
  template <typename Visit>
  void for_each_located_run(int64_t image, Span rows, const Visit& visit) {
    for_each_run(image, rows, inputs_.first.sizes[3], longest_, [&](const Run& run) {
      for (int i = 0; i < run.size; ++i) {
        const Lookup<Real> lookup = inputs_.lookup(image, run.y, run.x + i);
        corners_[i] = {lookup.y.cell, lookup.x.cell};
        blender_.set(i, lookup);
      }
      visit(run);
    });
  }

  Windows<Real> windows(const Run& run) {
    return {corners_, run.size, inputs_.window(), table_.all(), features_.all()};
  }

  void load_incoming(const Run& run, const LocalGradients<T>& gradients) {
    copy_matrix(context_, run.part_of(gradients.of_output), at_outputs_.all(), outputs_, run.size);
  }

  void load_features(const Run& run, Span channels) {
    if (channels.size() < slicing_.depth) features_.clear();
    copy_matrix(context_, run.part_of(inputs_.first).from(channels.begin),
                features_.all().transposed(), channels.size(), run.size);
  }

  void find_dots(const Run& run, const SlicedImages<T>& second) {
    table_.clear();
    for (int64_t i = 0; i < slicing_.count; ++i) {
      load_features(run, slicing_[i]);
      add_window_dots(context_, windows(run), second.slice(run.image, i));
    }
  }

  const CpuContext& context_;
  const LocalInputs<T>& inputs_;
  Slicing slicing_;
  int64_t outputs_;
  int64_t longest_;
  Corner corners_[kMaxRunLength] = {};
  Blender<Real> blender_;
  Rows<Real> table_;
  Rows<Real> at_outputs_;  // the outputs, or their gradients
  Rows<Real> features_;
  Rows<Real> slopes_;
};

// Shares the first map's rows among the threads, for one of Worker's passes that read the second.
template <auto kPass, typename T, typename Results>
void run_pass(const CpuContext& context, const LocalInputs<T>& inputs, const Results& results) {
  const double cost = row_cost(inputs, inputs.first.sizes[1]);
  SlicedImages<T> second(context, inputs);
  second.for_each_round([&](Span images) {
    parallel_rows(context, images, inputs.first.sizes[2], cost, [&] {
      return [&, worker = Worker<T>(context, inputs)](int64_t image, Span rows) mutable {
        (worker.*kPass)(image, rows, second, results);
      };
    });
  });
}

}  // namespace

template <typename T>
void look_up(const CpuContext& context, const LocalInputs<T>& inputs, const View<T, 4>& output) {
  run_pass<&Worker<T>::write_output>(context, inputs, output);
}

template <typename T>
void look_up_backward(const CpuContext& context, const LocalInputs<T>& inputs,
                      const LocalGradients<T>& gradients) {
  if (gradients.of_first || gradients.of_coords) {
    run_pass<&Worker<T>::write_own_gradients>(context, inputs, gradients);
  }
  if (!gradients.of_second) return;
  const Slicing slicing = slicing_of(inputs);
  const int64_t height = inputs.second.sizes[2];
  const double cost =
      row_cost(inputs, slicing.depth) * cost_of(inputs.first.sizes[2]) / cost_of(height);
  parallel_rows(context, {0, inputs.second.sizes[0] * slicing.count}, height, cost, [&] {
    return [&, worker = Worker<T>(context, inputs)](int64_t slice, Span rows) mutable {
      worker.write_second_gradient(slice / slicing.count, slicing[slice % slicing.count], rows,
                                   gradients);
    };
  });
}

#define INSTANTIATE(T)                                                                \
  template void look_up(const CpuContext&, const LocalInputs<T>&, const View<T, 4>&); \
  template void look_up_backward(const CpuContext&, const LocalInputs<T>&,            \
                                 const LocalGradients<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
