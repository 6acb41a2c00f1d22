// A scatter as a gather in a fixed order, which gives the same bits on every run:
//
//   result[c](t) = sum of term[c](p, t), over the source pixels p whose windows cover target t
//
// A thread owns some channels of one target. It looks up their sources in the inverse index, sums
// in registers and writes once, with no atomics.
//
// Any number of sources may land in one cell, so a crowded cell is first cut into *splits* of a
// fixed length, which other threads sum. The target then adds those partial sums, and the sources
// left over. Splits count from their cell's start, so the rest of the batch does not change them.
//
//   sorted sources   | a a | b b b b b b b b b | c |     splits of four, say
//   splits                 [-------][-------]
//   slots            0       1       2       3           every fourth position
//
// Each split covers exactly one slot, which numbers its partial sums without a scan or a queue.
//
// The terms are described by a struct with:
//
//   stencil                     flow, land(), side(), halo_before() and kClampsToFrame
//   (stencils.cuh) Real, kChannels             the type and the number of a thread's sums add(sums,
//   target, source)   adds one source pixel's terms finish(sums, target)        stores the result
#pragma once

#include <bit>

#include "kernels/interpolation/gpu/inverse_index.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// Includes `last`.
struct Rectangle {
  Point first;
  Point last;
};

// The tap positions that go to `target`. With clamping, a pixel on the border also gets those
// beyond it.
template <typename Stencil>
__device__ __forceinline__ Rectangle clamp_preimage(const Stencil& stencil, Point target) {
  const Point frame = stencil.flow.frame();
  const int beyond = Stencil::kClampsToFrame ? stencil.side() : 0;
  return {
      target - Point{target.y == 0 ? beyond : 0, target.x == 0 ? beyond : 0},
      target + Point{target.y == frame.y - 1 ? beyond : 0, target.x == frame.x - 1 ? beyond : 0}};
}

template <typename Real>
struct Splits {
  int log2_length;
  // (taps, channels, slots): what a split adds to the target pixel under each tap of its window.
  View<Real, 3> sums;

  [[nodiscard]] ENCODING_HOST_DEVICE unsigned length() const { return 1U << log2_length; }
};

// Adds the sources at positions [begin, end) of the index, each prefetched during the one before.
template <typename Terms>
__device__ __forceinline__ void add_sources(const Terms& terms, const InverseIndex& index,
                                            const TileThread& target, unsigned begin, unsigned end,
                                            typename Terms::Real (&sums)[Terms::kChannels]) {
  int next = load_or_zero(begin < end, index.pixels + begin);
#pragma unroll 1
  for (unsigned position = begin; position < end; ++position) {
    const Point source = index.point_of(next);
    load_if(position + 1 < end, next, index.pixels + position + 1);
    terms.add(sums, target, source);
  }
}

// In `tiles`, a row is a slot and a column is a tap. Most threads find no split and exit at once.
template <typename Terms>
__global__ void __launch_bounds__(kTileThreads)
    sum_splits_kernel(const PixelTiles tiles, const Terms terms, const InverseIndex index,
                      const Splits<typename Terms::Real> splits) {
  const auto& stencil = terms.stencil;
  TileThread target = tiles.own_interleaved();
  if (!target.has_pixel) return;
  const auto [slot, tap] = target.pixel;
  const unsigned position = as_index(slot) << splits.log2_length;
  const auto image = static_cast<int>(position / as_index(index.pixels_per_image()));
  if (position >= as_index(index.starts[index.inactive_cell(image)])) return;
  target.image = index.first_image + image;
  const Point source = index.point_of(index.pixels[position]);
  const auto landing = stencil.land(source, stencil.flow.load(target.image, source), true);
  const int* const bounds = index.starts + index.cell(image, landing.corner());
  const unsigned begin = position - ((position - bounds[0]) & (splits.length() - 1));
  if (begin + splits.length() > as_index(bounds[1])) return;

  const Point at =
      window_origin(stencil, landing) + Point{tap / stencil.side(), tap % stencil.side()};
  if (!stencil.kClampsToFrame && !is_in_frame(at, index.frame)) return;
  target.pixel = nearest_in_frame(at, index.frame);
  typename Terms::Real sums[Terms::kChannels] = {};
  add_sources(terms, index, target, begin, begin + splits.length(), sums);
#pragma unroll
  for (int i = 0; i < Terms::kChannels; ++i) {
    store_if(i < target.end_channel - target.first_channel,
             &splits.sums(tap, target.first_channel + i * tiles.subwarp_size(), slot), sums[i]);
  }
}

// values[first] + values[first + step] + ..., below `count`. The running sum is a double, or it
// would drift (drift.h).
template <typename Real>
__device__ __forceinline__ Real strided_sum(const Real* values, int first, int step, int count) {
  constexpr int kLoadsInFlight = 8;
  double total = 0;
#pragma unroll 1
  for (; first < count; first += kLoadsInFlight * step) {
    Real loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      loaded[i] = load_or_zero(first + i * step < count, values + first + i * step);
    Real sum = 0;
#pragma unroll
    for (const Real value : loaded) sum += value;
    total += sum;
  }
  return static_cast<Real>(total);
}

// Adds `count` consecutive partial sums to each of a lane's `channels`. All lanes of a warp call
// this together. A lane adds a few alone. The whole warp adds many, or it would wait idle.
template <typename Real, int kChannels>
__device__ __forceinline__ void add_partial_sums(const Real* first, int64_t channel_stride,
                                                 int channels, int count, Real (&sums)[kChannels]) {
  // Tests every channel, since a run-time index would move the array to local memory.
  const auto add = [&](int channel, Real value) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sums[i] += i == channel ? value : 0;
  };
  const bool are_many = count > kWarpSize;
