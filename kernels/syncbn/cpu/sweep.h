// Runs a sweep (sweep.h) on the CPU.
//
// A thread takes one *tile* at a time: a *slice* of adjacent channels, over one *split* of their
// positions. The tiling depends on the shape alone, so results do not depend on the thread count.
//
//   one split        each tile is summed and at once mapped, while it may still be in cache
//   several splits   three parallel loops: sum the tiles, merge each channel's partials, map
//
// In NCHW, a vector holds consecutive positions of one channel. In NHWC, it holds adjacent channels
// of one pixel. Either way, what does not fill a vector goes through the same code with one lane.
// If NHWC rows are short or leave such a tail, a few are *folded* into one row, whose columns
// repeat the channels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <new>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/core/integer.h"
#include "kernels/syncbn/sweep.h"

namespace encoding_ops::kernels::syncbn {

template <typename Pass>
class CpuSweep {
  using Real = Pass::Real;
  using Total = Pass::template Total<double>;
  using Tail = Simd<Real, 1>;

  // A chunk of this many values of a channel is summed in Real. Chunks are merged in double, which
  // keeps the rounding error small in a large tensor.
  static constexpr int64_t kNchwChunk = 512;
  static constexpr int64_t kNhwcChunk = 256;
  static constexpr int64_t kMaxTileChannels = 1024;  // bounds the tables on the stack
  static constexpr int64_t kMinRunBytes = 4096;      // shorter runs defeat the prefetcher
  static constexpr int64_t kMinTileElements = 16384;
  static constexpr int64_t kTargetTiles = 64;
  static constexpr int64_t kBatchRows = 4;
  static constexpr int64_t kShortRowBytes = 256;
  static constexpr int64_t kMergesPerThread = 2048;

 public:
  CpuSweep(const CpuContext& context, const Pass& pass)
      : context_(context), pass_(pass), geometry_(pass.geometry) {
    const int64_t row_bytes = std::max<int64_t>(geometry_.length, 1) * sizeof(*pass.inputs[0]);
    tile_channels_ =
        std::min({ceil_div(kMinRunBytes, row_bytes), kMaxTileChannels, geometry_.channels});
    num_slices_ = ceil_div(geometry_.channels, tile_channels_);
    const int64_t slice_elements = tile_channels_ * geometry_.per_channel();
    // Each split costs every channel a merge, so it must hold enough work.
    const int64_t max_splits =
        std::min(slice_elements / kMinTileElements, geometry_.per_channel() / kNhwcChunk);
    num_splits_ = clamp(max_splits, 1, ceil_div(kTargetTiles, num_slices_));
    grain_ = ceil_div(kMinTileElements, slice_elements / num_splits_ + 1);
    fold_ = geometry_.is_nhwc() ? choose_fold() : 1;
    coefficients_ = context.scratch<Coefficients<Real>>(fold_ * geometry_.channels);
    partials_ = context.scratch<Total>(num_splits_ * geometry_.channels);
  }

  void run() const {
    if (num_splits_ == 1) {
      for_each_tile([&](const Tile& tile) {
        prepare(tile.first_channel, tile.end_channel);
        sum(tile);
        finish(tile.first_channel, tile.end_channel);
        map(tile);
      });
      return;
    }
    prepare(0, geometry_.channels);
    if (pass_.sums) for_each_tile([&](const Tile& tile) { sum(tile); });
    context_.parallel_for(geometry_.channels, ceil_div(kMergesPerThread, num_splits_),
                          [&](int64_t begin, int64_t end) { finish(begin, end); });
    if (pass_.maps) for_each_tile([&](const Tile& tile) { map(tile); });
  }

 private:
  struct Tile {
    int64_t first_channel;
    int64_t end_channel;
    int64_t begin;  // positions within a channel, out of rows * length
    int64_t end;
    Total* partials;  // of this split, indexed by channel
  };

  // Some rows of an NHWC tile, folded or not. Column i belongs to channel i % channels.
  struct Strip {
    int64_t offset;  // of column 0 in the first row
    int64_t pitch;
    int64_t rows;
    int64_t first_column;
    int64_t end_column;
  };

  template <typename Vec>
  struct Accumulator {
    Coefficients<Vec> coefficients;
    Vec sum_a;
    Vec sum_ab;
  };

