// The parameters and scratch memory that all the general kernels (kernels.cuh) share.
#pragma once

#include "kernels/encoding/gpu/centre.cuh"
#include "kernels/encoding/gpu/general/gemm.cuh"
#include "kernels/encoding/splits.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kGeneralThreads = kGemmThreads;

// Scratch memory that a task has no use for is null.
template <typename T>
struct GeneralParams {
  using Real = Compute<T>;

  Params<T> p;
  Steps steps;
  bool portable;
  Splits<Real> splits;
  Divisor by_positions;

  Real* centre = nullptr;     // (padded_features())
  Real* deltas = nullptr;     // (K, D)
  Real* gradient = nullptr;   // (B, K, D): G, widened
  Real* constants = nullptr;  // (B, K) with G, else (K)
  // (B, N, K). Weighing replaces the projections with the terms of the scale's gradient.
  Real* projections = nullptr;
  Real* assignments = nullptr;
  Real* weights = nullptr;
  Real* weight_sums = nullptr;        // (B, N)
  Real* weight_totals = nullptr;      // (splits, K)
  Real* assignment_totals = nullptr;  // (splits, K)

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t padded_features() const {
    return round_up(p.sizes.features, kGemmRows) + kStageDepth;
  }
  // The distance between the contiguous rows of x, and of its gradient.
  [[nodiscard]] __device__ int64_t pitch() const { return p.x.strides[p.is_nchw() ? 2 : 1]; }
  [[nodiscard]] __device__ int64_t row_start(int64_t image, int64_t position) const {
    return (image * p.sizes.positions + position) * p.sizes.codewords;
  }
  // The index of the image's first row among the directions and constants.
  [[nodiscard]] __device__ int64_t first_direction(int64_t image) const {
    return steps.has_gradient ? image * p.sizes.codewords : 0;
  }
};

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * kGeneralThreads + threadIdx.x;
}

}  // namespace encoding_ops::kernels::encoding
