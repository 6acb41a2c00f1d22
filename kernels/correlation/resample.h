// `resample2d`: warps an image by a flow, and replicates its border.
//
//   output[c, y, x] = input[c, y + flow[1, y, x], x + flow[0, y, x]]
//
// The input is sampled bilinearly or at the nearest pixel. With a kernel_size k above 1, each of
// the four bilinear taps is the sum of a k x k box.
#pragma once

#include "kernels/core/bilinear.h"
#include "kernels/core/context.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::correlation {

// The two pixels that a position reads along one axis.
template <typename Real>
struct Taps {
  int index[2];
  Real fraction;  // the weight of the second

  ENCODING_HOST_DEVICE static Taps at(int pixel, Real flow, int size) {
    const auto [cell, fraction] = locate(static_cast<Real>(pixel) + flow, -1, size - 1);
    return {{cell < 0 ? 0 : cell, cell + 1 < size ? cell + 1 : cell}, fraction};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Real weight(int tap) const {
    return tap == 0 ? 1 - fraction : fraction;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int nearest() const {
    return fraction >= Real{0.5} ? index[1] : index[0];
  }
};

// No tensor is empty. An image has fewer than 2^31 pixels, and no side above kMaxSide. `input`, the
// output and the input's gradient are dense, and all contiguous or all channels-last.
template <typename T>
struct ResampleInputs {
  View<const T, 4> input;
  MixedView<const T, 4> flow;
  int kernel_size = 1;  // at most kMaxSide, and 1 if not bilinear
  bool bilinear = true;
};

template <typename T>
struct ResampleGradients {
  View<const T, 4> of_output;  // any strides
  View<T, 4> of_input;         // either may be absent; neither is zeroed beforehand
  MixedView<T, 4> of_flow;
};

template <typename T>
void resample(const CpuContext& context, const ResampleInputs<T>& inputs, const View<T, 4>& output);
template <typename T>
void resample(const CudaContext& context, const ResampleInputs<T>& inputs,
              const View<T, 4>& output);

template <typename T>
void resample_backward(const CpuContext& context, const ResampleInputs<T>& inputs,
                       const ResampleGradients<T>& gradients);
template <typename T>
void resample_backward(const CudaContext& context, const ResampleInputs<T>& inputs,
                       const ResampleGradients<T>& gradients);

}  // namespace encoding_ops::kernels::correlation
