// Fills the table with each member's dot products for a part of its window.
#pragma once

#include "kernels/core/gpu/mma.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/correlation/gpu/local/tile.cuh"
#include "kernels/correlation/gpu/packed_image.cuh"

namespace encoding_ops::kernels::correlation {

template <typename T>
struct DotsJob {
  DotsPlan<T> plan;
  LocalInputs<T> inputs;  // with a packed second map
  bool first_is_packed;
};

template <typename T>
class DotsTable {
  using Real = Compute<T>;
  static constexpr int kStepWords = DotsPlan<T>::kBytesPerStep / sizeof(uint4);
  static constexpr bool kSplits = kUsesTensorCores<T> && sizeof(T) == 4;
  static constexpr int kPitch = DotsPlan<T>::kTablePitch;
  static constexpr int kMostStrips = sizeof(T) == 2 ? 6 : 5;  // they fill a warp's registers

 public:
  __device__ DotsTable(const DotsJob<T>& job, const Tile& tile, uint4* shared)
      : job_(job),
        tile_(tile),
        members_(shared),
        table_(reinterpret_cast<Real*>(shared + job.plan.steps * kStepWords)) {}

  // Of this lane's member.
  [[nodiscard]] __device__ Real at(int row, int column) const {
    return table_[(row * job_.plan.part + column) * kPitch + lane_index()];
  }

  // `looker` is this lane's member. It starts and ends with a barrier.
  __device__ __forceinline__ void fill(const Looker<T>& looker, const Box& entries) const {
    const int part = job_.plan.part;
    __syncthreads();
    for (int i = threadIdx.x; i < part * part * kPitch; i += kThreads) table_[i] = 0;
    const Point origin = looker.origin() + entries.corner();
    const Box window = looker.sees(job_.inputs, entries);
    const int per_round = job_.plan.steps * kStepChannels<T>;
    for (int first = 0; first < channels(); first += per_round) {
      const Channels some{first, min(first + per_round, channels())};
      load_members(some);
      __syncthreads();
      cover(window, part, kWarps * kMostStrips * kStrip, [&](const Box& box, bool serves) {
        add_box(box, serves ? box.corner() - origin : Point{1 << 30, 0}, some);
      });
      __syncthreads();
    }
    if (channels() == 0) __syncthreads();
  }

 private:
  struct Channels {
    int first;
    int end;
  };
  // [row of the tile][i]: with the lane's i-th pixel of a strip.
  using StripDots = Real[kTileHeight][2];

  [[nodiscard]] __device__ int channels() const {
    return static_cast<int>(job_.inputs.first.sizes[1]);
  }
  // The pieces of two rows are interleaved word by word, which makes two left operands. A product
  // may take the channels in any order, if both its operands share it.
  [[nodiscard]] __device__ uint4& operand(int step, int number, int lane) const {
    return members_[step * kStepWords + number * kWarpSize + lane];
  }
  __device__ void set_operand(int step, int number, uint4 words) const {
    operand(step, number, lane_index()) = words;
    if constexpr (kSplits) {
      operand(step, kTileHeight + number, lane_index()) = Operand<T, uint4>(words).rest;
    }
  }
  [[nodiscard]] __device__ Operand<T, uint4> split_operand(int step, int number) const {
    Operand<T, uint4> split = operand(step, number, lane_index());
    if constexpr (kSplits) split.rest = operand(step, kTileHeight + number, lane_index());
    return split;
  }

  // A lane has one piece of each step, for its column of the tile.
  __device__ __forceinline__ void load_members(Channels some) const {
    const FeatureMap<T>& map = job_.inputs.first;
    const Point frame = frame_of(map);
    const auto image = Image<T>::of(map, tile_.image);
    for (int step = warp_index(); some.first + step * kStepChannels<T> < some.end; step += kWarps) {
      const int channel = some.first + (step * kStepPieces + lane_index() % 4) * kVectorChannels<T>;
      const auto load = [&](const auto& read) {
        uint4 pieces[kTileHeight][1] = {};
#pragma unroll
        for (int row = 0; row < kTileHeight; ++row) {
          const Point at = tile_.member(Tile::in_lane_column(row));
          const int pixel = min(at.y, frame.y - 1) * frame.x + min(at.x, frame.x - 1);
          if (channel < some.end) read(pieces[row], pixel);
        }
#pragma unroll
        for (int row = 0; row < kTileHeight; row += 2) {
          const uint4 upper = pieces[row][0];
          const uint4 lower = pieces[row + 1][0];
          set_operand(step, row, make_uint4(upper.x, lower.x, upper.y, lower.y));
          set_operand(step, row + 1, make_uint4(upper.z, lower.z, upper.w, lower.w));
        }
      };
      if (job_.first_is_packed) {
        load([&](auto& to, int pixel) {
          to[0] = PackedImage<T>(map, tile_.image).read(pixel, channel);
        });
      } else {
        load([&](auto& to, int pixel) { image.read(to, pixel, channel, some.end); });
      }
    }
  }

