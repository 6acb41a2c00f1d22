// Runs a sweep (sweep.h) on the CPU.
//
// The tensor is cut into tiles by its shape alone, so results do not depend on the number of
// threads. A tile that holds whole channels is summed and mapped in one go, while it is in cache.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/core/integer.h"
#include "kernels/syncbn/sweep.h"

namespace encoding_ops::kernels::syncbn {

template <typename Pass>
class CpuSweep {
  using Real = Pass::Real;
  using Total = Pass::template Total<double>;
  using Tail = Simd<Real, 1>;

  // Sums run in Real for this many values of a channel, then are merged in double.
  static constexpr int64_t kPlanarStretch = 512;
  static constexpr int64_t kInterleavedStretch = 256;
  static constexpr int64_t kMaxTileChannels = 1024;  // bounds the tables on the stack
  static constexpr int64_t kMinRunBytes = 4096;      // shorter runs defeat the prefetcher
  static constexpr int64_t kMinTileElements = 16384;
  static constexpr int64_t kEnoughTiles = 64;
  static constexpr int64_t kBandRows = 4;
  static constexpr int64_t kShortRowBytes = 256;
  static constexpr int64_t kMergesPerThread = 2048;

 public:
  CpuSweep(const CpuContext& context, const Pass& pass)
      : context_(context), pass_(pass), geometry_(pass.geometry) {
    const int64_t row_bytes = std::max<int64_t>(geometry_.length, 1) * sizeof(*pass.inputs[0]);
    tile_channels_ =
        std::min({ceil_div(kMinRunBytes, row_bytes), kMaxTileChannels, geometry_.channels});
    groups_ = ceil_div(geometry_.channels, tile_channels_);
    const int64_t group_elements = tile_channels_ * geometry_.per_channel();
    // Each part costs every channel a merge.
    const int64_t affordable =
        std::min(group_elements / kMinTileElements, geometry_.per_channel() / kInterleavedStretch);
    parts_ = clamp(affordable, 1, ceil_div(kEnoughTiles, groups_));
    grain_ = ceil_div(kMinTileElements, group_elements / parts_ + 1);
    coefficients_ = context.scratch<Coefficients<Real>>(geometry_.channels);
    totals_ = context.scratch<Total>(parts_ * geometry_.channels);
  }

  void run() const {
    if (parts_ == 1) {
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
    context_.parallel_for(geometry_.channels, ceil_div(kMergesPerThread, parts_),
                          [&](int64_t first, int64_t end) { finish(first, end); });
    if (pass_.maps) for_each_tile([&](const Tile& tile) { map(tile); });
  }

 private:
  struct Tile {
    int64_t first_channel;
    int64_t end_channel;
    int64_t begin;  // positions within a channel, out of rows * length
    int64_t end;
    Total* totals;  // this part's, indexed by channel
  };

  template <typename Vec>
  struct Accumulator {
    Coefficients<Vec> coefficients;
    Vec first;
    Vec second;
  };

  template <typename Visit>
  void for_each_tile(const Visit& visit) const {
    const int64_t part_size = ceil_div(geometry_.per_channel(), parts_);
    context_.parallel_for(groups_ * parts_, grain_, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t part = index / groups_;
        const int64_t channel = index % groups_ * tile_channels_;
        visit(Tile{channel, std::min(channel + tile_channels_, geometry_.channels),
                   part * part_size, std::min((part + 1) * part_size, geometry_.per_channel()),
                   totals_ + part * geometry_.channels});
      }
    });
  }

  void prepare(int64_t first_channel, int64_t end_channel) const {
    for (int64_t channel = first_channel; channel < end_channel; ++channel) {
      coefficients_[channel] = pass_.load(channel);
      pass_.prepare(coefficients_[channel]);
    }
  }

  void finish(int64_t first_channel, int64_t end_channel) const {
    for (int64_t channel = first_channel; channel < end_channel; ++channel) {
      const auto total =
          pass_.sums ? merge_parts(channel) : pass_.given_total(channel, coefficients_[channel]);
      pass_.finish(coefficients_[channel], total);
      pass_.record(channel, coefficients_[channel], total);
    }
  }

