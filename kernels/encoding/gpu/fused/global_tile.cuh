// Copies one warp's slice of a tile between global and shared memory. cp.async needs 16-byte
// alignment, so an unaligned row is copied as the aligned vectors that cover it, and is then
// shifted into place in shared memory. That may take one extra vector, which the padding holds.
//
// A *band* is 16 rows, the height of a fragment.
#pragma once

#include "kernels/core/gpu/fragment.cuh"
#include "kernels/encoding/gpu/fused/plan.h"

namespace encoding_ops::kernels::encoding {

// Where a tile starts.
struct TileCoord {
  int image;
  int position;
};

// The 16 bytes that start `shift` bytes into `first` and continue in `second`.
__device__ __forceinline__ uint4 funnel_shift(uint4 first, uint4 second, int shift) {
  uint32_t words[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * shift);
  return {words[0], words[1], words[2], words[3]};
}

// The rows of a dense (B, N, D) tensor that a SliceLayout covers.
template <typename Layout, typename Element>
class GlobalTile {
  using T = Layout::Element;
  using Tile = SharedMatrix<T, Layout::kPitch>;
  static constexpr int kRowVectors = Layout::kColumns * sizeof(T) / 16;
  static constexpr int kBands = Layout::kRows / Fragment::kSide;
  static constexpr int kRowsPerPass = kWarpSize / kRowVectors;
  // Whether a lane's rows are a multiple of 16 bytes apart, and so have the same misalignment.
  static constexpr bool kShiftRepeats = kRowsPerPass * sizeof(T) % 16 == 0;
  static_assert(kShiftRepeats || !Layout::kNchw);

 public:
  __device__ GlobalTile(const View<Element, 3>& tensor, const TileCoord& coord) {
    const int feature = warp_index() * Layout::kSlice;
    const int features = clamp(static_cast<int>(tensor.sizes[2]) - feature, 0, Layout::kSlice);
    const int positions =
        min(static_cast<int>(tensor.sizes[1]) - coord.position, Layout::kPositions);
    pitch_ = static_cast<int>(tensor.sizes[Layout::kNchw ? 1 : 2]);
    start_ =
        tensor.data + coord.image * tensor.strides[0] +
        (Layout::kNchw ? feature * pitch_ + coord.position : coord.position * pitch_ + feature);
    rows_ = Layout::kNchw ? features : positions;
    columns_ = Layout::kNchw ? positions : features;
    aligned_ = is_aligned(tensor.data) && pitch_ * sizeof(T) % 16 == 0;
  }

