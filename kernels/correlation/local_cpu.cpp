// `local_correlation` (local.h) on the CPU.
//
// A thread owns rows of queries, and takes them in runs of up to 64. It computes a run's dot
// products with channels as SIMD lanes (cpu/window.h), and then blends them with pixels as lanes
// (cpu/blender.h), so both phases are vectorized. For the second map's gradient, a thread instead
// owns rows of one channel block of that map, so no two threads share a sum.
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
ChannelBlocking blocking_of(const LocalInputs<T>& inputs) {
  return {inputs.second.sizes[1], inputs.second.sizes[3], inputs.window()};
}

template <typename T>
double row_cost(const LocalInputs<T>& inputs, int64_t channels) {
  return cost_of(inputs.first.sizes[3], inputs.window(), inputs.window(), channels + 1);
}

// A few images of the second map, in the channel-blocked layout.
template <typename T>
class BlockedImages {
  using Real = Compute<T>;

 public:
  BlockedImages(const CpuContext& context, const LocalInputs<T>& inputs)
      : context_(context),
        map_(inputs.second),
        blocking_(blocking_of(inputs)),
        block_step_(map_.sizes[2] * blocking_.pitch),
        capacity_(images_per_round(map_.sizes[0], blocking_.count * block_step_)),
        data_(context.scratch<Real>(capacity_ * blocking_.count * block_step_)) {}

  // Copies a few images at a time, and calls use(images) after each copy.
  template <typename Use>
  void for_each_round(const Use& use) {
    const auto copy_rows = [&](int64_t image, Span rows) {
      for (int64_t y = rows.begin; y < rows.end; ++y) {
        for (int64_t i = 0; i < blocking_.count; ++i) {
          const Matrix<Real> to = block(image, i).row(y);
          if (blocking_[i].size() < blocking_.block_channels)
            std::fill_n(to.data, blocking_.pitch, Real{0});
          copy_matrix(context_, image_row(map_, image, y).from(blocking_[i].begin), to.transposed(),
                      blocking_[i].size(), map_.sizes[3]);
        }
      }
    };
    for_each_chunk(map_.sizes[0], capacity_, [&](Span images) {
      if (block_step_ > 0) {
        parallel_rows(context_, images, map_.sizes[2], cost_of(map_.sizes[1], map_.sizes[3]),
                      [&] { return copy_rows; });
      }
      use(images);
    });
  }

  [[nodiscard]] ChannelBlock<Real> block(int64_t image, int64_t index) const {
    return {.data = data_ + (image % capacity_ * blocking_.count + index) * block_step_,
            .rows = {0, map_.sizes[2]},
            .width = map_.sizes[3],
            .block_channels = blocking_.block_channels,
            .pitch = blocking_.pitch};
  }

 private:
  const CpuContext& context_;
  const FeatureMap<T>& map_;
  ChannelBlocking blocking_;
  int64_t block_step_;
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
        blocking_(blocking_of(inputs)),
        num_outputs_(int64_t{inputs.diameter()} * inputs.diameter()),
        max_run_(std::min(kMaxRunLength, inputs.first.sizes[3])),
        blender_(context, inputs.diameter(), max_run_),
        dots_(int64_t{inputs.window()} * inputs.window(), max_run_),
        outputs_(num_outputs_, max_run_),
        features_(max_run_, blocking_.block_channels),
        slopes_(2, max_run_) {}

  void write_output(int64_t image, Span rows, const BlockedImages<T>& second,
                    const View<T, 4>& output) {
    for_each_located_run(image, rows, [&](const Run& run) {
      compute_dots(run, second);
      blender_.blend(run.size, dots_.all(), outputs_.all());
      copy_matrix(context_, outputs_.all(), run.part_of(output), num_outputs_, run.size);
    });
  }

  // The gradients of the first map and of the coordinates. Both are gathers over a query's window.
  void write_query_gradients(int64_t image, Span rows, const BlockedImages<T>& second,
                             const LocalGradients<T>& gradients) {
    for_each_located_run(image, rows, [&](const Run& run) {
      load_grad_output(run, gradients);
      run.with_part_of(gradients.of_coords, [&](auto of_coords) {
        compute_dots(run, second);
        blender_.coords_gradient(run.size, dots_.all(), outputs_.all(), slopes_.all());
        copy_matrix(context_, slopes_.all(), of_coords, 2, run.size);
      });
      if (!gradients.of_first) return;
      blender_.dots_gradient(run.size, outputs_.all(), dots_.all());
      for (int64_t i = 0; i < blocking_.count; ++i) {
        gather_windows(context_, windows(run), second.block(image, i));
        copy_matrix(context_, features_.all().transposed(),
                    run.part_of(gradients.of_first).from(blocking_[i].begin), blocking_[i].size(),
                    run.size);
      }
    });
  }

