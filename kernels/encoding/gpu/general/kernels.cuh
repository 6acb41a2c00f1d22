// The steps of encoding.h as separate kernels, for any sizes, dtype and GPU. They pass (B, N, K)
// tables through global memory. With offset = centre - c, a residual is (x - centre) + offset.
#pragma once

#include "kernels/encoding/gpu/general/product.cuh"
#include "kernels/encoding/parts.h"
#include "kernels/encoding/weights.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kGeneralThreads = kProductThreads;
inline constexpr int kGeneralWarps = kGeneralThreads / kWarpSize;
inline constexpr int kLanesPerRow = 8;  // in weighing

// Scratch memory that a task has no use for is null.
template <typename T>
struct General {
  using Real = Compute<T>;

  Params<T> p;
  Steps steps;
  bool portable;
  Parts<Real> parts;
  Divisor by_positions;

  Real* centre = nullptr;     // (D)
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

// A few lanes for each feature.
template <typename T>
__global__ void __launch_bounds__(kGeneralThreads) centre_kernel(const General<T> g) {
  using Real = Compute<T>;
  const auto [images, positions, features, codewords] = g.p.sizes;
  const int64_t d = thread_in_grid() / kLanesPerRow;
  const int64_t first = d < features ? threadIdx.x % kLanesPerRow : codewords;
  Real sum = 0;
  for (int64_t k = first; k < codewords; k += kLanesPerRow) sum += g.p.codewords.get(k, d);
  const Real centre = centre_from(sum_lanes<1, kLanesPerRow>(sum) / static_cast<Real>(codewords));
  if (d < features) g.centre[d] = centre;
  for (int64_t k = first; k < codewords; k += kLanesPerRow) {
    g.offsets[k * features + d] = centre - g.p.codewords.get(k, d);
  }
}

// A warp for each direction: an offset, or a row of G.
template <typename T>
__global__ void __launch_bounds__(kGeneralThreads)
    directions_kernel(const General<T> g, int64_t count) {
  const auto [images, positions, features, codewords] = g.p.sizes;
  const int64_t row = thread_in_grid() / kWarpSize;
  if (row >= count) return;
  const int64_t image = row / codewords;
  const int64_t k = row - image * codewords;
  Compute<T> sum = 0;
#pragma unroll 4
  for (int64_t d = lane_index(); d < features; d += kWarpSize) {
    const auto offset = g.offsets[k * features + d];
    const auto direction = g.p.grad_encoded.get_or(offset, image, k, d);
    if (g.steps.has_gradient) g.gradient[row * features + d] = direction;
    sum += direction * offset;
  }
  g.constants[row] = sum_lanes<1, kWarpSize>(sum);
}

template <typename T, bool kDistances>
__global__ void __launch_bounds__(kGeneralThreads, 8 / sizeof(Compute<T>))
    project_kernel(const General<T> g) {
  using Real = Compute<T>;
  const auto [images, positions, features, codewords] = g.p.sizes;
  Product<Real> product(positions, codewords, g.portable);
  const int64_t image = product.batch();
  const int64_t first = g.first_direction(image);
  const Factor<T, true> x{{&g.p.x(image, 0, 0), g.p.x.strides[1], g.p.x.strides[2]},
                          {g.centre, 0, 1}};
  product.template add<kDistances>(
      x, {{kDistances ? g.offsets : g.gradient + first * features, features, 1}}, features);
  Real* const table = g.projections + g.row_start(image, 0);
  product.write(
      [&](int64_t, int64_t k, Real sum) {
        return (kDistances ? 2 : 1) * sum + g.constants[first + k];
      },
      [&, pitch = codewords](int64_t i, int64_t k, Real value) { table[i * pitch + k] = value; });
}

// The row of weights.h for a few adjacent lanes.
template <typename T>
class GeneralRow {
 public:
  using Value = Compute<T>;

