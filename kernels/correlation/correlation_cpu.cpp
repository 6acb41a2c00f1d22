// The cost volume (correlation.h) on the CPU.
//
// A thread owns whole rows of a result, and both gradients are gathers, so no two threads share a
// sum. The map that is read at displacements is first copied into zero-padded rows of the compute
// type. The hot loops (cpu/volume.h) then deal with no strides, dtypes or borders.
#include <vector>

#include "kernels/correlation/correlation.h"
#include "kernels/correlation/cpu/volume.h"

namespace encoding_ops::kernels::correlation {
namespace {

using namespace cpu;

Displacements displacements_of(const Axis& axis) {
  return {axis.displacement(0), axis.patch_dilation, axis.patch, axis.size};
}

int64_t kernel_extent(const Axis& axis) { return axis.dilation * (axis.kernel - 1) + 1; }

// Calls visit(outputs, the first one's pixel) for each tap of the kernel, with the outputs for
// which that tap lies inside the frame. Taps with no such output are skipped.
template <typename Visit>
void for_each_tap(const Axis& axis, const Visit& visit) {
  for (int64_t tap = 0; tap < axis.kernel;) {
    const Span outputs =
        steps_within({0, axis.size}, axis.pixel(0, tap), axis.stride, axis.outputs);
    if (outputs.size() > 0) {
      visit(outputs, axis.pixel(outputs.begin, tap++));
    } else if (outputs.begin > 0) {  // skip ahead until the nearest output's tap enters the frame
      tap += ceil_div(-axis.pixel(outputs.begin - 1, tap), axis.dilation);
    } else {
      break;
    }
  }
}

// One row of the output or its gradient, as (horizontal displacement, x).
template <typename T>
Matrix<T> output_row(const View<T, 5>& output, int64_t image, int64_t u, int64_t y) {
  return {&output(image, u, 0, y, 0), output.strides[2], output.strides[4]};
}

// A few images of the map that is read at displacements, as padded rows in the order (y, channel).
template <typename T>
class PaddedImages {
  using Real = Compute<T>;

 public:
  PaddedImages(const CpuContext& context, const int64_t (&sizes)[4])
      : context_(context),
        pitch_(padded_pitch(sizes[3])),
        y_step_(sizes[1] * pitch_),
        image_step_(sizes[2] * y_step_),
        capacity_(images_per_round(sizes[0], image_step_)),
        data_(context.scratch<Real>(kMaxLanes + capacity_ * image_step_) + kMaxLanes) {
    std::fill_n(data_ - kMaxLanes, kMaxLanes, Real{0});
  }

  // Copies a few images at a time, and calls use(images) after each copy.
  template <typename Use>
  void for_each_round(const FeatureMap<T>& map, const Use& use) {
    const int64_t channels = map.sizes[1];
    const int64_t width = map.sizes[3];
    const auto copy_rows = [&](int64_t image, Span rows) {
      for (int64_t y = rows.begin; y < rows.end; ++y) {
        const Matrix<Real> to = row(image, y);
        copy_matrix(context_, image_row(map, image, y), to, channels, width);
        for (int64_t c = 0; c < channels; ++c) std::fill(to[c] + width, to[c + 1], Real{0});
      }
    };
    for_each_chunk(map.sizes[0], capacity_, [&](Span images) {
      parallel_rows(context_, images, map.sizes[2], cost_of(y_step_), [&] { return copy_rows; });
      use(images);
    });
  }

  [[nodiscard]] Matrix<Real> row(int64_t image, int64_t y) const {
    return {data_ + image % capacity_ * image_step_ + y * y_step_, pitch_};
  }
  [[nodiscard]] int64_t y_step() const { return y_step_; }

 private:
  const CpuContext& context_;
  int64_t pitch_;
  int64_t y_step_;
  int64_t image_step_;
  int64_t capacity_;
  Real* data_;
};

// One thread's part of the forward pass.
template <typename T>
class Forward {
  using Real = Compute<T>;