  [[nodiscard]] auto merge_parts(int64_t channel) const {
    Total total{};
    for (int64_t part = 0; part < parts_; ++part) {
      total = merge(total, totals_[part * geometry_.channels + channel]);
    }
    return total.template as<Real>();
  }

  // Calls body<Vec>(pass), compiled for this CPU and for the pass's most common settings.
  template <typename Body>
  void specialized(const Body& body) const {
    for_best_instruction_set<Real>(context_, [&]<typename Vec>(std::type_identity<Vec>) {
      const Pass pass = pass_;  // a local copy, which the compiler can tell that no store changes
      pass.unswitch([&] { body.template operator()<Vec>(pass); });
    });
  }

  void sum(const Tile& tile) const {
    if constexpr (Pass::kSummedInputs > 0) {
      if (!pass_.sums) return;
      std::fill(tile.totals + tile.first_channel, tile.totals + tile.end_channel, Total{});
      specialized([&]<typename Vec>(const Pass& pass) {
        if (geometry_.interleaved()) {
          const int64_t split = end_of_whole_packs<Vec>(tile);
          sum_interleaved<Vec>(pass, tile, tile.first_channel, split);
          sum_interleaved<Tail>(pass, tile, split, tile.end_channel);
        } else {
          sum_planar<Vec>(pass, tile);
        }
      });
    }
  }

