// The multistage cp.async pipeline that brings a block's tiles of x into shared memory. Each warp
// copies and reads only its own slice of a stage, so the pipeline needs no block barrier.
#pragma once

#include "kernels/encoding/gpu/fused/global_tile.cuh"

namespace encoding_ops::kernels::encoding {

template <typename Traits>
class TilePipeline {
  using T = Traits::Element;
  using Tile = SharedMatrix<T, Traits::kPitch>;

 public:
  __device__ TilePipeline(const Params<T>& params, const FusedPlan& plan, SharedAddress shared)
      : p_(params), plan_(plan), shared_(shared) {}

  // Moves to the block's first tile.
  __device__ __forceinline__ void start() {
    const TileRange range = plan_.range(blockIdx.x);
    step_ = range.stride * Traits::kPositions;
    consumer_ = producer_ = {.coord = {range.image, range.first_tile * Traits::kPositions},
                             .remaining = range.count,
                             .stage = 0};
  }

  [[nodiscard]] __device__ bool done() const { return consumer_.remaining == 0; }
  [[nodiscard]] __device__ const TileCoord& coord() const { return consumer_.coord; }
  // Past the block's last tile this is an empty tile, which reads nothing.
  [[nodiscard]] __device__ TileCoord next_coord_to_fetch() const {
    return producer_.remaining > 0 ? producer_.coord
                                   : TileCoord{0, static_cast<int>(p_.sizes.positions)};
  }
  [[nodiscard]] __device__ Tile tile() const { return tile(consumer_); }
  __device__ void advance() { advance(consumer_); }

  // Starts copying the first tile, unless c is still in its stage. Either way it commits a group.
  __device__ __forceinline__ void fetch_first() {
    if (plan_.shared.staging_overlaps_first_stage) {
      prefetch_next();
      cp_async_commit();
    } else {
      fetch_next();
      filled_ = 1;
    }
  }

  // Starts copying the next tile into the oldest stage. It commits a group even if there is nothing
  // to copy, so that wait_for_tile() can count groups.
  __device__ __forceinline__ void fetch_next() {
    __syncwarp();  // other lanes may still be reading the stage
    if (producer_.remaining > 0 && reads_x()) {
      GlobalTile<Traits, const T>(p_.x, producer_.coord).fetch(tile(producer_));
    }
    advance(producer_);
    cp_async_commit();
  }

  // Overlaps fetch_next() with the last use of the stage. work(release) calls release(band) once it
  // has read a band (global_tile.cuh), and the copy into that band starts at once.
  template <typename Work>
  __device__ __forceinline__ void fetch_next_overlapped(const Work& work) {
    // It copies even an empty tile, since a branch would end the overlap.
    const GlobalTile<Traits, const T> source(p_.x, next_coord_to_fetch());
    work([&](int band) {
      __syncwarp();
      source.fetch(tile(producer_), band);
    });
    advance(producer_);
    cp_async_commit();
  }

  // Starts the copies into all stages that are still empty.
  __device__ __forceinline__ void fill() {
#pragma unroll 1
    for (; filled_ < plan_.shared.stages; ++filled_) fetch_next();
  }

  // Empties the stages of all warps, for other use. fill() then fetches their tiles again.
  __device__ __forceinline__ void flush() {
    cp_async_wait<0>();
    __syncthreads();
    producer_ = consumer_;
    filled_ = 0;
  }

  // Waits for the current tile, and aligns its rows.
  __device__ __forceinline__ void wait_for_tile() const {
    static_assert(kMaxStages == 3);
    if (plan_.shared.stages == 1) {
      // The next copy cannot start until this tile is done, so at least let it hit in L2.
      prefetch_next();
      cp_async_wait<0>();
    }
    if (plan_.shared.stages == 2) cp_async_wait<1>();
    cp_async_wait<2>();
    __syncwarp();
    if (reads_x()) GlobalTile<Traits, const T>(p_.x, coord()).align(tile());
  }

 private:
  __device__ bool reads_x() const { return Steps::of(p_, Traits::kTask).reads_x(); }

  __device__ __forceinline__ void prefetch_next() const {
    if (producer_.remaining > 0 && reads_x())
      GlobalTile<Traits, const T>(p_.x, producer_.coord).prefetch();
  }

  struct Cursor {
    TileCoord coord;
    int remaining;
    int stage;
  };

  __device__ Tile tile(const Cursor& cursor) const {
    return {shared_ + Traits::kStagesOffset + cursor.stage * Traits::kStageBytes +
            warp_index() * Traits::kBytes};
  }

  __device__ void advance(Cursor& cursor) const {
    --cursor.remaining;
    if (++cursor.stage == plan_.shared.stages) cursor.stage = 0;
    cursor.coord.position += step_;
    if (cursor.coord.position >= static_cast<int>(p_.sizes.positions))
      cursor.coord = {cursor.coord.image + 1, 0};
  }

  const Params<T>& p_;
  const FusedPlan& plan_;
  SharedAddress shared_;
  int step_;  // in positions
  int filled_ = 0;
  Cursor consumer_;  // the tile to compute on
  Cursor producer_;  // the tile to fetch next
};

}  // namespace encoding_ops::kernels::encoding