  // One beyond the last is empty, and only keeps the warp's other rows company.
  __device__ GeneralRow(const General<T>& g, int64_t row)
      : g_(g),
        image_(row / g.by_positions),
        position_(row - image_ * g.p.sizes.positions),
        start_(row * g.p.sizes.codewords),
        size_(image_ < g.p.sizes.images ? g.p.sizes.codewords : 0) {}

  [[nodiscard]] __device__ bool exists() const { return size_ > 0; }

  template <typename Function>
  __device__ void each(const Function& function) {
    for (int64_t k = threadIdx.x % kLanesPerRow; k < size_; k += kLanesPerRow) function(k);
  }
  template <typename Function>
  __device__ Value sum(const Function& function) {
    return reduce(function, 0, [](Value a, Value b) { return a + b; });
  }
  template <typename Function>
  __device__ Value max(const Function& function) {
    return reduce(function, -INFINITY, [](Value a, Value b) { return fmax(a, b); });
  }

  __device__ Value projection(int64_t k) const { return g_.projections[start_ + k]; }
  __device__ Value given(int64_t k) const { return g_.p.given_table.get(image_, position_, k); }
  __device__ Value scale(int64_t k) const { return g_.p.scale.get(k); }
  __device__ void put(int64_t k, Value value) {
    g_.p.result_table.set(value, image_, position_, k);
  }
  __device__ Value& share(int64_t k) { return g_.shares[start_ + k]; }
  __device__ Value& weight(int64_t k) { return g_.weights[start_ + k]; }
  __device__ Value& grad_scale(int64_t k) { return g_.projections[start_ + k]; }

 private:
  template <typename Function, typename Combine>
  __device__ Value reduce(const Function& function, Value total, const Combine& combine) {
    each([&](int64_t k) { total = combine(total, function(k)); });
    return reduce_lanes<1, kLanesPerRow>(total, combine);
  }

