// The convolution on tensor cores, with no buffer of columns. For each group of weights:
//
//   output (pixels, O) = columns (pixels, K) * weightᵀ
//
// A *column* is one channel of one point of the window, and K counts them point by point. The
// kernels sample each tile of the columns straight into shared memory. gpu/gemm/ has one kernel for
// this product, and one for each of its two gradients.
#pragma once

#include "kernels/deformable/sampling.h"

namespace encoding_ops::kernels::deformable {

// T is float or 16-bit. The output has fewer than 2^30 pixels in all, the map fewer than 2^34
// elements, and K is below 2^28.
template <typename T>
struct ImplicitGemm {
  ConvolutionSamples<float> samples;
  View<const T, 4> map;     // as in sampling.h, or *head-major*: each head's pixels lie together
  View<const T, 4> weight;  // dense (groups, O, points, channels), with whole rows of channels
  bool allows_tf32;
};

// Whether this GPU, and the code that was compiled for it, can run the functions below.
bool has_implicit_gemm(const CudaContext& context);

// These two copy between (B, C, H, W) and a map, whose padding the first fills with zeros.
template <typename T>
void copy_to_map(const CudaContext& context, const View<const T, 4>& image, const View<T, 4>& map);
template <typename T>
void copy_to_image(const CudaContext& context, const View<const float, 4>& map,
                   const View<T, 4>& image);

// `output` is (B, groups * O, H, W). `bias` may be absent.
template <typename T>
void convolve(const CudaContext& context, const ImplicitGemm<T>& gemm, const View<const T, 1>& bias,
              const View<T, 4>& output);

// The next two add atomically, so their results do not repeat.

// Adds the weight's gradient to `sums`, which is laid out like the weight. `grad_output` is a dense
// map with a head for each group.
template <typename T>
void add_weight_gradient(const CudaContext& context, const ImplicitGemm<T>& gemm,
                         const View<const T, 4>& grad_output, float* sums);

// Adds the map's gradient to `sums`, which is absent or laid out like the map. It writes the
// samples' gradients if stores_whole_samples(), and otherwise adds them, in float32. `grad_output`
// is (B, groups * O, H, W).
template <typename T>
void add_input_gradients(const CudaContext& context, const ImplicitGemm<T>& gemm,
                         const View<const T, 4>& grad_output, const View<float, 4>& sums);

// The most channels of one sample that one sub-warp takes in add_input_gradients().
inline constexpr int kMaxSubwarpChannels = 128;

// Whether one sub-warp has all the channels of a sample.
inline bool stores_whole_samples(int64_t head_channels, int64_t group_channels) {
  return kMaxSubwarpChannels % head_channels == 0 && group_channels % head_channels == 0;
}

}  // namespace encoding_ops::kernels::deformable
