// Reads a 4 x 4 window of a map, with any strides, for each pixel of a block's tile.
//
// Under a smooth flow the windows of a tile overlap, and reading them directly would load each
// value about 16 times. So the block copies their bounding box into shared memory, one pack of
// channels at a time. The channels are interleaved there, so a tap of a whole pack is one 16-byte
// load.
//
//   shared memory   boxes[2][21 rows][48 columns] of packs, double-buffered
//   for each pack   registers -> box; prefetch the next pack into registers; barrier; read the taps
//
// A block whose bounding box does not fit, or that has the linear mapping, reads global memory
// directly.
#pragma once

#include "kernels/core/gpu/bounding_box.cuh"
#include "kernels/core/gpu/tile_scatter.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// All threads of a block make each call together. A kernel may construct only one reader.
template <typename T>
class SharedWindowReader {
  using Pack = ChannelPack<Compute<T>>;
  static constexpr int kSide = 4;
  static constexpr int kVecSize = kPackSize<T>;
  static constexpr int kCellsPerThread = 4;
  // A multiple of 8 packs, which span all 32 banks. A pack's banks then depend only on its column,
  // so lanes that land in different rows cause no extra bank conflicts.
  static constexpr int kBoxWidth = kTileWidth + 16;
  static constexpr int kBoxHeight = kCellsPerThread * kTileThreads / kBoxWidth;

 public:
  __device__ __forceinline__ SharedWindowReader(const PackMap<const T, false>& map, int image,
                                                const PixelTiles& tiles, Point origin,
                                                bool is_active)
      : map_(map),
        image_(image),
        frame_(tiles.frame()),
        is_linear_(tiles.is_linear()),
        origin_(origin),
        is_active_(is_active),
        box_(BoundingBox::in_tile(origin, kSide, is_active)) {}

  // Calls use(first channel, for_each_tap) for each pack of the channels [first, end). If this
  // thread is active, for_each_tap(visit) calls visit(j, i, pack) for the panel's taps, clamped to
  // the frame.
  template <typename Use>
  __device__ __forceinline__ void for_each_pack(Panel panel, int first, int end, const Use& use) {
    if (!is_linear_ && box_.size.y <= kBoxHeight && box_.size.x <= kBoxWidth) {
      for_each_pack_shared(panel, first, end, use);
    } else {
      for_each_pack_global(panel, first, end, use);
    }
  }

 private:
  template <typename Read, typename Visit>
  __device__ __forceinline__ void visit_taps(Panel panel, const Read& read,
                                             const Visit& visit) const {
    if (!is_active_) return;
    const auto visit_up_to = [&](Point extent) {
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
#pragma unroll
        for (int i = 0; i < kSide; ++i) {
          if (j < extent.y && i < extent.x) visit(j, i, read(j, i));
        }
      }
    };
    if (panel.extent.y == kSide && panel.extent.x == kSide) {
      visit_up_to({kSide, kSide});
    } else {
      visit_up_to(panel.extent);
    }
  }

  template <typename Use>
  __device__ __forceinline__ void for_each_pack_shared(Panel panel, int first, int end,
                                                       const Use& use) {
    __shared__ Pack boxes[2][kBoxHeight * kBoxWidth];  // double-buffered: one barrier per pack
    const T* next[kCellsPerThread];
    bool in_box[kCellsPerThread];
#pragma unroll
    for (int n = 0; n < kCellsPerThread; ++n) {
      const unsigned index = threadIdx.x + n * kTileThreads;
      const Point cell{static_cast<int>(index / kBoxWidth), static_cast<int>(index % kBoxWidth)};
      const Point at = nearest_in_frame(box_.corner + panel.first + cell, frame_);
      next[n] = map_.address(image_, first, at);
      in_box[n] = cell.y < box_.size.y && cell.x < box_.size.x;
    }
    ChannelPack<T> prefetched[kCellsPerThread];
    const auto prefetch = [&](int channel) {
#pragma unroll
      for (int n = 0; n < kCellsPerThread; ++n) {
        prefetched[n] = map_.load(next[n], end - channel, in_box[n]);
        next[n] = map_.after_packs(next[n], 1);
      }
    };

    const Point origin_in_box = is_active_ ? origin_ - box_.corner : Point{};
    prefetch(first);
#pragma unroll 1
    for (int channel = first; channel < end; channel += kVecSize) {
      Pack* const box = boxes[buffer_ ^= 1];
#pragma unroll
      for (int n = 0; n < kCellsPerThread; ++n) {
        if (in_box[n]) box[threadIdx.x + n * kTileThreads] = prefetched[n].widened();
      }
      if (channel + kVecSize < end) prefetch(channel + kVecSize);
      __syncthreads();
      const Pack* const window = box + origin_in_box.y * kBoxWidth + origin_in_box.x;
      use(channel, [&](const auto& visit) {
        visit_taps(panel, [&](int j, int i) { return window[j * kBoxWidth + i]; }, visit);
      });
    }
  }

  template <typename Use>
  __device__ __forceinline__ void for_each_pack_global(Panel panel, int first, int end,
                                                       const Use& use) const {
#pragma unroll 1
    for (int channel = first; channel < end; channel += kVecSize) {
      use(channel, [&](const auto& visit) {
        if (!is_active_) return;
#pragma unroll
        for (int j = 0; j < kSide; ++j) {
          if (j >= panel.extent.y) break;
          Point start = origin_ + panel.first + Point{j, 0};
          // Makes `start` opaque. Otherwise the compiler keeps all 16 addresses in registers across
          // the channel loop, and the shared-memory path pays for those registers too.
          asm volatile("" : "+r"(start.y), "+r"(start.x));
          ChannelPack<T> row[kSide];
#pragma unroll
          for (int i = 0; i < kSide; ++i) {
            const Point at = nearest_in_frame(start + Point{0, i}, frame_);
            row[i] = map_.load(map_.address(image_, channel, at), end - channel);
          }
#pragma unroll
          for (int i = 0; i < kSide; ++i) {
            if (i < panel.extent.x) visit(j, i, row[i].widened());
          }
        }
      });
    }
  }

  const PackMap<const T, false>& map_;
  int image_;
  Point frame_;
  bool is_linear_;
  Point origin_;
  bool is_active_;
  BoundingBox box_;
  int buffer_ = 0;
};

}  // namespace encoding_ops::kernels::interpolation::gpu