 public:
  Forward(const CpuContext& context, const ForwardParams<T>& params, const PaddedImages<T>& second)
      : context_(context),
        params_(params),
        y_(params.geometry.y),
        x_(params.geometry.x),
        second_(second),
        first_(params.first.sizes[1], x_.size),
        cache_tags_(
            y_.kernel == 1 ? 1 : y_.patch * std::min({kernel_extent(y_), y_.size, kMaxCachedRows}),
            -1),
        volume_(std::ssize(cache_tags_) * x_.patch, x_.size),
        column_sums_(x_.patch, x_.size),
        box_sums_(x_.patch, x_.outputs) {}

  void operator()(int64_t image, Span rows) {
    const Geometry& geometry = params_.geometry;
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      for (int64_t u = 0; u < y_.patch; ++u) {
        copy_matrix(context_,
                    geometry.is_plain_volume() ? volume(image, u, y) : box_sums(image, u, y),
                    output_row(params_.output, image, u, y), x_.patch, x_.outputs,
                    static_cast<Real>(geometry.scale));
      }
    }
  }

 private:
  static constexpr int64_t kMaxCachedRows = 16;

  // One row of the plain volume, as (horizontal displacement, x). Recent rows stay in a
  // direct-mapped cache, since the kernels of adjacent output rows mostly overlap.
  Matrix<Real> volume(int64_t image, int64_t u, int64_t y) {
    const int64_t row = image * y_.size + y;
    const int64_t tag = row * y_.patch + u;
    const int64_t cache_index = tag % std::ssize(cache_tags_);
    const Matrix<Real> sums = volume_.from(cache_index * x_.patch);
    if (std::exchange(cache_tags_[cache_index], tag) == tag) return sums;

    volume_.clear(cache_index * x_.patch, x_.patch);
    const int64_t displaced = y + y_.displacement(u);
    if (displaced < 0 || displaced >= y_.size) return sums;
    const int64_t channels = params_.first.sizes[1];
    if (std::exchange(row_in_first_, row) != row) {
      copy_matrix(context_, image_row(params_.first, image, y), first_.all(), channels, x_.size);
    }
    add_volume_row(context_, first_.all(), second_.row(image, displaced), channels,
                   displacements_of(x_), sums);
    return sums;
  }

  // One row of the result. The box sum is separable: first down the kernel, and then across it.
  Matrix<Real> box_sums(int64_t image, int64_t u, int64_t y) {
    column_sums_.clear();
    const Span taps = steps_within({0, y_.size}, y_.pixel(y, 0), y_.dilation, y_.kernel);
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      add_matrix(context_, volume(image, u, y_.pixel(y, tap)), column_sums_.all(), x_.patch,
                 x_.size);
    }
    box_sums_.clear();
    for_each_tap(x_, [&](Span outputs, int64_t pixel) {
      add_matrix(context_, column_sums_.from(0, pixel).every(x_.stride),
                 box_sums_.from(0, outputs.begin), x_.patch, outputs.size());
    });
    return box_sums_.all();
  }

  const CpuContext& context_;
  const ForwardParams<T>& params_;
  const Axis& y_;
  const Axis& x_;
  const PaddedImages<T>& second_;
  Rows<Real> first_;
  int64_t row_in_first_ = -1;
  std::vector<int64_t> cache_tags_;  // of the rows in volume_
  Rows<Real> volume_;
  Rows<Real> column_sums_;
  Rows<Real> box_sums_;
};

// One thread's part of one map's gradient: a sum of the other map's rows, weighted by the volume's
// gradient. For the second map the displacements are reversed, and apply to the weights too.
template <typename T>
class Backward {
  using Real = Compute<T>;

 public:
  Backward(const CpuContext& context, const BackwardParams<T>& params, const PaddedImages<T>& other,
           bool of_second)
      : context_(context),
        params_(params),
        y_(params.geometry.y),
        x_(params.geometry.x),
        other_(other),
        of_second_(of_second),
        weights_(std::min(y_.patch, y_.size) * x_.patch, x_.size),
        sums_(params.first.sizes[1], x_.size),
        grad_output_(x_.patch, x_.outputs),
        column_sums_(x_.patch, x_.outputs) {}

