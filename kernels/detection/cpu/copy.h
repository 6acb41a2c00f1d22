// Copies and converts between a (channel, pixel) matrix of a tensor and the same pixels of a window
// (window.h), which has `block` channels for each. A const tensor is read, and any other written.
#pragma once

#include "kernels/core/cpu/rows.h"

namespace encoding_ops::kernels::detection::cpu {

inline constexpr int kNarrowBlock = 4;

template <typename Vec, typename T, typename Value>
void copy_vector(T* tensor, Value* window) {
  if constexpr (std::is_const_v<T>) {
    Vec::load(tensor).store(window);
  } else {
    Vec::load(window).store(tensor);
  }
}

template <typename Vec, typename T, typename Value>
void copy_dense(T* tensor, Value* window, int64_t count) {
  for (int64_t i = 0; i < count; i += Vec::kLanes) {
    const int64_t first = std::min(i, count - Vec::kLanes);  // the last vector overlaps
    copy_vector<Vec>(tensor + first, window + first);
  }
}

// Transposes kChannels x kLanes values at a time in registers. The window has room for kChannels,
// even if the tensor has fewer.
template <typename Vec, int kChannels, typename T, typename Value>
void copy_transposed(Matrix<T> tensor, Value* window, int block, int channels, int64_t pixels) {
  const int64_t step = block == kChannels ? Vec::kLanes : block;
  for (int64_t next = 0; next < pixels; next += Vec::kLanes) {
    const int64_t pixel = std::min(next, pixels - Vec::kLanes);
    Value* const first = window + pixel * block;
    Vec tile[kChannels];
    if constexpr (std::is_const_v<T>) {
      unrolled<kChannels>(
          [&](int i) { tile[i] = i < channels ? Vec::load(tensor[i] + pixel) : Vec(0); });
      Vec::interleave(tile);
      unrolled<kChannels>([&](int i) { tile[i].store(first + i * step); });
    } else {
      unrolled<kChannels>([&](int i) { tile[i] = Vec::load(first + i * step); });
      Vec::deinterleave(tile);
      unrolled<kChannels>([&](int i) {
        if (i < channels) tile[i].store(tensor[i] + pixel);
      });
    }
  }
}

template <typename Vec, typename T, typename Value>
void copy(Matrix<T> tensor, Value* window, int block, int channels, int64_t pixels) {
  constexpr int kLanes = Vec::kLanes;
  const bool has_dense_pixels = tensor.row_stride == 1 || block == 1;
  if (has_dense_pixels && channels == block && tensor.column_stride == block &&
      pixels * block >= kLanes) {
    copy_dense<Vec>(tensor.data, window, pixels * block);
  } else if (has_dense_pixels && channels >= kLanes) {
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      copy_dense<Vec>(&tensor(0, pixel), window + pixel * block, channels);
    }
  } else if (tensor.column_stride != 1 || pixels < kLanes) {
    for (int c = 0; c < channels; ++c) {
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        copy_vector<Simd<Value, 1>>(&tensor(c, pixel), window + pixel * block + c);
      }
    }
  } else if (block == kNarrowBlock) {
    copy_transposed<Vec, kNarrowBlock>(tensor, window, block, channels, pixels);
  } else {
    for (int c = 0; c < channels; c += kLanes) {
      copy_transposed<Vec, kLanes>(tensor.from(c), window + c, block, channels - c, pixels);
    }
  }
}

}  // namespace encoding_ops::kernels::detection::cpu
