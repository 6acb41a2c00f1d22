// The *poolers*: operators that reduce each roi of a feature map to a grid of bins. The input is
// (B, C, H, W) and the output (rois, C, rows, columns). geometry/ says which pixels a bin reads.
//
// No tensor is empty. Maps and incoming gradients may have any strides; results are contiguous or
// channels-last, and need not be zeroed first. There are fewer than 2^31 bins in all.
#pragma once

#include "kernels/core/context.h"
#include "kernels/detection/geometry/align.h"
#include "kernels/detection/geometry/crop.h"
#include "kernels/detection/geometry/pool.h"

namespace encoding_ops::kernels::detection {

inline constexpr int64_t kMaxBinsPerRoi = 1 << 24;
inline constexpr int64_t kMaxImages = (1 << 28) - 1;

// The (B, C, H, W) maps of each level, or their gradients. Only the first `count` exist, and a
// gradient that is not wanted is absent.
template <typename T>
struct Pyramid {
  View<T, 4> levels[kMaxLevels];
  int count = 1;
};

template <typename T>
void roi_align(const CpuContext& context, const RoiAlign<Compute<T>>& pooler,
               const Pyramid<const T>& maps, const View<T, 4>& output);
template <typename T>
void roi_align(const CudaContext& context, const RoiAlign<Compute<T>>& pooler,
               const Pyramid<const T>& maps, const View<T, 4>& output);

template <typename T>
void roi_align_backward(const CpuContext& context, const RoiAlign<Compute<T>>& pooler,
                        const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps);
template <typename T>
void roi_align_backward(const CudaContext& context, const RoiAlign<Compute<T>>& pooler,
                        const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps);

// `argmax` has the strides of `output`.
template <typename T>
void roi_pool(const CpuContext& context, const RoiPool& pooler, const View<const T, 4>& map,
              const View<T, 4>& output, const View<int32_t, 4>& argmax);
template <typename T>
void roi_pool(const CudaContext& context, const RoiPool& pooler, const View<const T, 4>& map,
              const View<T, 4>& output, const View<int32_t, 4>& argmax);

// Any value in `argmax` is memory-safe, but the result is defined only if each lies in its own bin.
template <typename T>
void roi_pool_backward(const CpuContext& context, const RoiPool& pooler,
                       const View<const T, 4>& grad_output, const View<const int32_t, 4>& argmax,
                       const View<T, 4>& grad_map);
template <typename T>
void roi_pool_backward(const CudaContext& context, const RoiPool& pooler,
                       const View<const T, 4>& grad_output, const View<const int32_t, 4>& argmax,
                       const View<T, 4>& grad_map);

template <typename T>
void roi_crop(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
              const View<const T, 4>& map, const View<T, 4>& output);
template <typename T>
void roi_crop(const CudaContext& context, const RoiCrop<Compute<T>>& pooler,
              const View<const T, 4>& map, const View<T, 4>& output);

template <typename T>
struct CropGradients {
  View<const T, 4> of_output;
  View<T, 4> of_map;  // either may be absent
  View<Compute<T>, 4> of_grid;
};

template <typename T>
void roi_crop_backward(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
                       const View<const T, 4>& map, const CropGradients<T>& gradients);
template <typename T>
void roi_crop_backward(const CudaContext& context, const RoiCrop<Compute<T>>& pooler,
                       const View<const T, 4>& map, const CropGradients<T>& gradients);

}  // namespace encoding_ops::kernels::detection

// For the file that defines the launchers of one device.
// NOLINTBEGIN(bugprone-macro-parentheses): its arguments are types
#define ENCODING_INSTANTIATE_POOLING(Context, T)                                                   \
  template void roi_align<T>(const Context&, const RoiAlign<Compute<T>>&, const Pyramid<const T>&, \
                             const View<T, 4>&);                                                   \
  template void roi_align_backward<T>(const Context&, const RoiAlign<Compute<T>>&,                 \
                                      const View<const T, 4>&, const Pyramid<T>&);                 \
  template void roi_pool<T>(const Context&, const RoiPool&, const View<const T, 4>&,               \
                            const View<T, 4>&, const View<int32_t, 4>&);                           \
  template void roi_pool_backward<T>(const Context&, const RoiPool&, const View<const T, 4>&,      \
                                     const View<const int32_t, 4>&, const View<T, 4>&);            \
  template void roi_crop<T>(const Context&, const RoiCrop<Compute<T>>&, const View<const T, 4>&,   \
                            const View<T, 4>&);                                                    \
  template void roi_crop_backward<T>(const Context&, const RoiCrop<Compute<T>>&,                   \
                                     const View<const T, 4>&, const CropGradients<T>&);
// NOLINTEND(bugprone-macro-parentheses)
