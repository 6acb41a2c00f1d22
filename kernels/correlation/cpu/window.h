// The hot loops of `local_correlation`, each over the windows of a run of query pixels.
//
// Every query has its own window, so SIMD lanes are channels. The channels are taken in blocks,
// small enough that a window is still in the L1 cache for the next query, whose window mostly
// overlaps it.
#pragma once

#include <vector>

#include "kernels/core/cpu/rows.h"

namespace encoding_ops::kernels::correlation::cpu {

// The channel-blocked layout of the second map and its gradient: (block, y, x, channel in block).
struct ChannelBlocking {
  static constexpr int64_t kMaxChannels = 64;

  int64_t channels;
  int64_t count;
  int64_t block_channels;  // padded to whole vectors
  int64_t pitch;           // between rows

  ChannelBlocking(int64_t all_channels, int64_t width, int64_t window)
      : channels(all_channels),
        count(ceil_div(channels, kMaxChannels)),
        block_channels(count == 0 ? 0 : round_up(ceil_div(channels, count), kMaxLanes)),
        // The padding makes a window's rows fall into consecutive cache sets, so that they do not
        // evict each other.
        pitch((width + (width < 32 ? 0 : (window - width) & 15)) * block_channels) {}

  Span operator[](int64_t block) const {
    return {block * block_channels, std::min((block + 1) * block_channels, channels)};
  }
};

// Some rows of one channel block.
template <typename Real>
struct ChannelBlock {
  Real* data;  // of row rows.begin
  Span rows;
  int64_t width;
  int64_t block_channels;
  int64_t pitch;

  // As (x, channel).
  [[nodiscard]] Matrix<Real> row(int64_t y) const {
    return {data + (y - rows.begin) * pitch, block_channels};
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
  Matrix<Real> dots;      // (row * side + column, pixel): dot products, or their gradients
  Matrix<Real> features;  // (pixel, channel in block): the first map, or its gradient
};

// Calls body.operator()<Vec, kVectors>(features, sweep) for each query, and for as many vectors of
// its channels as fit in registers. sweep(visit) calls visit(element of `dots`, the key's same
// channels) for each key of the query's window that lies in `block`.
template <typename Real, typename Body>
void for_each_window(const CpuContext& context, const Windows<Real>& windows,
                     const ChannelBlock<Real>& block, const Body& body) {
  constexpr int kVectorsInRegisters = 8;
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    const Span vectors{0, block.block_channels / Vec::kLanes};
    for_each_block<kVectorsInRegisters>(vectors, [&]<int kVectors>(int64_t vector) {
      const int64_t channel = vector * Vec::kLanes;
      for (int64_t pixel = 0; pixel < windows.count; ++pixel) {
        const Corner corner = windows.corners[pixel];
        const Span rows = steps_within(block.rows, corner.y, 1, windows.side);
        const Span columns = steps_within({0, block.width}, corner.x, 1, windows.side);
        const auto sweep = [&, block_channels = block.block_channels,
                            pitch = windows.dots.row_stride](const auto& visit) {
          for (int64_t row = rows.begin; row < rows.end && columns.size() > 0; ++row) {
            Real* entry = windows.dots[row * windows.side + columns.begin] + pixel;
            Real* values = block.row(corner.y + row)[corner.x + columns.begin] + channel;
            for (int64_t remaining = columns.size(); remaining > 0;
                 --remaining, entry += pitch, values += block_channels) {
              visit(*entry, values);
            }
          }
        };
        body.template operator()<Vec, kVectors>(windows.features[pixel] + channel, sweep);
      }
    });
  });
}

// dots[key, query] += the dot product of features[query] and block[key]
template <typename Real>
void add_window_dots(const CpuContext& context, const Windows<Real>& windows,
                     const ChannelBlock<Real>& block) {
  const auto body = []<typename Vec, int kVectors>(const Real* features, const auto& sweep) {
    Vec query[kVectors];
    unrolled<kVectors>([&](int i) { query[i] = Vec::load(features + i * Vec::kLanes); });
    sweep([&](Real& dot, const Real* values) {
      Vec sums[2];  // two dependency chains hide some of the multiply-add's latency
      unrolled<kVectors>([&](int i) {
        const Vec value = Vec::load(values + i * Vec::kLanes);
        sums[i % 2] = i < 2 ? query[i] * value : multiply_add(query[i], value, sums[i % 2]);
      });
      dot += (kVectors == 1 ? sums[0] : sums[0] + sums[1]).sum();
    });
  };
  for_each_window(context, windows, block, body);
}

// features[query] = the sum over its keys of dots[key, query] * block[key]
template <typename Real>
void gather_windows(const CpuContext& context, const Windows<Real>& windows,
                    const ChannelBlock<Real>& block) {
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
  for_each_window(context, windows, block, body);
}

// block[key] += dots[key, query] * features[query]
template <typename Real>
void scatter_windows(const CpuContext& context, const Windows<Real>& windows,
                     const ChannelBlock<Real>& block) {
  const auto body = []<typename Vec, int kVectors>(const Real* features, const auto& sweep) {
    Vec query[kVectors];
    unrolled<kVectors>([&](int i) { query[i] = Vec::load(features + i * Vec::kLanes); });
    sweep([&](const Vec& weight, Real* sums) {
      unrolled<kVectors>([&](int i) {
        Real* const sum = sums + i * Vec::kLanes;
        multiply_add(weight, query[i], Vec::load(sum)).store(sum);
      });
    });
  };
  for_each_window(context, windows, block, body);
}

}  // namespace encoding_ops::kernels::correlation::cpu
