// Moves one warp's slice of a tile (plan.h) between global and shared memory.
#pragma once

#include "kernels/core/gpu/fragment.cuh"
#include "kernels/encoding/gpu/fused/plan.h"

namespace encoding_ops::kernels::encoding {

// Where a tile starts.
struct Place {
  int image;
  int position;
};

// The 16 bytes that start `shift` bytes into `first` and go on in `second`.
__device__ __forceinline__ uint4 shifted(uint4 first, uint4 second, int shift) {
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
class GlobalRows {
  using T = Layout::Element;
  using Tile = SharedMatrix<T, Layout::kPitch>;
  static constexpr int kChunks = Layout::kColumns * sizeof(T) / 16;  // of 16 bytes, in a row
  static constexpr int kBands = Layout::kRows / Fragment::kSide;
  static constexpr int kRowsAtOnce = kWarpSize / kChunks;
  // A lane's rows are then a multiple of 16 bytes apart, and so misaligned alike.
  static constexpr bool kShiftRepeats = kRowsAtOnce * sizeof(T) % 16 == 0;
  static_assert(kShiftRepeats || !Layout::kPlanar);

 public:
  __device__ GlobalRows(const View<Element, 3>& tensor, const Place& place) {
    const int feature = warp_index() * Layout::kSlice;
    const int features = clamp(static_cast<int>(tensor.sizes[2]) - feature, 0, Layout::kSlice);
    const int positions =
        min(static_cast<int>(tensor.sizes[1]) - place.position, Layout::kPositions);
    pitch_ = static_cast<int>(tensor.sizes[Layout::kPlanar ? 1 : 2]);
    start_ =
        tensor.data + place.image * tensor.strides[0] +
        (Layout::kPlanar ? feature * pitch_ + place.position : place.position * pitch_ + feature);
    rows_ = Layout::kPlanar ? features : positions;
    columns_ = Layout::kPlanar ? positions : features;
    aligned_ = is_aligned(tensor.data) && pitch_ * sizeof(T) % 16 == 0;
  }

  // Starts copying the aligned chunks that hold the rows. What lies beyond the tensor becomes 0.
  __device__ __forceinline__ void fetch(const Tile& tile) const {
    if (aligned_) return fetch_aligned(tile);
    if constexpr (kShiftRepeats) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) fetch(tile, band);
    } else {
#pragma unroll 1
      for (int index = lane_index(); index < Layout::kRows * (kChunks + 1); index += kWarpSize) {
        const int row = index / (kChunks + 1);
        const int chunk = index % (kChunks + 1);
        copy(tile, row, chunk, chunk_of(start_ + row * pitch_, chunk));
      }
    }
  }

  // The same for one *band*, a row of squares, if kShiftRepeats. Take them in order.
  __device__ __forceinline__ void fetch(const Tile& tile, int band) const {
    const int lane = lane_index();
    const int chunk = lane % kChunks;
    const Chunk first = chunk_of(start_ + lane / kChunks * pitch_, chunk);
#pragma unroll
    for (int down = band * Fragment::kSide; down < (band + 1) * Fragment::kSide;
         down += kRowsAtOnce) {
      copy(tile, down + lane / kChunks, chunk,
           {first.start + down * sizeof(T) * pitch_, first.bytes});
    }
    if (aligned_ || band < kBands - 1) return;
    for (int row = lane; row < Layout::kRows; row += kWarpSize) {
      copy(tile, row, kChunks, chunk_of(start_ + row * pitch_, kChunks));
    }
  }

  // Once they have arrived, moves each row to the start of its line.
  __device__ __forceinline__ void align(const Tile& tile) const {
    if (aligned_) return;
#pragma unroll
    for (int first = 0; first < Layout::kRows; first += kWarpSize) {
      const int row = first + lane_index();
      if (row >= Layout::kRows) break;
      const int shift = misalignment(start_ + row * pitch_);
      uint4 chunks[kChunks + 1];
#pragma unroll
      for (int i = 0; i <= kChunks; ++i) chunks[i] = load_shared(tile.address(row, 0) + 16 * i);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        store_shared(tile.address(row, 0) + 16 * i, shifted(chunks[i], chunks[i + 1], shift));
      }
    }
    __syncwarp();
  }

  [[nodiscard]] __device__ bool aligned() const { return aligned_; }

  // Stores one band. A Piece is an element, or a uint4 if aligned().
  template <typename Piece>
  __device__ __forceinline__ void store(const Tile& tile, int band) const {
    constexpr int kWidth = sizeof(Piece) / sizeof(T);
    constexpr int kPieces = Layout::kColumns / kWidth;  // in a row
    constexpr int kRowLanes = kPieces < kWarpSize ? kPieces : kWarpSize;
    constexpr int kRowStep = kWarpSize / kRowLanes;
    const int first_row = band * Fragment::kSide + lane_index() / kRowLanes;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kPieces; first += kRowLanes) {
      const int column = (first + lane_index() % kRowLanes) * kWidth;
      const int rows = column < columns_ ? rows_ - first_row : 0;
      T* to = start_ + first_row * pitch_ + column;
#pragma unroll 4  // more would spill registers
      for (int row = 0; row < Fragment::kSide; row += kRowStep, to += kRowStep * pitch_) {
        const auto piece = load_shared<Piece>(tile.address(first_row + row, column));
        if (row >= rows) continue;
        if constexpr (kWidth == 1) {
          *to = piece;
        } else {
          store_vector(to, piece, /*evict_first=*/false);
        }
      }
    }
  }

 private:
  struct Chunk {
    const char* start;
    int bytes;  // up to the row's end
  };

  // Each chunk is then whole or absent, which takes a fraction of the instructions.
  __device__ __forceinline__ void fetch_aligned(const Tile& tile) const {
    const int first_row = lane_index() / kChunks;
    const int column = lane_index() % kChunks * (16 / sizeof(T));
    const int rows = column < columns_ ? rows_ - first_row : 0;
    const Element* from = start_ + first_row * pitch_ + column;
#pragma unroll
    for (int row = 0; row < Layout::kRows; row += kRowsAtOnce, from += kRowsAtOnce * pitch_) {
      cp_async_zfill(tile.address(first_row + row, column), from, row < rows ? 16 : 0);
    }
  }

  __device__ Chunk chunk_of(const Element* row_start, int index) const {
    const int offset = 16 * index - misalignment(row_start);
    const int row_bytes = columns_ * sizeof(T);
    return {reinterpret_cast<const char*>(row_start) + offset,
            columns_ > 0 ? clamp(row_bytes - offset, 0, 16) : 0};
  }

  __device__ void copy(const Tile& tile, int row, int chunk, const Chunk& from) const {
    cp_async_zfill(tile.address(row, 0) + 16 * chunk, from.start, row < rows_ ? from.bytes : 0);
  }

  Element* start_;
  int64_t pitch_;
  int rows_;  // that exist
  int columns_;
  bool aligned_;
};

}  // namespace encoding_ops::kernels::encoding
