// Finds the *visitors* of a tile of the second map: the first map's pixels whose windows touch it.
// That makes the second map's gradient a gather, in which nothing is added atomically.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/correlation/gpu/local/tile.cuh"

namespace encoding_ops::kernels::correlation {

// For each tile of the first map, a box around what its members see.
struct Survey {
  static constexpr int kBatch = 4 * kThreads;  // tiles that a block tests at once

  TileGrid tiles;
  Box* boxes = nullptr;
  Box* batch_boxes = nullptr;  // around those of each batch, if there are several

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t batches() const {
    return ceil_div(tiles.per_image(), kBatch);
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    survey_kernel(const LocalInputs<T> inputs, const Survey survey) {
  const int64_t number = int64_t{blockIdx.x} * kWarps + warp_index();
  const Tile tile = Tile::at(survey.tiles, number);
  if (tile.image >= inputs.first.sizes[0]) return;
  const Box window = Looker<T>(inputs, tile.image, tile.member(lane_index())).sees(inputs);
  const Box box = window.merged_over_warp(!window.is_empty());
  if (lane_index() == 0) survey.boxes[number] = box;
}

// A block of one warp for each batch.
static __global__ void merge_batches_kernel(const Survey survey) {
  const int64_t tiles = survey.tiles.per_image();
  const Box* const boxes = survey.boxes + blockIdx.x / survey.batches() * tiles;
  const int64_t first = blockIdx.x % survey.batches() * Survey::kBatch + lane_index();
  Box all = Box::none();
#pragma unroll 8
  for (int i = 0; i < Survey::kBatch; i += kWarpSize)
    all = all.merged(boxes[min(first + i, tiles - 1)]);
  all = all.merged_over_warp(true);
  if (lane_index() == 0) survey.batch_boxes[blockIdx.x] = all;
}

// Of the first map's tiles, it looks at number `share` and every `shares`-th after it. The visitors
// come in the same order every time.
template <typename T>
class VisitorSearch {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static constexpr int kTilesPerThread = Survey::kBatch / kThreads;
  static constexpr int kQueueLength = 3 * kThreads;

 public:
  struct Storage {
    int visitors[kQueueLength];
    uint16_t near_tiles[Survey::kBatch];
    typename Scan::TempStorage scan;
  };
  static_assert(sizeof(Storage) <= SumsPlan<T>::kMostStaticBytes);

  __device__ VisitorSearch(const LocalInputs<T>& inputs, const Survey& survey, const Tile& tile,
                           int share, int shares, Storage& storage)
      : inputs_(inputs),
        survey_(survey),
        tile_(tile),
        share_(share),
        shares_(shares),
        storage_(storage) {}

  // Puts the next visitors into the storage, and returns their number, or 0 at the end. The whole
  // block calls it.
  __device__ __forceinline__ int next() {
    int count = 0;
    while (count + kThreads <= kQueueLength) {
      if (near_done_ < near_count_) {
        count += queue_members(count);
      } else if (tile_number(surveyed_ + Survey::kBatch) < survey_.tiles.per_image()) {
        find_near_tiles();
      } else {
        break;
      }
      __syncthreads();
    }
    return count;
  }

 private:
  [[nodiscard]] __device__ int64_t tile_number(int candidate) const {
    return int64_t{candidate} * shares_ + share_;
  }

  // Or the search would grow with the square of the pixels.
  __device__ __forceinline__ void skip_far_batches() {
    const int batches = static_cast<int>(survey_.batches());
    const Box* const boxes = survey_.batch_boxes + tile_.image * batches;
    for (; surveyed_ / Survey::kBatch < batches; surveyed_ += kWarpSize * Survey::kBatch) {
      const int batch = surveyed_ / Survey::kBatch + lane_index();
      if (const unsigned near =
              warp_ballot(batch < batches && boxes[batch].overlaps(tile_.box()))) {
        surveyed_ += (__ffs(near) - 1) * Survey::kBatch;
        return;
      }
    }
  }

  __device__ __forceinline__ void find_near_tiles() {
    surveyed_ += Survey::kBatch;
    if (survey_.batch_boxes != nullptr) skip_far_batches();
    const int64_t tiles = survey_.tiles.per_image();
    int is_near[kTilesPerThread];
#pragma unroll
    for (int i = 0; i < kTilesPerThread; ++i) {
      const int64_t number = tile_number(surveyed_ + i * kThreads + threadIdx.x);
      const Box box = survey_.boxes[tile_.image * tiles + min(number, tiles - 1)];
      is_near[i] = number < tiles && box.overlaps(tile_.box());
    }
    int places[kTilesPerThread];
    Scan(storage_.scan).ExclusiveSum(is_near, places, near_count_);
#pragma unroll
    for (int i = 0; i < kTilesPerThread; ++i) {
      if (is_near[i]) storage_.near_tiles[places[i]] = i * kThreads + threadIdx.x;
    }
    near_done_ = 0;
  }

  // Each warp takes a near tile.
  __device__ __forceinline__ int queue_members(int first_place) {
    const int index = near_done_ + warp_index();
    near_done_ += kWarps;
    int pixel = 0;
    int visits = 0;
    if (index < near_count_) {
      const Tile near =
          Tile::at(survey_.tiles, tile_number(surveyed_ + storage_.near_tiles[index]));
      const Looker<T> looker(inputs_, tile_.image, near.member(lane_index()));
      visits = looker.sees(inputs_).overlaps(tile_.box());
      if (visits) pixel = looker.pixel.y * frame_of(inputs_.first).x + looker.pixel.x;
    }
    int place;
    int count;
    Scan(storage_.scan).ExclusiveSum(visits, place, count);
    if (visits) storage_.visitors[first_place + place] = pixel;
    return count;
  }

  const LocalInputs<T>& inputs_;
  const Survey& survey_;
  const Tile& tile_;
  int share_;
  int shares_;
  Storage& storage_;
  int surveyed_ = -Survey::kBatch;  // the candidate that near_tiles count from
  int near_count_ = 0;
  int near_done_ = 0;
};

}  // namespace encoding_ops::kernels::correlation
