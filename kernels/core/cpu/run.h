// A *run* is a chunk of consecutive pixels: the unit of work of the per-pixel CPU kernels. It is a
// part of one row or, in a narrow frame, *wraps* over several whole rows. Tiny images can also be
// *stacked*: their rows are numbered on from the first image's, and one run covers them all. So a
// run's fixed cost is shared by many pixels in any frame.
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/cpu/rows.h"
#include "kernels/core/frame.h"

namespace encoding_ops::kernels {

struct Run {
  int64_t image;
  int y;
  int x;  // of the first pixel
  int64_t size;
  Point frame = {};  // only if it wraps

  [[nodiscard]] bool wraps() const { return frame.x != 0; }
  [[nodiscard]] Span rows() const { return {y, y + (wraps() ? size / frame.x : 1)}; }

  // The run's pixels in `map`, as a (channel, pixel) matrix. They must be evenly spaced.
  template <typename T>
  [[nodiscard]] Matrix<T> part_of(const View<T, 4>& map) const {
    return image_row(map, image, y).from(0, x);
  }

  // Calls use(that matrix) in the stored type of a MixedView or an AnyView, unless it is absent.
  template <typename Map, typename Use>
  void with_part_of(const Map& map, const Use& use) const {
    const auto as_matrix = [&]<typename Stored>(Stored* data) {
      use(Matrix<Stored>{data, map.stride(1), map.stride(3)});
    };
    map.with_pointer(as_matrix, image, 0, y, x);
  }

  template <typename T, typename Use>
  void with_part_of(const View<T, 4>& map, const Use& use) const {
    use(part_of(map));
  }

  // These two copy between some channels of any view and the first rows of a buffer.
  template <typename Map, typename Real>
  void load(const CpuContext& context, const Map& map, Span channels, Matrix<Real> to) const {
    with_part_of(map, [&](auto part) {
      if (!wraps())
        return copy_matrix(context, part.from(channels.begin), to, channels.size(), size);
      for_each_piece(map, part.from(channels.begin), to,
                     [&](auto in_map, auto in_buffer, int64_t count, int64_t length) {
                       copy_matrices(context, in_map, in_buffer, count, channels.size(), length);
                     });
    });
  }

  template <typename Map, typename Real>
  void store(const CpuContext& context, Matrix<Real> from, const Map& map, Span channels) const {
    with_part_of(map, [&](auto part) {
      if (!wraps())
        return copy_matrix(context, from, part.from(channels.begin), channels.size(), size);
      for_each_piece(map, part.from(channels.begin), from,
                     [&](auto in_map, auto in_buffer, int64_t count, int64_t length) {
                       copy_matrices(context, in_buffer, in_map, count, channels.size(), length);
                     });
    });
  }

 private:
  template <typename Map>
  static int64_t stride_of(const Map& map, int dim) {
    if constexpr (requires { map.strides; }) {
      return map.strides[dim];
    } else {
      return map.stride(dim);
    }
  }

  // Calls copy(Matrices in the map, in the buffer, their number, their columns). A matrix is the
  // run's part of an image if its pixels are evenly spaced, and otherwise a row.
  template <typename Map, typename T, typename Real, typename Copy>
  void for_each_piece(const Map& map, Matrix<T> part, Matrix<Real> buffer, const Copy& copy) const {
    const int64_t length = std::min(size, int64_t{frame.y} * frame.x);
    const int64_t count = length == size ? 1 : size / length;
    const Matrices<T> in_map{part, stride_of(map, 0)};
    const Matrices<Real> in_buffer{buffer, length * buffer.column_stride};
    if (stride_of(map, 2) == frame.x * part.column_stride) {
      return copy(in_map, in_buffer, count, length);
    }
    for (int64_t i = 0; i < count; ++i) {
      copy(Matrices<T>{in_map[i], stride_of(map, 2)},
           Matrices<Real>{in_buffer[i], frame.x * buffer.column_stride}, length / frame.x, frame.x);
    }
  }
};

inline constexpr int64_t kMaxRunLength = 256;

// A zero-initialised stack buffer for a few channels of a run.
template <typename Real, int kChannels>
struct RunValues {
  alignas(64) Real values[kChannels][kMaxRunLength] = {};

