// How the kernels read a feature map: with 16-byte loads if it is vectorized NHWC, and otherwise
// one element at a time through its strides.
#pragma once

#include "kernels/core/gpu/strided_vectors.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/core/gpu/transpose.cuh"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

template <typename T>
struct InputMap {
  View<const T, 4> view;
  bool vectorized = false;  // vectorized NHWC, with offsets in an image that fit in 32 bits
};

// `is_nhwc` says that each pixel is made of whole, aligned vectors, whose padding is zeros.
template <typename T>
InputMap<T> input_in_place(const View<const T, 4>& map, bool is_nhwc) {
  const int64_t last = (map.sizes[2] - 1) * map.strides[2] + (map.sizes[3] - 1) * map.strides[3];
  return {map, is_nhwc && last / kVectorChannels<T> <= UINT32_MAX};
}

// Whether the map is vectorized NHWC, or transposing it pays. Transposing a pixel costs about as
// much as eight strided reads of it, and with few channels strided reads cost little.
template <typename T>
bool will_be_vectorized(const View<const T, 4>& map, double reads_per_pixel) {
  return is_vectorized_nhwc(map) || (reads_per_pixel >= 8 && map.sizes[1] >= 16);
}

template <typename T>
InputMap<T> prepare_input(const CudaContext& context, const View<const T, 4>& map,
                          double reads_per_pixel) {
  const bool vectorized = will_be_vectorized(map, reads_per_pixel);
  const bool transposes = vectorized && !is_vectorized_nhwc(map);
  return input_in_place(transposes ? dense_nhwc(context, map) : map, vectorized);
}

// Loads one vector of channels, always the same, from any pixel of an image.
template <typename T, bool kVectorized>
class VectorLoader {
  static constexpr int kOffsetUnit = kVectorized ? kVectorChannels<T> : 1;

 public:
  using Offset = std::conditional_t<kVectorized, uint32_t, int64_t>;

  static constexpr bool kIsVectorized = kVectorized;

  // Starts at channel 0.
  __device__ VectorLoader(const View<const T, 4>& map, int image)
      : data_(&map(image, 0, 0, 0)),
        channel_stride_(kVectorized ? 1 : map.strides[1]),
        row_stride_(static_cast<uint64_t>(map.strides[2]) / kOffsetUnit),
        column_stride_(static_cast<uint64_t>(map.strides[3]) / kOffsetUnit),
        channels_(static_cast<int>(map.sizes[1])) {}

  [[nodiscard]] __device__ VectorLoader advanced(int vectors) const {
    VectorLoader result = *this;
    result.data_ += vectors * kVectorChannels<T> * channel_stride_;
    result.channels_ -= vectors * kVectorChannels<T>;
    return result;
  }

  [[nodiscard]] __device__ Offset offset(int y, int x) const {
    return y * row_stride_ + x * column_stride_;
  }

  [[nodiscard]] __device__ __forceinline__ uint4 load(Offset offset) const {
    if constexpr (kVectorized) {
      return __ldg(reinterpret_cast<const uint4*>(data_) + offset);
    } else {
      return load_strided_vector(data_ + offset, channel_stride_, channels_);
    }
  }

  // The four taps of a bilinear sample, in row-major order.
  template <typename Real>
  __device__ __forceinline__ void load(const Taps<Real>& y, const Taps<Real>& x,
                                       uint4 (&vectors)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) vectors[i] = load(offset(y.pixel[i / 2], x.pixel[i % 2]));
  }

  template <typename Real>
  __device__ __forceinline__ void add_bilinear(ThreadVector<T>& sum, const Taps<Real>& y,
                                               const Taps<Real>& x) const {
    uint4 vectors[4];
    load(y, x, vectors);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum =
          multiply_add(ThreadVector<T>::unpack(vectors[i]), y.weight[i / 2] * x.weight[i % 2], sum);
    }
  }

 private:
  const T* data_;
  int64_t channel_stride_;
  Offset row_stride_;
  Offset column_stride_;
  int channels_;
};

// Calls use(a VectorLoader at channel 0). Put loops inside `use`: each kind of loader then gets its
// own loop, and the two do not hold registers at the same time.
template <typename T, typename Use>
__device__ __forceinline__ void with_loader(const InputMap<T>& map, int image, const Use& use) {
  if (map.vectorized) {
    use(VectorLoader<T, true>(map.view, image));
  } else {
    use(VectorLoader<T, false>(map.view, image));
  }
}

}  // namespace encoding_ops::kernels::detection
