// The steps of encoding.h as separate kernels, for any sizes, dtype and GPU: what they all get.
// They pass (B, N, K) tables through global memory. With offset = centre - c, a residual is (x -
// centre) + offset.
#pragma once

#include "kernels/encoding/gpu/centre.cuh"
#include "kernels/encoding/gpu/general/product.cuh"
#include "kernels/encoding/parts.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kGeneralThreads = kProductThreads;

// Scratch memory that a task has no use for is null.
template <typename T>
struct General {
  using Real = Compute<T>;

  Params<T> p;
  Steps steps;
  bool portable;
  Parts<Real> parts;
  Divisor by_positions;

  Real* centre = nullptr;     // (padded_features())
  Real* offsets = nullptr;    // (K, D)
  Real* gradient = nullptr;   // (B, K, D): G, widened
  Real* constants = nullptr;  // (B, K) with G, else (K): the projections of the centre
  // (B, N, K). Weighing replaces the projections with the terms of the scale's gradient.
  Real* projections = nullptr;
  Real* shares = nullptr;
  Real* weights = nullptr;
  Real* weight_sums = nullptr;    // (B, N)
  Real* weight_totals = nullptr;  // (parts, K)
  Real* share_totals = nullptr;   // (parts, K)

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t padded_features() const {
    return round_up(p.sizes.features, kProductRows) + kStageSteps;
  }
  // Of x and its gradient, between the rows that are contiguous.
  [[nodiscard]] __device__ int64_t pitch() const { return p.x.strides[p.planar() ? 2 : 1]; }
  [[nodiscard]] __device__ int64_t row_start(int64_t image, int64_t position) const {
    return (image * p.sizes.positions + position) * p.sizes.codewords;
  }
  // The number of the image's first (K, D) matrix row among the directions.
  [[nodiscard]] __device__ int64_t first_direction(int64_t image) const {
    return steps.has_gradient ? image * p.sizes.codewords : 0;
  }
};

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * kGeneralThreads + threadIdx.x;
}

}  // namespace encoding_ops::kernels::encoding