  Real* operator[](int channel) { return values[channel]; }
  const Real* operator[](int channel) const { return values[channel]; }
  Matrix<Real> all() { return {values[0], kMaxRunLength}; }

  template <typename Map>
  void load(const CpuContext& context, const Run& run, const Map& map) {
    run.load(context, map, {0, kChannels}, all());
  }

  template <typename Map>
  void store(const CpuContext& context, const Run& run, const Map& map) {
    run.store(context, all(), map, {0, kChannels});
  }
};

// The sizes of a batch of images, without the channels.
struct Frames {
  int64_t count;
  int height;
  int width;

  template <typename Real>
  static Frames of(const AnyMap<Real>& map) {
    return {map.size(0), static_cast<int>(map.size(2)), static_cast<int>(map.size(3))};
  }

  template <typename T>
  static Frames of(const View<T, 4>& map) {
    return {map.sizes[0], static_cast<int>(map.sizes[2]), static_cast<int>(map.sizes[3])};
  }

  [[nodiscard]] int64_t pixels() const { return int64_t{height} * width; }
  [[nodiscard]] int64_t rows_per_run(int64_t max_length) const {
    return std::max<int64_t>(max_length / width, 1);
  }
  [[nodiscard]] int64_t images_per_run(int64_t max_length) const {
    return std::max<int64_t>(max_length / pixels(), 1);
  }

  // A dense NCHW map of these frames, in uninitialised scratch memory.
  template <typename T>
  [[nodiscard]] View<T, 4> scratch(const Context& context, int64_t channels) const {
    return {context.scratch<T>(count * channels * pixels()),
            {count, channels, height, width},
            {channels * pixels(), pixels(), width, 1}};
  }
};

// Calls visit(run) for the runs of some rows, in row-major order. None wraps.
template <typename Visit>
void for_each_run(int64_t image, Span rows, int64_t width, int64_t max_length, const Visit& visit) {
  for (int64_t y = rows.begin; y < rows.end; ++y) {
    for_each_chunk(width, max_length, [&](Span pixels) {
      visit(Run{image, static_cast<int>(y), static_cast<int>(pixels.begin), pixels.size()});
    });
  }
}

// The same, with runs that wrap if several rows fit.
template <typename Visit>
void for_each_run(int64_t image, Span rows, const Frames& frames, int64_t max_length,
                  const Visit& visit) {
  const int64_t step = frames.rows_per_run(max_length);
  for (int64_t y = rows.begin; y < rows.end; y += step) {
    const int64_t count = std::min(step, rows.end - y);
    const Point frame = count > 1 ? Point{frames.height, frames.width} : Point{};
    for_each_chunk(count * frames.width, max_length, [&](Span pixels) {
      visit(Run{image, static_cast<int>(y), static_cast<int>(pixels.begin), pixels.size(), frame});
    });
  }
}

// parallel_rows() for some images. If `stack` is above 1, a worker gets that many at a time: the
// first, and the rows of all. `cost` is the number of multiplications per pixel.
template <typename MakeWorker>
void parallel_stacks(const CpuContext& context, const Frames& frames, Span images, int64_t stack,
                     double cost, const MakeWorker& make_worker) {
  const bool stacks = stack > 1;
  const int64_t rows = stacks ? ceil_div(images.size(), stack) : frames.height;
  const double row_cost = cost_of(cost, stacks ? stack * frames.pixels() : frames.width);
  parallel_rows(context, stacks ? Span{0, 1} : images, rows, row_cost, [&] {
    return [&, worker = make_worker()](int64_t image, Span range) mutable {
      if (!stacks) return worker(image, range);
      for (int64_t i = range.begin; i < range.end; ++i) {
        const int64_t first = images.begin + i * stack;
        worker(first, Span{0, std::min(stack, images.end - first) * frames.height});
      }
    };
  });
}

// Calls visit(run) for every run of the frames, in parallel. Images are not stacked.
template <typename Visit>
void parallel_runs(const CpuContext& context, const Frames& frames, double cost,
                   const Visit& visit) {
  parallel_rows(context, {0, frames.count}, frames.height, cost * frames.width, [&] {
    return
        [&](int64_t image, Span rows) { for_each_run(image, rows, frames, kMaxRunLength, visit); };
  });
}

}  // namespace encoding_ops::kernels