  // Starts copying the aligned vectors that cover the rows. Anything out of bounds is zero-filled.
  __device__ __forceinline__ void fetch(const Tile& tile) const {
    if (aligned_) return fetch_aligned(tile);
    if constexpr (kShiftRepeats) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) fetch(tile, band);
    } else {
#pragma unroll 1
      for (int index = lane_index(); index < Layout::kRows * (kRowVectors + 1);
           index += kWarpSize) {
        const int row = index / (kRowVectors + 1);
        const int vector = index % (kRowVectors + 1);
        copy(tile, row, vector, source_of(start_ + row * pitch_, vector));
      }
    }
  }

  // The same for one band. It needs kShiftRepeats, and the bands must be fetched in order: the last
  // one also copies the extra vector of every row.
  __device__ __forceinline__ void fetch(const Tile& tile, int band) const {
    const int lane = lane_index();
    const int vector = lane % kRowVectors;
    const Source first = source_of(start_ + lane / kRowVectors * pitch_, vector);
#pragma unroll
    for (int row_offset = band * Fragment::kSide; row_offset < (band + 1) * Fragment::kSide;
         row_offset += kRowsPerPass) {
      copy(tile, row_offset + lane / kRowVectors, vector,
           {first.start + row_offset * sizeof(T) * pitch_, first.bytes});
    }
    if (aligned_ || band < kBands - 1) return;
    for (int row = lane; row < Layout::kRows; row += kWarpSize) {
      copy(tile, row, kRowVectors, source_of(start_ + row * pitch_, kRowVectors));
    }
  }

  // Prefetches the rows into L2, by the two ends of each 64-byte segment.
  __device__ __forceinline__ void prefetch() const {
    constexpr int kSegment = 64 / sizeof(T);
    constexpr int kRowSegments = ceil_div(Layout::kColumns, kSegment);
#pragma unroll 1
    for (int index = lane_index(); index < rows_ * kRowSegments; index += kWarpSize) {
      const int column = index % kRowSegments * kSegment;
      if (column >= columns_) break;
      const Element* const row = start_ + index / kRowSegments * pitch_;
      prefetch_to_l2(row + column);
      prefetch_to_l2(row + min(column + kSegment, columns_) - 1);
    }
  }

  // Once the copy has arrived, shifts each unaligned row to the start of its row in shared memory.
  __device__ __forceinline__ void align(const Tile& tile) const {
    if (aligned_) return;
#pragma unroll
    for (int first = 0; first < Layout::kRows; first += kWarpSize) {
      const int row = first + lane_index();
      if (row >= Layout::kRows) break;
      const int shift = misalignment(start_ + row * pitch_);
      uint4 vectors[kRowVectors + 1];
#pragma unroll
      for (int i = 0; i <= kRowVectors; ++i)
        vectors[i] = load_shared(tile.address(row, 0) + 16 * i);
#pragma unroll
      for (int i = 0; i < kRowVectors; ++i) {
        store_shared(tile.address(row, 0) + 16 * i,
                     funnel_shift(vectors[i], vectors[i + 1], shift));
      }
    }
    __syncwarp();
  }

  [[nodiscard]] __device__ bool aligned() const { return aligned_; }

  // Stores one band, coalesced. An Access is one element, or a uint4 if aligned().
  template <typename Access>
  __device__ __forceinline__ void store(const Tile& tile, int band) const {
    constexpr int kVecSize = sizeof(Access) / sizeof(T);
    constexpr int kAccesses = Layout::kColumns / kVecSize;  // in a row
    constexpr int kRowLanes = kAccesses < kWarpSize ? kAccesses : kWarpSize;
    constexpr int kRowStep = kWarpSize / kRowLanes;
    const int first_row = band * Fragment::kSide + lane_index() / kRowLanes;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kAccesses; first += kRowLanes) {
      const int column = (first + lane_index() % kRowLanes) * kVecSize;
      const int rows = column < columns_ ? rows_ - first_row : 0;
      T* to = start_ + first_row * pitch_ + column;
#pragma unroll 4  // more would spill registers
      for (int row = 0; row < Fragment::kSide; row += kRowStep, to += kRowStep * pitch_) {
        const auto value = load_shared<Access>(tile.address(first_row + row, column));
        if (row >= rows) continue;
        if constexpr (kVecSize == 1) {
          *to = value;
        } else {
          store_vector(to, value, /*evict_first=*/false);
        }
      }
    }
  }

 private:
  struct Source {
    const char* start;
    int bytes;  // up to the row's end
  };

  // With aligned rows each vector is either whole or absent, which takes far fewer instructions.
  __device__ __forceinline__ void fetch_aligned(const Tile& tile) const {
    const int first_row = lane_index() / kRowVectors;
    const int column = lane_index() % kRowVectors * (16 / sizeof(T));
    const int rows = column < columns_ ? rows_ - first_row : 0;
    const Element* from = start_ + first_row * pitch_ + column;
#pragma unroll
    for (int row = 0; row < Layout::kRows; row += kRowsPerPass, from += kRowsPerPass * pitch_) {
      cp_async_zfill(tile.address(first_row + row, column), from, row < rows ? 16 : 0);
    }
  }

  __device__ Source source_of(const Element* row_start, int index) const {
    const int offset = 16 * index - misalignment(row_start);
    const int row_bytes = columns_ * sizeof(T);
    return {reinterpret_cast<const char*>(row_start) + offset,
            columns_ > 0 ? clamp(row_bytes - offset, 0, 16) : 0};
  }

  __device__ void copy(const Tile& tile, int row, int vector, const Source& from) const {
    cp_async_zfill(tile.address(row, 0) + 16 * vector, from.start, row < rows_ ? from.bytes : 0);
  }

  Element* start_;
  int64_t pitch_;
  int rows_;  // in bounds
  int columns_;
  bool aligned_;
};

}  // namespace encoding_ops::kernels::encoding