  // Goes through all queries of the image, and adds the terms that fall in these rows of one
  // channel block. Each sum is thus added in the order of the queries, with any number of threads.
  void write_second_gradient(int64_t image, Span channels, Span rows,
                             const LocalGradients<T>& gradients) {
    const int64_t width = inputs_.second.sizes[3];
    Rows<Real> storage(1, rows.size() * blocking_.pitch);
    const ChannelBlock<Real> sums{storage[0], rows, width, blocking_.block_channels,
                                  blocking_.pitch};
    const auto reaches_rows = [&](const Corner& corner) {
      return corner.y < rows.end && corner.y + inputs_.window() > rows.begin;
    };
    DriftGuard<Real> guard(context_, sums, inputs_.window());
    for_each_located_run(image, {0, inputs_.first.sizes[2]}, [&](const Run& run) {
      guard.count({corners_, corners_ + run.size});
      if (std::none_of(corners_, corners_ + run.size, reaches_rows)) return;
      load_grad_output(run, gradients);
      blender_.dots_gradient(run.size, outputs_.all(), dots_.all());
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
    for_each_run(image, rows, inputs_.first.sizes[3], max_run_, [&](const Run& run) {
      for (int i = 0; i < run.size; ++i) {
        const Lookup<Real> lookup = inputs_.lookup(image, run.y, run.x + i);
        corners_[i] = {lookup.y.cell, lookup.x.cell};
        blender_.set(i, lookup);
      }
      visit(run);
    });
  }

  Windows<Real> windows(const Run& run) {
    return {corners_, run.size, inputs_.window(), dots_.all(), features_.all()};
  }

  void load_grad_output(const Run& run, const LocalGradients<T>& gradients) {
    copy_matrix(context_, run.part_of(gradients.of_output), outputs_.all(), num_outputs_, run.size);
  }

  void load_features(const Run& run, Span channels) {
    if (channels.size() < blocking_.block_channels) features_.clear();
    copy_matrix(context_, run.part_of(inputs_.first).from(channels.begin),
                features_.all().transposed(), channels.size(), run.size);
  }

  void compute_dots(const Run& run, const BlockedImages<T>& second) {
    dots_.clear();
    for (int64_t i = 0; i < blocking_.count; ++i) {
      load_features(run, blocking_[i]);
      add_window_dots(context_, windows(run), second.block(run.image, i));
    }
  }

  const CpuContext& context_;
  const LocalInputs<T>& inputs_;
  ChannelBlocking blocking_;
  int64_t num_outputs_;
  int64_t max_run_;
  Corner corners_[kMaxRunLength] = {};
  Blender<Real> blender_;
  Rows<Real> dots_;     // the dot products, or their gradients
  Rows<Real> outputs_;  // the outputs, or their gradients
  Rows<Real> features_;
  Rows<Real> slopes_;
};

// Runs one of Worker's passes that read the second map, with the first map's rows divided among the
// threads.
template <auto kPass, typename T, typename Results>
void run_pass(const CpuContext& context, const LocalInputs<T>& inputs, const Results& results) {
  const double cost = row_cost(inputs, inputs.first.sizes[1]);
  BlockedImages<T> second(context, inputs);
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
    run_pass<&Worker<T>::write_query_gradients>(context, inputs, gradients);
  }
  if (!gradients.of_second) return;
  const ChannelBlocking blocking = blocking_of(inputs);
  const int64_t height = inputs.second.sizes[2];
  const double cost =
      row_cost(inputs, blocking.block_channels) * cost_of(inputs.first.sizes[2]) / cost_of(height);
  parallel_rows(context, {0, inputs.second.sizes[0] * blocking.count}, height, cost, [&] {
    return [&, worker = Worker<T>(context, inputs)](int64_t block, Span rows) mutable {
      worker.write_second_gradient(block / blocking.count, blocking[block % blocking.count], rows,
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
