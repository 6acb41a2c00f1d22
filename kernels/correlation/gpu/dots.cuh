// The forward half of every correlation: each pixel's dot products with its window.
#pragma once

#include "kernels/correlation/gpu/products.cuh"
#include "kernels/correlation/gpu/stream.cuh"
#include "kernels/correlation/gpu/windows.cuh"

namespace encoding_ops::kernels::correlation {
namespace detail {

// Splitting turns an infinite float into NaN, so such results are computed again, one by one.
__device__ __forceinline__ void repair_dots(const Block& block, const Operands<float>& operands,
                                            const Windows& windows, const WarpList& list,
                                            int slots) {
#pragma unroll 1
  for (int index = 0; index < list.length() / 2; ++index) {
    const int strip = index / 4;
    const int half = index / 2 % 2;
    const bool second = index % 2 == 1;
    const Entries entries = windows.entries(list.lane_position(strip), half);
    if (!(second ? entries.inside[1] : entries.inside[0])) continue;
    const int pixel = block.pixel_of(Block::member(half));
    const SharedAddress result = block.table<float>(entries.first + second, pixel);
    if (isfinite(load_shared<float>(result))) continue;

    const int slot = second ? list.lane_slots(strip).y : list.lane_slots(strip).x;
    float sum = 0;
    if (slot < slots) {
      const int own = load_shared<int>(block.source_of(pixel));
      const int listed = load_shared<int>(block.source_of(slot));
#pragma unroll 1
      for (int channel = 0; channel < operands.channels && !isnan(sum); ++channel) {
        sum += operands.own.at(own, channel) * operands.listed.at(listed, channel);
      }
    }
    store_shared(result, sum);
  }
}

}  // namespace detail

// Fills the table, and ends with a barrier. `own_source` is where own_pixel() is in its map.
template <typename T>
__device__ __forceinline__ void tabulate_dots(const Block& block, const Operands<T>& operands,
                                              const Region& region, const Windows& windows,
                                              int own_source) {
  using Real = Compute<T>;
  if (block.team_rank() == 0) store_shared(block.source_of(block.own_pixel()), own_source);
  const WarpList list = windows.list(block, region, operands.own_slots);
  const int slots = operands.own_slots + region.slots();
  const ChannelStream<T> stream(block, operands, slots);
  Dots<T> dots(block, list, stream.pitch());
  stream.run([&](SharedAddress step, int /*channel*/) { dots.add_step(step); });
  __syncthreads();

  const int pixels[] = {block.pixel_of(Block::member(0)), block.pixel_of(Block::member(1))};
  Real total = 0;
  list.for_each_strip([&](int strip) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Entries entries = windows.entries(list.lane_position(strip), j / 2);
      if (entries.inside[j % 2]) {
        store_shared(block.table<Real>(entries.first + j % 2, pixels[j / 2]), dots.at[strip][j]);
      }
      total += dots.at[strip][j];
    }
  });
  if constexpr (kUsesTensorCores<T> && sizeof(T) == 4) {
    if (!isfinite(total)) detail::repair_dots(block, operands, windows, list, slots);
  }
  __syncthreads();
}

}  // namespace encoding_ops::kernels::correlation