  // The box is the list. `first_entry` is where its corner is in this lane's part of a window.
  __device__ __forceinline__ void add_box(const Box& box, Point first_entry, Channels some) const {
    const int length = box.area();
    const int all_strips = (length + kStrip - 1) / kStrip;
    const int first_strip = all_strips * warp_index() / kWarps;
    const int strips = all_strips * (warp_index() + 1) / kWarps - first_strip;
    if (strips == 0) return;

    const RowMajor order(box.width());
    const auto pixel_at = [&](int strip, int within) {
      const int position = min((first_strip + strip) * kStrip + within, length - 1);
      const Point at = box.corner() + order.point(position);
      return at.y * frame_of(job_.inputs.second).x + at.x;
    };
    const auto recorder = [&] {
      Point first_entries[kTileHeight];
#pragma unroll
      for (int row = 0; row < kTileHeight; ++row) {
        first_entries[row] = {__shfl_sync(kAllLanes, first_entry.y, Tile::in_lane_column(row)),
                              __shfl_sync(kAllLanes, first_entry.x, Tile::in_lane_column(row))};
      }
      return [=, this](int strip, const StripDots& dots) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int position = (first_strip + strip) * kStrip + lane_index() % 4 * 2 + i;
          const unsigned part = position < length ? job_.plan.part : 0;
#pragma unroll
          for (int row = 0; row < kTileHeight; ++row) {
            const Point at = first_entries[row] + order.point(position);
            Real& sum = table_[(unsigned(at.y) * job_.plan.part + at.x) * kPitch +
                               Tile::in_lane_column(row)];
            if (unsigned(at.y) < part && unsigned(at.x) < part) sum += dots[row][i];
          }
        }
      };
    };

    if constexpr (kUsesTensorCores<T>) {
      StripDots dots[kMostStrips] = {};
      // Splitting a float, or padding, turns an infinity into NaN.
      if (__all_sync(kAllLanes, isfinite(multiply_strips(dots, strips, pixel_at, some)))) {
        const auto record = recorder();
#pragma unroll
        for (int strip = 0; strip < kMostStrips; ++strip) {
          if (strip < strips) record(strip, dots[strip]);
        }
        return;
      }
    }
    const auto record = recorder();
#pragma unroll 1
    for (int strip = 0; strip < strips; ++strip) {
      StripDots dots = {};
      const int within = lane_index() % 4 * 2;
      multiply_exactly(dots, pixel_at(strip, within), pixel_at(strip, within + 1), some);
      record(strip, dots);
    }
  }

  // Returns the sum of the lane's products.
  template <typename PixelAt>
  __device__ __forceinline__ Real multiply_strips(StripDots (&dots)[kMostStrips], int strips,
                                                  const PixelAt& pixel_at, Channels some) const {
    const PackedImage<T> second(job_.inputs.second, tile_.image);
    int pixels[kMostStrips];
#pragma unroll
    for (int strip = 0; strip < kMostStrips; ++strip) {
      pixels[strip] = pixel_at(strip, lane_index() / 4);
    }
    // Beyond it the members are zero, so any piece will do.
    const int last_piece = (some.end - 1) / kVectorChannels<T> * kVectorChannels<T>;
    const auto channel_in = [&](int step) {
      const int piece = step * kStepPieces + lane_index() % 4;
      return min(some.first + piece * kVectorChannels<T>, last_piece);
    };
    uint4 listed[kMostStrips];
#pragma unroll
    for (int strip = 0; strip < kMostStrips; ++strip) {
      if (strip < strips) listed[strip] = second.read(pixels[strip], channel_in(0));
    }
#pragma unroll 1
    for (int step = 0; some.first + step * kStepChannels<T> < some.end; ++step) {
      const int next_channel = channel_in(step + 1);
      Operand<T, uint4> own[kTileHeight / 2][2];
#pragma unroll
      for (int i = 0; i < kTileHeight; ++i) own[i / 2][i % 2] = split_operand(step, i);
#pragma unroll
      for (int strip = 0; strip < kMostStrips; ++strip) {
        if (strip >= strips) break;
        const Operand<T, uint2> halves[] = {{{listed[strip].x, listed[strip].y}},
                                            {{listed[strip].z, listed[strip].w}}};
#pragma unroll
        for (int row = 0; row < kTileHeight; row += 2) {
          mma_accumulate(&dots[strip][row][0], own[row / 2], halves);
        }
        listed[strip] = second.read(pixels[strip], next_channel);
      }
    }
    Real total = 0;
#pragma unroll
    for (int i = 0; i < kMostStrips * 8; ++i) total += dots[i / 8][i / 2 % 4][i % 2];
    return total;
  }

  __device__ __forceinline__ void multiply_exactly(StripDots& dots, int first_pixel,
                                                   int second_pixel, Channels some) const {
    const PackedImage<T> second(job_.inputs.second, tile_.image);
#pragma unroll 2
    for (int piece = 0; some.first + piece * kVectorChannels<T> < some.end; ++piece) {
      const int channel = some.first + piece * kVectorChannels<T>;
      const ThreadVector<T> listed[] = {
          ThreadVector<T>::unpack(second.read(first_pixel, channel)),
          ThreadVector<T>::unpack(second.read(second_pixel, channel))};
#pragma unroll
      for (int row = 0; row < kTileHeight; row += 2) {
        const int lane = lane_index() / 4 * 4 + piece % kStepPieces;
        const uint4 a = operand(piece / kStepPieces, row, lane);
        const uint4 b = operand(piece / kStepPieces, row + 1, lane);
        const ThreadVector<T> own[] = {ThreadVector<T>::unpack({a.x, a.z, b.x, b.z}),
                                       ThreadVector<T>::unpack({a.y, a.w, b.y, b.w})};
#pragma unroll
        for (int j = 0; j < 4; ++j) dots[row + j / 2][j % 2] += (own[j / 2] * listed[j % 2]).sum();
      }
    }
  }

  const DotsJob<T>& job_;
  const Tile& tile_;
  uint4* members_;
  Real* table_;
};

}  // namespace encoding_ops::kernels::correlation
