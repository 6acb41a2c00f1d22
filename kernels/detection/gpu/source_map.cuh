// How the kernels read a map: in whole pieces if it is packed, and otherwise through its strides.
#pragma once

#include "kernels/core/gpu/strided_vectors.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/gpu/transpose.cuh"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

template <typename T>
struct SourceMap {
  View<const T, 4> view;
  bool packed = false;  // and an image spans fewer than 2^32 pieces
};

// Copying a pixel costs about as much as eight strided reads, so a map is packed only if it is read
// more often. With few channels, strides cost little.
template <typename T>
SourceMap<T> source_map(const CudaContext& context, View<const T, 4> map, double reads_per_pixel) {
  if (!is_vectorized_nhwc(map)) {
    if (reads_per_pixel < 8 || map.sizes[1] < 16) return {map, false};
    map = dense_nhwc(context, map);
  }
  const int64_t last = (map.sizes[2] - 1) * map.strides[2] + (map.sizes[3] - 1) * map.strides[3];
  return {map, last / kVectorChannels<T> <= UINT32_MAX};
}

// One piece of every pixel of an image.
template <typename T, bool kPacked>
class PiecePlane {
  static constexpr int kUnit = kPacked ? kVectorChannels<T> : 1;

 public:
  using Offset = std::conditional_t<kPacked, uint32_t, int64_t>;

  static constexpr bool kIsPacked = kPacked;

  // The first piece.
  __device__ PiecePlane(const View<const T, 4>& map, int image)
      : data_(&map(image, 0, 0, 0)),
        channel_stride_(kPacked ? 1 : map.strides[1]),
        row_stride_(static_cast<uint64_t>(map.strides[2]) / kUnit),
        column_stride_(static_cast<uint64_t>(map.strides[3]) / kUnit),
        channels_(static_cast<int>(map.sizes[1])) {}

  [[nodiscard]] __device__ PiecePlane after(int pieces) const {
    PiecePlane later = *this;
    later.data_ += pieces * kVectorChannels<T> * channel_stride_;
    later.channels_ -= pieces * kVectorChannels<T>;
    return later;
  }

  [[nodiscard]] __device__ Offset offset(int y, int x) const {
    return y * row_stride_ + x * column_stride_;
  }

  [[nodiscard]] __device__ __forceinline__ uint4 read(Offset offset) const {
    if constexpr (kPacked) {
      return __ldg(reinterpret_cast<const uint4*>(data_) + offset);
    } else {
      return load_strided_vector(data_ + offset, channel_stride_, channels_);
    }
  }

  // In row-major order.
  template <typename Real>
  __device__ __forceinline__ void read(const Taps<Real>& y, const Taps<Real>& x,
                                       uint4 (&pieces)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) pieces[i] = read(offset(y.pixel[i / 2], x.pixel[i % 2]));
  }

  template <typename Real>
  __device__ __forceinline__ void add_blend(ThreadVector<T>& sum, const Taps<Real>& y,
                                            const Taps<Real>& x) const {
    uint4 pieces[4];
    read(y, x, pieces);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum =
          multiply_add(ThreadVector<T>::unpack(pieces[i]), y.weight[i / 2] * x.weight[i % 2], sum);
    }
  }

 private:
  const T* data_;
  int64_t channel_stride_;
  Offset row_stride_;
  Offset column_stride_;
  int channels_;
};

// Calls use(the first PiecePlane). With loops inside `use`, each kind of plane gets its own
// registers.
template <typename T, typename Use>
__device__ __forceinline__ void with_plane(const SourceMap<T>& map, int image, const Use& use) {
  if (map.packed) {
    use(PiecePlane<T, true>(map.view, image));
  } else {
    use(PiecePlane<T, false>(map.view, image));
  }
}

}  // namespace encoding_ops::kernels::detection