  void operator()(int64_t image, Span rows) {
    const Displacements down = of_second_ ? displacements_of(y_).reversed() : displacements_of(y_);
    const Displacements across =
        of_second_ ? displacements_of(x_).reversed() : displacements_of(x_);
    const View<T, 4>& gradient = of_second_ ? params_.grad_second : params_.grad_first;
    const int64_t channels = gradient.sizes[1];
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      const Span inside = down.inside(y);
      for (int64_t u = inside.begin; u < inside.end; ++u) {
        load_weights(image, u, of_second_ ? y + down[u] : y, (u - inside.begin) * x_.patch);
      }
      const int64_t first_row = inside.size() > 0 ? y + down[inside.begin] : 0;
      sum_weighted_rows<Real>(context_,
                              {.weights = weights_[0],
                               .features = other_.row(image, first_row).data,
                               .feature_step = down.step * other_.y_step(),
                               .count = inside.size(),
                               .displacements = across,
                               .displaces_weights = of_second_},
                              channels, sums_.all());
      copy_matrix(context_, sums_.all(), image_row(gradient, image, y), channels, x_.size,
                  static_cast<Real>(params_.geometry.scale));
    }
  }

 private:
  // Puts row y of the volume's gradient into weights_, from row `at` on.
  void load_weights(int64_t image, int64_t u, int64_t y, int64_t at) {
    const auto load = [&](int64_t output, Matrix<Real> to) {
      copy_matrix(context_, output_row(params_.grad_output, image, u, output), to, x_.patch,
                  x_.outputs);
    };
    if (params_.geometry.is_plain_volume()) return load(y, weights_.from(at));

    column_sums_.clear();
    const Span covering =
        steps_within({y + 1 - kernel_extent(y_), y + 1}, y_.pixel(0, 0), y_.stride, y_.outputs);
    for (int64_t output = covering.begin; output < covering.end; ++output) {
      if ((y - y_.pixel(output, 0)) % y_.dilation != 0) continue;
      load(output, grad_output_.all());
      add_matrix(context_, grad_output_.all(), column_sums_.all(), x_.patch, x_.outputs);
    }
    weights_.clear(at, x_.patch);
    for_each_tap(x_, [&](Span outputs, int64_t pixel) {
      add_matrix(context_, column_sums_.from(0, outputs.begin),
                 weights_.from(at, pixel).every(x_.stride), x_.patch, outputs.size());
    });
  }

  const CpuContext& context_;
  const BackwardParams<T>& params_;
  const Axis& y_;
  const Axis& x_;
  const PaddedImages<T>& other_;
  bool of_second_;
  Rows<Real> weights_;
  Rows<Real> sums_;
  Rows<Real> grad_output_;
  Rows<Real> column_sums_;
};

double row_cost(const Geometry& geometry, int64_t channels) {
  return cost_of(channels, geometry.y.patch, geometry.x.patch, geometry.x.size);
}

}  // namespace

template <typename T>
void correlate(const CpuContext& context, const ForwardParams<T>& params) {
  const double cost = row_cost(params.geometry, params.first.sizes[1]);
  PaddedImages<T> second(context, params.second.sizes);
  second.for_each_round(params.second, [&](Span images) {
    parallel_rows(context, images, params.geometry.y.outputs, cost,
                  [&] { return Forward<T>(context, params, second); });
  });
}

template <typename T>
void correlate_backward(const CpuContext& context, const BackwardParams<T>& params) {
  const double cost = row_cost(params.geometry, params.first.sizes[1]);
  PaddedImages<T> other(context, params.first.sizes);
  for (const bool of_second : {false, true}) {
    if (!(of_second ? params.grad_second : params.grad_first)) continue;
    other.for_each_round(of_second ? params.first : params.second, [&](Span images) {
      parallel_rows(context, images, params.geometry.y.size, cost,
                    [&] { return Backward<T>(context, params, other, of_second); });
    });
  }
}

#define INSTANTIATE(T)                                                 \
  template void correlate(const CpuContext&, const ForwardParams<T>&); \
  template void correlate_backward(const CpuContext&, const BackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
