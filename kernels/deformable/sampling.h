// The three passes over the samples (samples.h). They are all of attention, and with matrix
// products between them a convolution of any shape.
//
// A map is (B, pixels, heads, D), and a *row* is one head's D channels. Maps and rows are dense and
// aligned to 16 bytes.
#pragma once

#include <algorithm>

#include "kernels/core/context.h"
#include "kernels/deformable/samples.h"

namespace encoding_ops::kernels::deformable {

// D is a positive multiple of this, so that a row is whole vectors on either device.
inline constexpr int kRowMultiple = 8;

// Writes each row: its samples, times their scales.
template <typename T, typename Samples>
void gather(const CpuContext& context, const Samples& samples, const View<const T, 4>& map,
            T* rows);
template <typename T, typename Samples>
void gather(const CudaContext& context, const Samples& samples, const View<const T, 4>& map,
            T* rows);

// Writes the gradients of the samples' positions and scales.
template <typename T, typename Samples>
void sample_gradients(const CpuContext& context, const Samples& samples,
                      const View<const T, 4>& map, const T* grad_rows);
template <typename T, typename Samples>
void sample_gradients(const CudaContext& context, const Samples& samples,
                      const View<const T, 4>& map, const T* grad_rows);

// Adds the map's gradient to `sums`.
template <typename T, typename Samples>
void scatter(const CpuContext& context, const Samples& samples, const T* grad_rows,
             const View<Compute<T>, 4>& sums);
template <typename T, typename Samples>
void scatter(const CudaContext& context, const Samples& samples, const T* grad_rows,
             const View<Compute<T>, 4>& sums);

inline constexpr int kMaxFewSamples = 8192;  // of one image, head and level
inline constexpr int kMaxFewLevels = 16;
inline constexpr int kMaxFewPoints = 256;

// Whether scatter_few() applies, and is faster than scatter(). The bound on all the levels' samples
// keeps its plain sums from drifting, even if levels overlap.
inline bool has_few_samples(const SampleSizes& sizes, int64_t pixels, int64_t channels) {
  const int64_t per_level = int64_t{sizes.queries} * sizes.points;
  return per_level <= kMaxFewSamples && sizes.levels <= kMaxFewLevels &&
         sizes.points <= kMaxFewPoints && sizes.images <= INT32_MAX &&
         per_level * sizes.levels <= std::min(2 * pixels, int64_t{4} * kMaxFewSamples) &&
         channels > kRowMultiple;
}

// Writes a 16-bit map's whole gradient, with no buffer of sums. The order of the terms varies, so
// the results do not repeat.
template <typename T>
void scatter_few(const CudaContext& context, const AttentionSamples<float>& samples,
                 const T* grad_rows, const View<T, 4>& grad_map);

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define ENCODING_INSTANTIATE_PASSES(Context, Samples, T)                                         \
  template void gather(const Context&, const Samples<Compute<T>>&, const View<const T, 4>&, T*); \
  template void sample_gradients(const Context&, const Samples<Compute<T>>&,                     \
                                 const View<const T, 4>&, const T*);                             \
  template void scatter(const Context&, const Samples<Compute<T>>&, const T*,                    \
                        const View<Compute<T>, 4>&);
// NOLINTEND(bugprone-macro-parentheses)

// A convolution widens its map beforehand, for the sake of its matrix products.
#define ENCODING_INSTANTIATE_SAMPLING(Context)                     \
  ENCODING_INSTANTIATE_PASSES(Context, AttentionSamples, float)    \
  ENCODING_INSTANTIATE_PASSES(Context, AttentionSamples, double)   \
  ENCODING_INSTANTIATE_PASSES(Context, AttentionSamples, Half)     \
  ENCODING_INSTANTIATE_PASSES(Context, AttentionSamples, BFloat16) \
  ENCODING_INSTANTIATE_PASSES(Context, ConvolutionSamples, float)  \
  ENCODING_INSTANTIATE_PASSES(Context, ConvolutionSamples, double)

}  // namespace encoding_ops::kernels::deformable
