// Chooses the windows (window.h) through which a pooler reaches the map.
#pragma once

#include "kernels/detection/cpu/schedule.h"

namespace encoding_ops::kernels::detection::cpu {

// As the taps of a bin: it reads every pixel that it covers.
inline constexpr int64_t kEveryPixel = int64_t{1} << 32;

// About how many pixels the bands read or add to, for each channel.
inline int64_t count_taps(std::span<const Band> bands, int64_t taps_per_bin) {
  const int64_t fewest = std::min<int64_t>(taps_per_bin, 4);
  int64_t taps = 0;
  for (const Band& band : bands) {
    taps += std::clamp(band.footprint.pixels(), band.bins() * fewest, band.bins() * taps_per_bin);
  }
  return taps;
}

struct Plan {
  int block;
  bool in_place;

  // Copies would hold `pixels` in all. In place a tap is slower, since each channel is a separate
  // access and the block is narrow, so that pays only if few pixels are tapped. A 16-bit map always
  // has to be converted.
  template <typename T>
  static Plan of(int64_t channels, int64_t taps, int64_t pixels) {
    const int block = block_size<Compute<T>>(channels);
    const int64_t pixels_per_tap = block > kNarrowBlock ? 4 : 1;
    const bool in_place =
        std::is_same_v<T, Compute<T>> && (block == 1 || taps * pixels_per_tap < pixels);
    return {in_place ? std::min(block, kNarrowBlock) : block, in_place};
  }

  template <typename T>
  static Plan to_read(int64_t channels, int64_t taps, std::span<const BandGroup> groups) {
    int64_t pixels = 0;
    for (const BandGroup& group : groups) pixels += group.footprint.pixels();
    return of<T>(channels, taps, pixels);
  }
};

}  // namespace encoding_ops::kernels::detection::cpu
