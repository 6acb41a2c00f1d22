// The cost volume of `correlation` and `flownet_correlation`.
//
// The plain *volume* is the result for kernel 1, stride 1 and no padding:
//
//   volume[u, v, y, x] = sum over c of first[c, y, x] * second[c, y + dy(u), x + dx(v)]
//
// Each (u, v) is an *entry* of the patch, and dy and dx are Axis::displacement(). Any other result
// is a scaled box sum of the volume.
#pragma once

#include <cstdint>

#include "kernels/core/context.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::correlation {

// The settings along y or x. All are at most kMaxSide, and so is the dilated patch's extent.
struct Axis {
  int64_t size = 0;  // of the inputs
  int64_t outputs = 0;
  int64_t kernel = 1;
  int64_t patch = 1;
  int64_t stride = 1;
  int64_t padding = 0;  // negative crops
  int64_t dilation = 1;
  int64_t patch_dilation = 1;

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t displacement(int64_t index) const {
    return index * patch_dilation - patch_dilation * (patch - 1) / 2;
  }
  // The pixel under one tap of an output's kernel. It may be outside the frame.
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t pixel(int64_t output, int64_t tap) const {
    return output * stride - padding + tap * dilation;
  }
  [[nodiscard]] bool is_plain_volume() const {
    return kernel == 1 && stride == 1 && padding == 0 && outputs == size;
  }
};

struct Geometry {
  Axis y;
  Axis x;
  double scale = 1;

  [[nodiscard]] bool is_plain_volume() const { return y.is_plain_volume() && x.is_plain_volume(); }
};

// (B, C, H, W) with fewer than 2^31 pixels, which are evenly spaced: pixel y * W + x is that many
// times strides[3] from the first.
template <typename T>
using FeatureMap = View<const T, 4>;

// In both structs, no tensor is empty and the results are contiguous.
template <typename T>
struct ForwardParams {
  Geometry geometry;
  FeatureMap<T> first;
  FeatureMap<T> second;
  View<T, 5> output;
};

template <typename T>
struct BackwardParams {
  Geometry geometry;
  View<const T, 5> grad_output;
  FeatureMap<T> first;
  FeatureMap<T> second;
  View<T, 4> grad_first;  // either may be absent
  View<T, 4> grad_second;
};

template <typename T>
void correlate(const CpuContext& context, const ForwardParams<T>& params);
template <typename T>
void correlate(const CudaContext& context, const ForwardParams<T>& params);

template <typename T>
void correlate_backward(const CpuContext& context, const BackwardParams<T>& params);
template <typename T>
void correlate_backward(const CudaContext& context, const BackwardParams<T>& params);

}  // namespace encoding_ops::kernels::correlation
