// Finds the queries whose windows overlap a tile of the second map. That makes the second map's
// gradient a gather, with no atomics.
//
// Testing every query for every tile would be quadratic in the pixels. So the search culls by
// bounding boxes: first chunks of 1,024 query tiles, then single tiles. Only the queries of the
// remaining *candidate* tiles are tested one by one.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/correlation/gpu/local/tile.cuh"

namespace encoding_ops::kernels::correlation {

// For each tile of the first map, the bounding box of its queries' windows.
struct TileBounds {
  static constexpr int kChunkTiles = 4 * kThreads;  // tiles that a block tests at once

  TileGrid tiles;
  Box* boxes = nullptr;
  Box* chunk_boxes = nullptr;  // of each chunk; null with one chunk, or with split-K

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t chunks() const {
    return ceil_div(tiles.per_image(), kChunkTiles);
  }
};

// A warp for each tile.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    tile_bounds_kernel(const LocalInputs<T> inputs, const TileBounds bounds) {
  const int64_t number = int64_t{blockIdx.x} * kWarps + warp_index();
  const Tile tile = Tile::at(bounds.tiles, number);
  if (tile.image >= inputs.first.sizes[0]) return;
  const Box window = Query<T>(inputs, tile.image, tile.pixel(lane_index())).window_in_frame(inputs);
  const Box box = window.merged_over_warp(!window.is_empty());
  if (lane_index() == 0) bounds.boxes[number] = box;
}

// A block of one warp for each chunk.
static __global__ void chunk_bounds_kernel(const TileBounds bounds) {
  const int64_t tiles = bounds.tiles.per_image();
  const Box* const boxes = bounds.boxes + blockIdx.x / bounds.chunks() * tiles;
  const int64_t first = blockIdx.x % bounds.chunks() * TileBounds::kChunkTiles + lane_index();
  Box all = Box::none();
#pragma unroll 8
  for (int i = 0; i < TileBounds::kChunkTiles; i += kWarpSize)
    all = all.merged(boxes[min(first + i, tiles - 1)]);
  all = all.merged_over_warp(true);
  if (lane_index() == 0) bounds.chunk_boxes[blockIdx.x] = all;
}

// A block searches the query tiles split, split + splits, and so on. Prefix sums compact the hits,
// so the queries come in the same order every time and the gradient repeats bit for bit.
template <typename T>
class QuerySearch {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static constexpr int kTilesPerThread = TileBounds::kChunkTiles / kThreads;
  static constexpr int kQueueLength = 3 * kThreads;

 public:
  struct Storage {
    int queries[kQueueLength];
    uint16_t candidates[TileBounds::kChunkTiles];
    typename Scan::TempStorage scan;
  };
  static_assert(sizeof(Storage) <= GradientPlan<T>::kMaxStaticBytes);

  __device__ QuerySearch(const LocalInputs<T>& inputs, const TileBounds& bounds, const Tile& tile,
                         int split, int splits, Storage& storage)
      : inputs_(inputs),
        bounds_(bounds),
        tile_(tile),
        split_(split),
        splits_(splits),
        storage_(storage) {}

  // Puts the next queries into storage.queries, and returns their number, or 0 at the end. The
  // whole block must call it.
  __device__ __forceinline__ int next() {
    int count = 0;
    while (count + kThreads <= kQueueLength) {
      if (candidates_done_ < num_candidates_) {
        count += enqueue_queries(count);
      } else if (tile_number(chunk_start_ + TileBounds::kChunkTiles) < bounds_.tiles.per_image()) {
        cull_next_chunk();
      } else {
        break;
      }
      __syncthreads();
    }
    return count;
  }

 private:
  [[nodiscard]] __device__ int64_t tile_number(int index) const {
    return int64_t{index} * splits_ + split_;
  }

  // Advances to the next chunk whose bounding box overlaps the tile. Each lane tests one chunk.
  __device__ __forceinline__ void skip_culled_chunks() {
    const int chunks = static_cast<int>(bounds_.chunks());
    const Box* const boxes = bounds_.chunk_boxes + tile_.image * chunks;
    for (; chunk_start_ / TileBounds::kChunkTiles < chunks;
         chunk_start_ += kWarpSize * TileBounds::kChunkTiles) {
      const int chunk = chunk_start_ / TileBounds::kChunkTiles + lane_index();
      if (const unsigned hits = warp_ballot(chunk < chunks && boxes[chunk].overlaps(tile_.box()))) {
        chunk_start_ += (__ffs(hits) - 1) * TileBounds::kChunkTiles;
        return;
      }
    }
  }

  __device__ __forceinline__ void cull_next_chunk() {
    chunk_start_ += TileBounds::kChunkTiles;
    if (bounds_.chunk_boxes != nullptr) skip_culled_chunks();
    const int64_t tiles = bounds_.tiles.per_image();
    int is_candidate[kTilesPerThread];
#pragma unroll
    for (int i = 0; i < kTilesPerThread; ++i) {
      const int64_t number = tile_number(chunk_start_ + i * kThreads + threadIdx.x);
      const Box box = bounds_.boxes[tile_.image * tiles + min(number, tiles - 1)];
      is_candidate[i] = number < tiles && box.overlaps(tile_.box());
    }
    int offsets[kTilesPerThread];
    Scan(storage_.scan).ExclusiveSum(is_candidate, offsets, num_candidates_);
#pragma unroll
    for (int i = 0; i < kTilesPerThread; ++i) {
      if (is_candidate[i]) storage_.candidates[offsets[i]] = i * kThreads + threadIdx.x;
    }
    candidates_done_ = 0;
  }

  // Each warp tests the 32 queries of one candidate. Returns how many the block has appended.
  __device__ __forceinline__ int enqueue_queries(int first_offset) {
    const int index = candidates_done_ + warp_index();
    candidates_done_ += kWarps;
    int pixel = 0;
    int overlaps_tile = 0;
    if (index < num_candidates_) {
      const Tile candidate =
          Tile::at(bounds_.tiles, tile_number(chunk_start_ + storage_.candidates[index]));
      const Query<T> query(inputs_, tile_.image, candidate.pixel(lane_index()));
      overlaps_tile = query.window_in_frame(inputs_).overlaps(tile_.box());
      if (overlaps_tile) pixel = query.pixel.y * frame_of(inputs_.first).x + query.pixel.x;
    }
    int offset;
    int count;
    Scan(storage_.scan).ExclusiveSum(overlaps_tile, offset, count);
    if (overlaps_tile) storage_.queries[first_offset + offset] = pixel;
    return count;
  }

  const LocalInputs<T>& inputs_;
  const TileBounds& bounds_;
  const Tile& tile_;
  int split_;
  int splits_;
  Storage& storage_;
  int chunk_start_ = -TileBounds::kChunkTiles;  // candidates are numbered from it
  int num_candidates_ = 0;
  int candidates_done_ = 0;
};

}  // namespace encoding_ops::kernels::correlation