  void map(const Tile& tile) const {
    if constexpr (Pass::kOutputs > 0) {
      if (!pass_.maps) return;
      specialized([&]<typename Vec>(const Pass& pass) {
        if (geometry_.interleaved()) {
          map_interleaved<Vec>(pass, tile);
        } else {
          map_planar<Vec>(pass, tile);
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
  void sum_planar(const Pass& pass, const Tile& tile) const {
    for_each_run(tile, [&](int64_t channel, int64_t offset, int64_t count) {
      for (const int64_t run_end = offset + count; offset < run_end;) {
        const int64_t stretch = std::min(kPlanarStretch, run_end - offset);
        const int64_t end = offset + stretch;
        Coefficients<Real> c = coefficients_[channel];
        c.centre = Total::kNeedsPivot ? widen(pass.inputs[0][offset]) : c.centre;
        Accumulator<Vec> body{spread_over_lanes<Vec>(&c, 0), 0, 0};
        Accumulator<Tail> tail{spread_over_lanes<Tail>(&c, 0), 0, 0};
        for (; offset + Vec::kLanes <= end; offset += Vec::kLanes) add(pass, body, offset);
        for (; offset < end; ++offset) add(pass, tail, offset);
        tile.totals[channel] =
            merge(tile.totals[channel], Total::of(static_cast<double>(stretch), c.centre,
                                                  body.first.sum() + tail.first.sum(),
                                                  body.second.sum() + tail.second.sum()));
      }
    });
  }

  template <typename Vec>
  void map_planar(const Pass& pass, const Tile& tile) const {
    for_each_run(tile, [&](int64_t channel, int64_t offset, int64_t count) {
      const int64_t end = offset + count;
      const auto body = spread_over_lanes<Vec>(coefficients_ + channel, 0);
      const auto tail = spread_over_lanes<Tail>(coefficients_ + channel, 0);
      for (; offset + Vec::kLanes <= end; offset += Vec::kLanes) map_pack(pass, body, offset);
      for (; offset < end; ++offset) map_pack(pass, tail, offset);
    });
  }

  // Calls visit(offset, rows) for a few rows at a time, which then share each load of constants.
  template <typename Visit>
  void for_each_band(int64_t row, int64_t end, const Visit& visit) const {
    // Long rows that share a page would look like random access to the prefetcher.
    const int64_t row_bytes = geometry_.channels * sizeof(typename Pass::Element);
    const int64_t band = row_bytes > kShortRowBytes && row_bytes < kMinRunBytes ? 1 : kBandRows;
    for (; row < end; row += band) visit(row * geometry_.channels, std::min(band, end - row));
  }

  template <typename Vec>
  static int64_t end_of_whole_packs(const Tile& tile) {
    return tile.end_channel - (tile.end_channel - tile.first_channel) % Vec::kLanes;
  }

  template <typename Vec>
  void sum_interleaved(const Pass& pass, const Tile& tile, int64_t first_channel,
                       int64_t end_channel) const {
    const int64_t packs = (end_channel - first_channel) / Vec::kLanes;
    if (packs <= 0) return;
    Accumulator<Vec> sums[kMaxTileChannels / Vec::kLanes];
    for (int64_t row = tile.begin; row < tile.end;) {
      const int64_t stretch = std::min(kInterleavedStretch, tile.end - row);
      for (int64_t i = 0; i < packs; ++i) {
        const int64_t channel = first_channel + i * Vec::kLanes;
        sums[i] = {spread_over_lanes<Vec>(coefficients_ + channel, 1), 0, 0};
        if constexpr (Total::kNeedsPivot) {
          sums[i].coefficients.centre =
              Vec::load(pass.inputs[0] + row * geometry_.channels + channel);
        }
      }
      for_each_band(row, row + stretch, [&](int64_t offset, int64_t rows) {
        for (int64_t i = 0; i < packs; ++i) {
          Accumulator<Vec> in_registers = sums[i];
          for (int j = 0; j < rows; ++j) {
            add(pass, in_registers,
                offset + j * pass.geometry.channels + first_channel + i * Vec::kLanes);
          }
          sums[i].first = in_registers.first;
          sums[i].second = in_registers.second;
        }
      });
      row += stretch;
      for (int64_t i = 0; i < end_channel - first_channel; ++i) {
        const auto& [c, first, second] = sums[i / Vec::kLanes];
        const auto lane = static_cast<int>(i % Vec::kLanes);
        Total& total = tile.totals[first_channel + i];
        total = merge(total, Total::of(static_cast<double>(stretch), c.centre.get(lane),
                                       first.get(lane), second.get(lane)));
      }
    }
  }

  template <typename Vec>
  void map_interleaved(const Pass& pass, const Tile& tile) const {
    const int64_t split = end_of_whole_packs<Vec>(tile);
    const int64_t packs = (split - tile.first_channel) / Vec::kLanes;
    Coefficients<Vec> table[kMaxTileChannels / Vec::kLanes];
    for (int64_t i = 0; i < packs; ++i) {
      table[i] = spread_over_lanes<Vec>(coefficients_ + tile.first_channel + i * Vec::kLanes, 1);
    }
    for_each_band(tile.begin, tile.end, [&](int64_t offset, int64_t rows) {
      // NOLINTNEXTLINE(performance-unnecessary-value-param): a copy stays in registers
      const auto map_column = [&](auto c, int64_t channel) {
        for (int j = 0; j < rows; ++j)
          map_pack(pass, c, offset + j * pass.geometry.channels + channel);
      };
      for (int64_t i = 0; i < packs; ++i)
        map_column(table[i], tile.first_channel + i * Vec::kLanes);
      for (int64_t channel = split; channel < tile.end_channel; ++channel) {
        map_column(spread_over_lanes<Tail>(coefficients_ + channel, 0), channel);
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
  static void add(const Pass& pass, Accumulator<Vec>& sums, int64_t offset) {
    Vec in[Pass::kSummedInputs];
    load(pass, offset, in);
    const auto [a, b] = pass.factors(sums.coefficients, in);
    sums.first = sums.first + a;
    sums.second = multiply_add(a, b, sums.second);
  }

  template <typename Vec>
  static void map_pack(const Pass& pass, const Coefficients<Vec>& c, int64_t offset) {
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
  int64_t groups_;  // of channels
  int64_t parts_;   // of each channel's positions
  int64_t grain_;
  Coefficients<Real>* coefficients_;
  Total* totals_;
};

template <typename Pass>
void sweep(const CpuContext& context, const Pass& pass) {
  if (pass.geometry.channels > 0) CpuSweep<Pass>(context, pass).run();
}

}  // namespace encoding_ops::kernels::syncbn
