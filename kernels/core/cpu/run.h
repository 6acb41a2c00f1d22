// A *run* is a chunk of adjacent pixels in one row: the unit of work of the per-pixel CPU kernels.
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/cpu/rows.h"

namespace encoding_ops::kernels {

struct Run {
  int64_t image;
  int y;
  int x;  // of the first pixel
  int64_t size;

  // The run's pixels in `map`, as a (channel, pixel) matrix.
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
      copy_matrix(context, part.from(channels.begin), to, channels.size(), size);
    });
  }

  template <typename Map, typename Real>
  void store(const CpuContext& context, Matrix<Real> from, const Map& map, Span channels) const {
    with_part_of(map, [&](auto part) {
      copy_matrix(context, from, part.from(channels.begin), channels.size(), size);
    });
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

  [[nodiscard]] int64_t pixels() const { return int64_t{height} * width; }

  // A dense NCHW map of these frames, in uninitialised scratch memory.
  template <typename T>
  [[nodiscard]] View<T, 4> scratch(const Context& context, int64_t channels) const {
    return {context.scratch<T>(count * channels * pixels()),
            {count, channels, height, width},
            {channels * pixels(), pixels(), width, 1}};
  }
};

// Calls visit(run) for the runs of some rows, in row-major order.
template <typename Visit>
void for_each_run(int64_t image, Span rows, int64_t width, int64_t max_length, const Visit& visit) {
  for (int64_t y = rows.begin; y < rows.end; ++y) {
    for_each_chunk(width, max_length, [&](Span pixels) {
      visit(Run{image, static_cast<int>(y), static_cast<int>(pixels.begin), pixels.size()});
    });
  }
}

// Calls visit(run) for every run of the frames, in parallel. `cost` is the number of
// multiplications per pixel.
template <typename Visit>
void parallel_runs(const CpuContext& context, const Frames& frames, double cost,
                   const Visit& visit) {
  parallel_rows(context, {0, frames.count}, frames.height, cost * frames.width, [&] {
    return [&](int64_t image, Span rows) {
      for_each_run(image, rows, frames.width, kMaxRunLength, visit);
    };
  });
}

}  // namespace encoding_ops::kernels
