// The pooling kernels give each thread a piece: 16 bytes' worth of one pixel's channels. All
// channels share a bin's geometry, so neighbouring threads take neighbouring pieces.
#pragma once

#include "kernels/core/lanes.cuh"
#include "kernels/core/launch.cuh"
#include "kernels/core/memory_access.cuh"
#include "kernels/core/warp.cuh"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

template <typename T>
inline constexpr int kPieceChannels = sizeof(uint4) / sizeof(T);

template <typename T>
ENCODING_HOST_DEVICE int piece_count(const View<T, 4>& tensor) {
  return static_cast<int>(ceil_div(tensor.sizes[1], kPieceChannels<T>));
}

// Whether each piece is one aligned access.
template <typename T>
bool is_packed(const View<T, 4>& tensor) {
  const auto keeps_alignment = [&](int dim) {
    return tensor.sizes[dim] == 1 || tensor.strides[dim] % kPieceChannels<T> == 0;
  };
  return tensor.strides[1] == 1 && tensor.sizes[1] % kPieceChannels<T> == 0 &&
         is_aligned(tensor.data) && keeps_alignment(0) && keeps_alignment(2) && keeps_alignment(3);
}

// The argmax that goes with a piece of T.
template <typename T>
struct alignas(sizeof(T) == 8 ? 8 : 16) PieceOfIndices {
  int32_t at[kPieceChannels<T>];
};

// Channels that the tensor does not have read as zero.
template <typename T>
__device__ __forceinline__ uint4 read_strided_piece(const T* first, int64_t stride, int channels) {
  T values[kPieceChannels<T>];
#pragma unroll
  for (int i = 0; i < kPieceChannels<T>; ++i) {
    values[i] = load_or_zero(i < channels, first);
    first += stride;
    asm("" : "+l"(first));  // or each multiple of the stride gets registers of its own
  }
  uint4 bits;
  memcpy(&bits, values, sizeof(bits));
  return bits;
}

template <typename T>
struct SourceMap {
  View<const T, 4> view;
  bool packed = false;
};

// One piece of every pixel of an image.
template <typename T>
class PiecePlane {
 public:
  __device__ PiecePlane(const SourceMap<T>& map, int image, int piece)
      : data_(&map.view(image, piece * kPieceChannels<T>, 0, 0)),
        channel_stride_(map.view.strides[1]),
        row_stride_(map.view.strides[2]),
        column_stride_(map.view.strides[3]),
        channels_(static_cast<int>(map.view.sizes[1]) - piece * kPieceChannels<T>),
        packed_(map.packed) {}

  [[nodiscard]] __device__ int64_t offset(int y, int x) const {
    return y * row_stride_ + x * column_stride_;
  }

  // Four at a time, so that their latencies overlap.
  __device__ __forceinline__ void read(const int64_t (&offsets)[4], uint4 (&pieces)[4]) const {
    if (packed_) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pieces[i] = __ldg(reinterpret_cast<const uint4*>(data_ + offsets[i]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pieces[i] = read_strided_piece(data_ + offsets[i], channel_stride_, channels_);
      }
    }
  }

  // In row-major order.
  template <typename Real>
  __device__ __forceinline__ void read(const Taps<Real>& y, const Taps<Real>& x,
                                       uint4 (&pieces)[4]) const {
    read({offset(y.pixel[0], x.pixel[0]), offset(y.pixel[0], x.pixel[1]),
          offset(y.pixel[1], x.pixel[0]), offset(y.pixel[1], x.pixel[1])},
         pieces);
  }

  template <typename Real>
  __device__ __forceinline__ void add_blend(Lanes<T>& sum, const Taps<Real>& y,
                                            const Taps<Real>& x) const {
    uint4 pieces[4];
    read(y, x, pieces);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum = multiply_add(Lanes<T>::unpack(pieces[i]), y.weight[i / 2] * x.weight[i % 2], sum);
    }
  }

 private:
  const T* data_;
  int64_t channel_stride_;
  int64_t row_stride_;
  int64_t column_stride_;
  int channels_;
  bool packed_;
};

}  // namespace encoding_ops::kernels::detection
