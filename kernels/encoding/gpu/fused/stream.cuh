// A block's run of tiles, and the ring of stages through which a warp streams its slices of them.
#pragma once

#include "kernels/encoding/gpu/fused/global_rows.cuh"

namespace encoding_ops::kernels::encoding {

template <typename Shape>
class TileStream {
  using T = Shape::Element;
  using Tile = SharedMatrix<T, Shape::kPitch>;

 public:
  __device__ TileStream(const Params<T>& params, const FusedPlan& plan, SharedAddress shared)
      : p_(params), plan_(plan), shared_(shared) {
    const Run run = plan.run(blockIdx.x);
    step_ = run.stride * Shape::kPositions;
    current_ = fetching_ = {
        .place = {run.image, run.first_tile * Shape::kPositions}, .left = run.count, .stage = 0};
  }

  [[nodiscard]] __device__ bool done() const { return current_.left == 0; }
  [[nodiscard]] __device__ const Place& place() const { return current_.place; }
  // After the last tile, an empty one.
  [[nodiscard]] __device__ Place next_to_fetch() const {
    return fetching_.left > 0 ? fetching_.place : Place{0, static_cast<int>(p_.sizes.positions)};
  }
  [[nodiscard]] __device__ Tile tile() const { return tile(current_); }
  __device__ void advance() { advance(current_); }

  __device__ __forceinline__ void fetch_next() {
    __syncwarp();  // other lanes may still be reading the stage
    if (fetching_.left > 0 && reads_x()) {
      GlobalRows<Shape, const T>(p_.x, fetching_.place).fetch(tile(fetching_));
    }
    advance(fetching_);
    cp_async_commit();
  }

  // Like work(nothing) and then fetch_next(), but work() frees the stage band by band, by calling
  // its argument. The copies then overlap its arithmetic.
  template <typename Work>
  __device__ __forceinline__ void fetch_next_during(const Work& work) {
    // It copies even an empty tile, since a branch would end the overlap.
    const GlobalRows<Shape, const T> rows(p_.x, next_to_fetch());
    work([&](int band) {
      __syncwarp();
      rows.fetch(tile(fetching_), band);
    });
    advance(fetching_);
    cp_async_commit();
  }

  // Fetches into the stages after the first, once.
  __device__ __forceinline__ void fill() {
#pragma unroll 1
    for (; filled_ < plan_.stages; ++filled_) fetch_next();
  }

  __device__ __forceinline__ void make_ready() const {
    static_assert(kMaxStages == 3);
    if (plan_.stages == 1) cp_async_wait<0>();
    if (plan_.stages == 2) cp_async_wait<1>();
    cp_async_wait<2>();
    __syncwarp();
    if (reads_x()) GlobalRows<Shape, const T>(p_.x, place()).align(tile());
  }

 private:
  __device__ bool reads_x() const { return Steps::of(p_, Shape::kTask).reads_x(); }

  struct Cursor {
    Place place;
    int left;
    int stage;
  };

  __device__ Tile tile(const Cursor& cursor) const {
    return {shared_ + Shape::kStages + cursor.stage * Shape::kStageBytes +
            warp_index() * Shape::kBytes};
  }

  __device__ void advance(Cursor& cursor) const {
    --cursor.left;
    if (++cursor.stage == plan_.stages) cursor.stage = 0;
    cursor.place.position += step_;
    if (cursor.place.position >= static_cast<int>(p_.sizes.positions))
      cursor.place = {cursor.place.image + 1, 0};
  }

  const Params<T>& p_;
  const FusedPlan& plan_;
  SharedAddress shared_;
  int step_;  // in positions
  int filled_ = 1;
  Cursor current_;
  Cursor fetching_;
};

}  // namespace encoding_ops::kernels::encoding