#pragma unroll 1
  for (int c = 0; count > 0 && !are_many && c < channels; ++c)
    add(c, strided_sum(first + c * channel_stride, 0, 1, count));
  for (unsigned pending = warp_ballot(are_many); pending != 0; pending &= pending - 1) {
    const int owner = __ffs(static_cast<int>(pending)) - 1;
    const auto from_owner = [owner](auto value) { return __shfl_sync(kAllLanes, value, owner); };
    const auto* from =
        reinterpret_cast<const Real*>(from_owner(reinterpret_cast<uintptr_t>(first)));
    const int owner_channels = from_owner(channels);
    const int owner_count = from_owner(count);
#pragma unroll 1
    for (int c = 0; c < owner_channels; ++c, from += channel_stride) {
      const Real total =
          sum_lanes<1, kWarpSize>(strided_sum(from, lane_index(), kWarpSize, owner_count));
      if (lane_index() == owner) add(c, total);
    }
  }
}

template <typename Terms>
__global__ void __launch_bounds__(kTileThreads,
                                  kTileBlocks<typename Terms::Real, (Terms::kChannels > 4 ? 3 : 5)>)
    ordered_gather_kernel(const PixelTiles tiles, const Terms terms, const InverseIndex index,
                          const Splits<typename Terms::Real> splits) {
  const auto& stencil = terms.stencil;
  TileThread target = tiles.own_interleaved();
  const int image = target.image;
  target.image += index.first_image;
  // A window reaches the preimage if its landing's first corner is in the cells [first, last].
  const Rectangle preimage = clamp_preimage(stencil, target.pixel);
  const int before = stencil.halo_before();
  const int after = stencil.side() - 1 - before;
  const Point first{max(preimage.first.y - after, -1), max(preimage.first.x - after, -1)};
  const Point last{min(preimage.last.y + before, index.frame.y - 1),
                   min(preimage.last.x + before, index.frame.x - 1)};

  typename Terms::Real sums[Terms::kChannels] = {};
  // The sources of a row of cells are one range of the index, so a trip takes the rest of a row. If
  // that is long enough to hold a split, it takes one cell.
#pragma unroll 1
  for (Point cell = first;;) {
    const bool has_cell = target.has_pixel && cell.y <= last.y && cell.x <= last.x;
    if (warp_ballot(has_cell) == 0) break;
    const int* const bounds = index.starts + index.cell(image, cell);
    const unsigned begin = load_or_zero(has_cell, bounds);
    unsigned end = load_or_zero(has_cell, bounds + (last.x - cell.x + 1));
    const bool is_crowded = end - begin >= splits.length();
    if (is_crowded) end = bounds[1];
    const unsigned count = (end - begin) >> splits.log2_length;
    add_sources(terms, index, target, begin + (count << splits.log2_length), end, sums);
    if (warp_ballot(count > 0) != 0) {
      const Point tap = nearest_in_frame(target.pixel - cell + Point{before, before},
                                         {stencil.side(), stencil.side()});
      const unsigned slot = (begin + splits.length() - 1) >> splits.log2_length;
      add_partial_sums(&splits.sums(tap.y * stencil.side() + tap.x, target.first_channel, slot),
                       tiles.subwarp_size() * splits.sums.strides[1],
                       target.end_channel - target.first_channel, static_cast<int>(count), sums);
    }
    cell = is_crowded && cell.x < last.x ? cell + Point{0, 1} : Point{cell.y + 1, first.x};
  }
  if (target.has_pixel) terms.finish(sums, target);
}

// A sub-warp of `lanes` shares a target pixel, and takes its channels round-robin.
template <typename Terms>
void ordered_gather(const CudaContext& context, const InverseIndex& index, const Terms& terms,
                    int64_t channels, int lanes = 1) {
  using Real = Terms::Real;
  constexpr int kLog2MinLength = 5;
  constexpr int kMaxUnsplitPixels =
      256;  // a thread sums these faster than the host launches a kernel
  const int taps = terms.stencil.side() * terms.stencil.side();
  const int channels_per_block = Terms::kChannels * lanes;
  // At two sources or more for each tap, the partial sums are no more than half as many as the
  // results.
  Splits<Real> splits{std::max<int>(std::bit_width(2U * taps - 1), kLog2MinLength), {}};
  if (index.pixels_per_image() <= std::max<int>(kMaxUnsplitPixels, splits.length() - 1)) {
    splits.log2_length = std::bit_width(static_cast<unsigned>(index.pixels_per_image()));
  } else {
    const int64_t slots =
        ceil_div(int64_t{index.images} * index.pixels_per_image(), splits.length());
    splits.sums = {context.scratch<Real>(taps * channels * slots),
                   {taps, channels, slots},
                   {channels * slots, slots, 1}};
    const PixelTiles tiles(1, {static_cast<int>(slots), taps}, channels, channels_per_block, lanes,
                           kAlwaysLinear);
    launch(context, sum_splits_kernel<Terms>, tiles.shape(), tiles, terms, index, splits);
  }
  const PixelTiles tiles(index.images, index.frame, channels, channels_per_block, lanes,
                         kMinFillOtherwise);
  launch(context, ordered_gather_kernel<Terms>, tiles.shape(), tiles, terms, index, splits);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