  const General<T>& g_;
  int64_t image_;
  int64_t position_;
  int64_t start_;
  int64_t size_;
};

template <typename T>
__global__ void __launch_bounds__(kGeneralThreads) weigh_kernel(const General<T> g) {
  const int64_t index = thread_in_grid() / kLanesPerRow;
  GeneralRow<T> row(g, index);
  weigh(g.p.task, row);
  if (g.weight_sums == nullptr) return;
  const auto sum = row.sum([&](int64_t k) { return row.weight(k); });
  if (row.exists()) g.weight_sums[index] = sum;
}

// Sums the tables' columns. A block takes a warp's width of them over one part.
template <typename T>
__global__ void __launch_bounds__(kGeneralThreads) totals_kernel(const General<T> g) {
  using Real = Compute<T>;
  __shared__ Real of_warps[kGeneralWarps][kWarpSize];
  const int64_t codewords = g.p.sizes.codewords;
  const int64_t part = blockIdx.x / ceil_div(codewords, kWarpSize);
  const int64_t k = (blockIdx.x - part * ceil_div(codewords, kWarpSize)) * kWarpSize + lane_index();
  const int64_t first = g.parts.begin(part) + warp_index();
  const int64_t count =
      k < codewords ? ceil_div(g.parts.end(part, g.p.sizes) - first, kGeneralWarps) : 0;
  const int64_t start = g.row_start(g.parts.image(part), first) + k;
  const auto total = [&](const Real* table, Real* totals) {
    if (totals == nullptr) return;
    const Real sum = add_in_runs<Real>(
        count, [&](int64_t n) { return table[start + n * kGeneralWarps * codewords]; });
    __syncthreads();
    of_warps[warp_index()][lane_index()] = sum;
    __syncthreads();
    if (warp_index() > 0 || k >= codewords) return;
    totals[part * codewords + k] = add_in_runs<Real>(
        kGeneralWarps, [&](int64_t warp) { return of_warps[warp][lane_index()]; });
  };
  total(g.weights, g.weight_totals);
  total(g.shares, g.share_totals);
  total(g.projections, g.p.grad_scale ? g.parts.grad_scale : nullptr);
}

template <typename T>
__global__ void __launch_bounds__(kGeneralThreads, 8 / sizeof(Compute<T>))
    pool_kernel(const General<T> g) {
  using Real = Compute<T>;
  const int64_t features = g.p.sizes.features;
  const int64_t codewords = g.p.sizes.codewords;
  Product<Real> product(features, codewords, g.portable);
  const int64_t part = product.batch();
  const int64_t image = g.parts.image(part);
  const int64_t begin = g.parts.begin(part);
  if (g.steps.has_weights) {
    const Factor<T, true> x{{&g.p.x(image, begin, 0), g.p.x.strides[2], g.p.x.strides[1]},
                            {g.centre, 1, 0}};
    product.add(x, {{g.weights + g.row_start(image, begin), 1, codewords}},
                g.parts.end(part, g.p.sizes) - begin);
  }
  const auto complete = [&](int64_t d, int64_t k, Real sum) {
    if (g.steps.has_weights)
      sum += g.weight_totals[part * codewords + k] * g.offsets[k * features + d];
    if (g.steps.has_gradient) {
      sum +=
          g.share_totals[part * codewords + k] * g.gradient[(image * codewords + k) * features + d];
    }
    return sum;
  };
  Real* const pooled = g.parts.pooled + part * codewords * features;
  product.write(complete, [&](int64_t d, int64_t k, Real sum) { pooled[k * features + d] = sum; });
}

template <typename T>
__global__ void __launch_bounds__(kGeneralThreads, 8 / sizeof(Compute<T>))
    spread_kernel(const General<T> g) {
  using Real = Compute<T>;
  const auto [images, positions, features, codewords] = g.p.sizes;
  Product<Real> product(positions, features, g.portable);
  const int64_t image = product.batch();
#pragma unroll 1
  for (int term = g.steps.has_weights ? 0 : 1; term < (g.steps.has_gradient ? 2 : 1); ++term) {
    const Real* const table = term == 0 ? g.weights : g.shares;
    const Real* const vectors =
        term == 0 ? g.offsets : g.gradient + g.first_direction(image) * features;
    product.add(Factor<Real>{{table + g.row_start(image, 0), codewords, 1}},
                {{vectors, 1, features}}, codewords);
  }
  const auto complete = [&, first = image * positions](int64_t i, int64_t d, Real sum) {
    if (!g.steps.has_weights) return sum;
    return sum + g.weight_sums[first + i] * (widen(g.p.x(image, i, d)) - g.centre[d]);
  };
  product.write(complete,
                [&](int64_t i, int64_t d, Real sum) { g.p.grad_x(image, i, d) = narrow<T>(sum); });
}

// A thread for each pooled result, and then one for each codeword's scale.
template <typename T>
__global__ void __launch_bounds__(kGeneralThreads)
    add_parts_kernel(const General<T> g, int64_t pooled_results) {
  using Real = Compute<T>;
  const auto add = [](const Real* first, int64_t count, int64_t pitch) {
    return add_in_runs<Real>(count, [&](int64_t part) { return first[part * pitch]; });
  };
  const int64_t features = g.p.sizes.features;
  const int64_t codewords = g.p.sizes.codewords;
  const int64_t index = thread_in_grid();
  if (index < pooled_results) {
    const int64_t terms = g.p.encoded ? g.parts.per_image : g.parts.count;
    const int64_t image = index / (codewords * features);
    const int64_t element = index % (codewords * features);
    const Real sum = add(g.parts.pooled + image * terms * codewords * features + element, terms,
                         codewords * features);
    g.p.encoded.set(sum, image, element / features, element % features);
    g.p.grad_codewords.set(-sum, element / features, element % features);
  } else if (const int64_t k = index - pooled_results; g.p.grad_scale && k < codewords) {
    g.p.grad_scale.set(add(g.parts.grad_scale + k, g.parts.count, codewords), k);
  }
}

}  // namespace encoding_ops::kernels::encoding