  // Each column has a fixed cost in a tile, so enough folded rows must remain.
  [[nodiscard]] int64_t choose_fold() const {
    constexpr int64_t kLanes = 8;  // of the widest vector
    constexpr int64_t kMinColumns = 4 * kLanes;
    constexpr int64_t kMinRows = 32;
    int64_t fold = 1;
    for (int64_t columns = geometry_.channels; columns < kMinColumns || columns % kLanes != 0;
         columns *= 2, fold *= 2) {
      if (num_slices_ > 1 || 2 * columns > kMaxTileChannels) break;
      if (geometry_.rows / num_splits_ < 2 * fold * kMinRows) break;
    }
    return fold;
  }

  void repeat_coefficients(int64_t channel) const {
    for (int64_t i = 1; i < fold_; ++i) {
      coefficients_[i * geometry_.channels + channel] = coefficients_[channel];
    }
  }

  template <typename Visit>
  void for_each_tile(const Visit& visit) const {
    const int64_t split_size = ceil_div(geometry_.per_channel(), num_splits_);
    context_.parallel_for(num_slices_ * num_splits_, grain_, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t split = index / num_slices_;
        const int64_t channel = index % num_slices_ * tile_channels_;
        visit(Tile{channel, std::min(channel + tile_channels_, geometry_.channels),
                   split * split_size, std::min((split + 1) * split_size, geometry_.per_channel()),
                   partials_ + split * geometry_.channels});
      }
    });
  }

  void prepare(int64_t first_channel, int64_t end_channel) const {
    for (int64_t channel = first_channel; channel < end_channel; ++channel) {
      // Built in place, since a copy would stall on the fields that have just been stored.
      pass_.prepare(*new (coefficients_ + channel) Coefficients<Real>(pass_.load(channel)));
      repeat_coefficients(channel);
    }
  }

  void finish(int64_t first_channel, int64_t end_channel) const {
    for (int64_t channel = first_channel; channel < end_channel; ++channel) {
      Coefficients<Real> c = coefficients_[channel];
      const auto total = pass_.sums ? merge_partials(channel) : pass_.given_total(channel, c);
      pass_.finish(c, total);
      pass_.record(channel, c, total);
      coefficients_[channel] = c;
      repeat_coefficients(channel);
    }
  }

  [[nodiscard]] auto merge_partials(int64_t channel) const {
    Total total{};
    for (int64_t split = 0; split < num_splits_; ++split) {
      total = merge(total, partials_[split * geometry_.channels + channel]);
    }
    return total.template as<Real>();
  }

  // Calls body<Vec>(pass), compiled for this CPU and for the pass's most common settings.
  template <typename Body>
  void specialized(const Body& body) const {
    for_best_instruction_set<Real>(context_, [&]<typename Vec>(std::type_identity<Vec>) {
      // No store can alias a local copy, so the compiler need not reload its fields in the loops.
      const Pass pass = pass_;
      pass.unswitch([&] { body.template operator()<Vec>(pass); });
    });
  }

  void sum(const Tile& tile) const {
    if constexpr (Pass::kSummedInputs > 0) {
      if (!pass_.sums) return;
      std::fill(tile.partials + tile.first_channel, tile.partials + tile.end_channel, Total{});
      specialized([&]<typename Vec>(const Pass& pass) {
        if (geometry_.is_nhwc()) {
          for_each_strip(tile, [&](const Strip& strip) {
            const int64_t vector_end = end_of_full_vectors<Vec>(strip);
            sum_nhwc<Vec>(pass, strip, strip.first_column, vector_end, tile.partials);
            sum_nhwc<Tail>(pass, strip, vector_end, strip.end_column, tile.partials);
          });
        } else {
          sum_nchw<Vec>(pass, tile);
        }
      });
    }
  }

  void map(const Tile& tile) const {
    if constexpr (Pass::kOutputs > 0) {
      if (!pass_.maps) return;
      specialized([&]<typename Vec>(const Pass& pass) {
        if (geometry_.is_nhwc()) {
          for_each_strip(tile, [&](const Strip& strip) { map_nhwc<Vec>(pass, strip); });
        } else {
          map_nchw<Vec>(pass, tile);
        }
      });
    }
  }

  // Calls visit(channel, offset, count) for each contiguous run of one channel, in memory order.
  template <typename Visit>
  void for_each_run(const Tile& tile, const Visit& visit) const {
    for (int64_t position = tile.begin; position < tile.end;) {
      const int64_t row = position / geometry_.length;
      const int64_t column = position % geometry_.length;
      const int64_t count = std::min(geometry_.length - column, tile.end - position);
      for (int64_t channel = tile.first_channel; channel < tile.end_channel; ++channel) {
        visit(channel, (row * geometry_.channels + channel) * geometry_.length + column, count);
      }
      position += count;
    }
  }

  template <typename Vec>
  void sum_nchw(const Pass& pass, const Tile& tile) const {
    for_each_run(tile, [&](int64_t channel, int64_t offset, int64_t count) {
      for (const int64_t run_end = offset + count; offset < run_end;) {
        const int64_t chunk = std::min(kNchwChunk, run_end - offset);
        const int64_t end = offset + chunk;
        Coefficients<Real> c = coefficients_[channel];
        c.centre = Total::kNeedsPivot ? widen(pass.inputs[0][offset]) : c.centre;
        Accumulator<Vec> body{vectorize<Vec>(&c, 0), 0, 0};
        Accumulator<Tail> tail{vectorize<Tail>(&c, 0), 0, 0};
        for (; offset + Vec::kLanes <= end; offset += Vec::kLanes) accumulate(pass, body, offset);
        for (; offset < end; ++offset) accumulate(pass, tail, offset);
        tile.partials[channel] =
            merge(tile.partials[channel], Total::of(static_cast<double>(chunk), c.centre,
                                                    body.sum_a.sum() + tail.sum_a.sum(),
                                                    body.sum_ab.sum() + tail.sum_ab.sum()));
      }
    });
  }

  template <typename Vec>
  void map_nchw(const Pass& pass, const Tile& tile) const {
    for_each_run(tile, [&](int64_t channel, int64_t offset, int64_t count) {
      const int64_t end = offset + count;
      const auto body = vectorize<Vec>(coefficients_ + channel, 0);
      const auto tail = vectorize<Tail>(coefficients_ + channel, 0);
      for (; offset + Vec::kLanes <= end; offset += Vec::kLanes) map_vector(pass, body, offset);
      for (; offset < end; ++offset) map_vector(pass, tail, offset);
    });
  }

  // Calls visit(strip) for the folded rows, and then for those left over.
  template <typename Visit>
  void for_each_strip(const Tile& tile, const Visit& visit) const {
    const int64_t channels = geometry_.channels;
    for (int64_t row = tile.begin, fold = fold_; row < tile.end; fold = 1) {
      const int64_t rows = (tile.end - row) / fold;
      visit(Strip{row * channels, fold * channels, rows, tile.first_channel,
                  (fold - 1) * channels + tile.end_channel});
      row += rows * fold;
    }
  }

  // Calls visit(offset, rows) for a few NHWC rows at a time, which share each load of coefficients.
  template <typename Visit>
  static void for_each_row_batch(const Strip& strip, int64_t row, int64_t end, const Visit& visit) {
    // A batch is read column by column. If its rows are long but share a page, that looks like
    // random access to the hardware prefetcher, so such rows go one at a time.
    const int64_t row_bytes = strip.pitch * sizeof(typename Pass::Element);
    const int64_t batch = row_bytes > kShortRowBytes && row_bytes < kMinRunBytes ? 1 : kBatchRows;
    for (; row < end; row += batch) {
      visit(strip.offset + row * strip.pitch, std::min(batch, end - row));
    }
  }

  template <typename Vec>
  static int64_t end_of_full_vectors(const Strip& strip) {
    return strip.end_column - (strip.end_column - strip.first_column) % Vec::kLanes;
  }

  template <typename Vec>
  void sum_nhwc(const Pass& pass, const Strip& strip, int64_t first_column, int64_t end_column,
                Total* partials) const {
    const int64_t num_vectors = (end_column - first_column) / Vec::kLanes;
    if (num_vectors <= 0) return;
    Accumulator<Vec> sums[kMaxTileChannels / Vec::kLanes];
    for (int64_t row = 0; row < strip.rows;) {
      const int64_t chunk = std::min(kNhwcChunk, strip.rows - row);
      for (int64_t i = 0; i < num_vectors; ++i) {
        const int64_t column = first_column + i * Vec::kLanes;
        sums[i] = {vectorize<Vec>(coefficients_ + column, 1), 0, 0};
        if constexpr (Total::kNeedsPivot) {
          sums[i].coefficients.centre =
              Vec::load(pass.inputs[0] + strip.offset + row * strip.pitch + column);
        }
      }
      for_each_row_batch(strip, row, row + chunk, [&](int64_t offset, int64_t rows) {
        for (int64_t i = 0; i < num_vectors; ++i) {
          Accumulator<Vec> in_registers = sums[i];
          for (int j = 0; j < rows; ++j) {
            accumulate(pass, in_registers,
                       offset + j * strip.pitch + first_column + i * Vec::kLanes);
          }
          sums[i].sum_a = in_registers.sum_a;
          sums[i].sum_ab = in_registers.sum_ab;
        }
      });
      row += chunk;
      int64_t channel = first_column % geometry_.channels;
      for (int64_t i = 0; i < end_column - first_column; ++i) {
        const auto& [c, sum_a, sum_ab] = sums[i / Vec::kLanes];
        const auto lane = static_cast<int>(i % Vec::kLanes);
        Total& total = partials[channel];
        total = merge(total, Total::of(static_cast<double>(chunk), c.centre.get(lane),
                                       sum_a.get(lane), sum_ab.get(lane)));
        if (++channel == geometry_.channels) channel = 0;
      }
    }
  }

  template <typename Vec>
  void map_nhwc(const Pass& pass, const Strip& strip) const {
    const int64_t vector_end = end_of_full_vectors<Vec>(strip);
    const int64_t num_vectors = (vector_end - strip.first_column) / Vec::kLanes;
    Coefficients<Vec> table[kMaxTileChannels / Vec::kLanes];
    for (int64_t i = 0; i < num_vectors; ++i) {
      table[i] = vectorize<Vec>(coefficients_ + strip.first_column + i * Vec::kLanes, 1);
    }
    for_each_row_batch(strip, 0, strip.rows, [&](int64_t offset, int64_t rows) {
      // NOLINTNEXTLINE(performance-unnecessary-value-param): a copy stays in registers
      const auto map_column = [&](auto c, int64_t column) {
        for (int j = 0; j < rows; ++j) map_vector(pass, c, offset + j * strip.pitch + column);
      };
      for (int64_t i = 0; i < num_vectors; ++i)
        map_column(table[i], strip.first_column + i * Vec::kLanes);
      for (int64_t column = vector_end; column < strip.end_column; ++column) {
        map_column(vectorize<Tail>(coefficients_ + column, 0), column);
      }
    });
  }

  template <typename Vec, int kCount>
  static void load(const Pass& pass, int64_t offset, Vec (&in)[kCount]) {
#pragma GCC unroll 4
    for (int k = 0; k < kCount; ++k) {
      in[k] = k == 0 || pass.inputs[k] != nullptr ? Vec::load(pass.inputs[k] + offset) : Vec(0);
    }
  }

  template <typename Vec>
  static void accumulate(const Pass& pass, Accumulator<Vec>& sums, int64_t offset) {
    Vec in[Pass::kSummedInputs];
    load(pass, offset, in);
    const auto [a, b] = pass.factors(sums.coefficients, in);
    sums.sum_a = sums.sum_a + a;
    sums.sum_ab = multiply_add(a, b, sums.sum_ab);
  }

  template <typename Vec>
  static void map_vector(const Pass& pass, const Coefficients<Vec>& c, int64_t offset) {
    Vec in[Pass::kInputs];
    Vec out[Pass::kOutputs];
    load(pass, offset, in);
    pass.map(c, in, out);
#pragma GCC unroll 4
    for (int k = 0; k < Pass::kOutputs; ++k) {
      if (pass.outputs[k] != nullptr) out[k].store(pass.outputs[k] + offset);
    }
  }

  const CpuContext& context_;
  const Pass& pass_;
  Geometry geometry_;
  int64_t tile_channels_;
  int64_t num_slices_;
  int64_t num_splits_;
  int64_t grain_;
  int64_t fold_;
  Coefficients<Real>* coefficients_;  // for each column of a folded row
  Total* partials_;                   // (splits, channels)
};

template <typename Pass>
void sweep(const CpuContext& context, const Pass& pass) {
  if (pass.geometry.channels > 0) CpuSweep<Pass>(context, pass).run();
}

}  // namespace encoding_ops::kernels::syncbn
