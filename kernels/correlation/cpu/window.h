// The hot loops of `local_correlation`, each over the windows of a run of pixels.
//
// Every pixel has its own window, so lanes are channels. They are taken in slices, each so narrow
// that a window stays in the first-level cache for the next pixel, whose window mostly overlaps it.
#pragma once

#include <vector>

#include "kernels/core/cpu/rows.h"

namespace encoding_ops::kernels::correlation::cpu {

// How the second map and its gradient are laid out: (slice, y, x, channel of the slice).
struct Slicing {
  static constexpr int64_t kMostChannels = 64;

  int64_t channels;
  int64_t count;
  int64_t depth;  // of a slice, in whole vectors
  int64_t pitch;  // between rows

  Slicing(int64_t all_channels, int64_t width, int64_t window)
      : channels(all_channels),
        count(ceil_div(channels, kMostChannels)),
        depth(count == 0 ? 0 : round_up(ceil_div(channels, count), kMaxLanes)),
        // With this skew, the rows of a window follow each other through the cache's sets.
        pitch((width + (width < 32 ? 0 : (window - width) & 15)) * depth) {}

  Span operator[](int64_t slice) const {
    return {slice * depth, std::min((slice + 1) * depth, channels)};
  }
};

// Some rows of one slice.
template <typename Real>
struct Slice {
  Real* data;  // of the first of them
  Span rows;
  int64_t width;
  int64_t depth;
  int64_t pitch;

  // As (x, channel).
  [[nodiscard]] Matrix<Real> row(int64_t y) const {
    return {data + (y - rows.begin) * pitch, depth};
  }
};

// Where a window begins.
struct Corner {
  int y;
  int x;
};

template <typename Real>
struct Windows {
  const Corner* corners;
  int64_t count;
  int64_t side;
  Matrix<Real> table;     // (row * side + column, pixel): dot products, or their gradients
  Matrix<Real> features;  // (pixel, channel of the slice): the first map, or its gradient
};

// Calls body.operator()<Vec, kVectors>(features, sweep) for each pixel and each few vectors of its
// channels. sweep(visit) calls visit(entry of the table, the same channels in the slice) for each
// place in the pixel's window that the slice has.
template <typename Real, typename Body>
void for_each_window(const CpuContext& context, const Windows<Real>& windows,
                     const Slice<Real>& slice, const Body& body) {
  constexpr int kVectorsInRegisters = 8;
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    const Span vectors{0, slice.depth / Vec::kLanes};
    for_each_block<kVectorsInRegisters>(vectors, [&]<int kVectors>(int64_t vector) {
      const int64_t channel = vector * Vec::kLanes;
      for (int64_t pixel = 0; pixel < windows.count; ++pixel) {
        const Corner corner = windows.corners[pixel];
        const Span rows = steps_within(slice.rows, corner.y, 1, windows.side);
        const Span columns = steps_within({0, slice.width}, corner.x, 1, windows.side);
        const auto sweep = [&, depth = slice.depth,
                            pitch = windows.table.row_stride](const auto& visit) {
          for (int64_t row = rows.begin; row < rows.end && columns.size() > 0; ++row) {
            Real* entry = windows.table[row * windows.side + columns.begin] + pixel;
            Real* values = slice.row(corner.y + row)[corner.x + columns.begin] + channel;
            for (int64_t left = columns.size(); left > 0; --left, entry += pitch, values += depth) {
              visit(*entry, values);
            }
          }
        };
        body.template operator()<Vec, kVectors>(windows.features[pixel] + channel, sweep);
      }
    });
  });
}

// table += features . slice
template <typename Real>
void add_window_dots(const CpuContext& context, const Windows<Real>& windows,
                     const Slice<Real>& slice) {
  const auto body = []<typename Vec, int kVectors>(const Real* features, const auto& sweep) {
    Vec own[kVectors];
    unrolled<kVectors>([&](int i) { own[i] = Vec::load(features + i * Vec::kLanes); });
    sweep([&](Real& dot, const Real* values) {
      Vec sums[2];  // two chains hide some of the latency
      unrolled<kVectors>([&](int i) {
        const Vec value = Vec::load(values + i * Vec::kLanes);
        sums[i % 2] = i < 2 ? own[i] * value : multiply_add(own[i], value, sums[i % 2]);
      });
      dot += (kVectors == 1 ? sums[0] : sums[0] + sums[1]).sum();
    });
  };
  for_each_window(context, windows, slice, body);
}

// features = the sum of table * slice
template <typename Real>
void gather_windows(const CpuContext& context, const Windows<Real>& windows,
                    const Slice<Real>& slice) {
  const auto body = []<typename Vec, int kVectors>(Real* features, const auto& sweep) {
    Vec sums[kVectors];
    unrolled<kVectors>([&](int i) { sums[i] = 0; });
    sweep([&](const Vec& weight, const Real* values) {
      unrolled<kVectors>([&](int i) {
        sums[i] = multiply_add(weight, Vec::load(values + i * Vec::kLanes), sums[i]);
      });
    });
    unrolled<kVectors>([&](int i) { sums[i].store(features + i * Vec::kLanes); });
  };
  for_each_window(context, windows, slice, body);
}

// slice += table * features
template <typename Real>
void scatter_windows(const CpuContext& context, const Windows<Real>& windows,
                     const Slice<Real>& slice) {
  const auto body = []<typename Vec, int kVectors>(const Real* features, const auto& sweep) {
    Vec own[kVectors];
    unrolled<kVectors>([&](int i) { own[i] = Vec::load(features + i * Vec::kLanes); });
    sweep([&](const Vec& weight, Real* sums) {
      unrolled<kVectors>([&](int i) {
        Real* const sum = sums + i * Vec::kLanes;
        multiply_add(weight, own[i], Vec::load(sum)).store(sum);
      });
    });
  };
  for_each_window(context, windows, slice, body);
}

}  // namespace encoding_ops::kernels::correlation::cpu
