// The general kernels (general.cuh) around the three products.
#pragma once

#include "kernels/encoding/gpu/general/general.cuh"

namespace encoding_ops::kernels::encoding {

inline constexpr int kLanesPerFeature = 8;

template <typename T>
__global__ void __launch_bounds__(kGeneralThreads) centre_kernel(const General<T> g) {
  using Real = Compute<T>;
  const auto [images, positions, features, codewords] = g.p.sizes;
  const int64_t d = thread_in_grid() / kLanesPerFeature;
  const int64_t first = d < features ? threadIdx.x % kLanesPerFeature : codewords;
  NearestValue<Real> nearest{FeatureSamples<T>::of(g.p, d).offset()};
  for (int64_t k = first; k < codewords; k += kLanesPerFeature)
    nearest.show(g.p.codewords.get(k, d));
  const Real centre = nearest_in_lanes<kLanesPerFeature>(nearest);
  if (d < g.padded_features()) g.centre[d] = centre;
  for (int64_t k = first; k < codewords; k += kLanesPerFeature) {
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

template <typename T, bool kPlanar, bool kDistances>
__global__ void __launch_bounds__(kGeneralThreads, 8 / sizeof(Compute<T>))
    project_kernel(const General<T> g) {
  using Real = Compute<T>;
  using Features = CentredFactor<T, kPlanar ? Along::kLines : Along::kSteps, Along::kSteps>;
  const int64_t features = g.p.sizes.features;
  const int64_t codewords = g.p.sizes.codewords;
  Product<Real> product(g.p.sizes.positions, codewords, g.portable);
  const int64_t image = product.batch();
  const int64_t first = g.first_direction(image);
  const Real* const directions = kDistances ? g.offsets : g.gradient + first * features;
  product.template add<kDistances>(Features{{&g.p.x(image, 0, 0), g.pitch()}, g.centre},
                                   Factor<Real, Along::kSteps>{directions, features}, features);

  product.for_each_quad([&](int64_t /*i*/, int64_t k, int count, Quad<Real>& sums) {
    const Quad<Real> constant = load_quad(g.constants + first + k, count);
#pragma unroll
    for (int n = 0; n < kQuad; ++n) sums.at[n] = (kDistances ? 2 : 1) * sums.at[n] + constant.at[n];
  });
  const Rows<Real> table(g.projections + g.row_start(image, 0), codewords, codewords);
  product.for_each_quad([&](auto... quad) { table.store(quad...); });
}

template <typename T, bool kPlanar>
__global__ void __launch_bounds__(kGeneralThreads, 8 / sizeof(Compute<T>))
    pool_kernel(const General<T> g) {
  using Real = Compute<T>;
  using Features = CentredFactor<T, kPlanar ? Along::kSteps : Along::kLines, Along::kLines>;
  const int64_t features = g.p.sizes.features;
  const int64_t codewords = g.p.sizes.codewords;
  Product<Real> product(features, codewords, g.portable);
  const int64_t part = product.batch();
  const int64_t image = g.parts.image(part);
  const int64_t begin = g.parts.begin(part);
  if (g.steps.has_weights) {
    product.add(Features{{&g.p.x(image, begin, 0), g.pitch()}, g.centre},
                Factor<Real, Along::kLines>{g.weights + g.row_start(image, begin), codewords},
                g.parts.end(part, g.p.sizes) - begin);
  }

  const auto add_multiples = [&](const Real* totals, const Real* matrix) {
    product.template for_each_quad<true>([&](int64_t d, int64_t k, int count, Quad<Real>& sums) {
      const Real total = load_or_zero(count > 0, totals + part * codewords + k);
      const Quad<Real> vector = load_quad(matrix + k * features + d, count);
#pragma unroll
      for (int n = 0; n < kQuad; ++n) sums.at[n] += total * vector.at[n];
    });
  };
  if (g.steps.has_weights) add_multiples(g.weight_totals, g.offsets);
  if (g.steps.has_gradient)
    add_multiples(g.share_totals, g.gradient + image * codewords * features);
  const Rows<Real> pooled(g.parts.pooled + part * codewords * features, features, features);
  product.template for_each_quad<true>(
      [&](int64_t d, int64_t k, int count, const Quad<Real>& sums) {
        pooled.store(k, d, count, sums);
      });
}

// Its product has the orientation of x in memory.
template <typename T, bool kPlanar>
__global__ void __launch_bounds__(kGeneralThreads, 8 / sizeof(Compute<T>))
    spread_kernel(const General<T> g) {
  using Real = Compute<T>;
  const int64_t positions = g.p.sizes.positions;
  const int64_t features = g.p.sizes.features;
  const int64_t codewords = g.p.sizes.codewords;
  const int64_t width = kPlanar ? positions : features;
  Product<Real> product(kPlanar ? features : positions, width, g.portable);
  const int64_t image = product.batch();
  const Rows<const T> x(&g.p.x(image, 0, 0), g.pitch(), width);
  if (g.steps.has_weights) {
    product.for_each_quad([&](int64_t row, int64_t column, int count, const auto&) {
      if (count > 0) prefetch_to_l2(x.at(row, column));
    });
  }
#pragma unroll 1
  for (int term = g.steps.has_weights ? 0 : 1; term < (g.steps.has_gradient ? 2 : 1); ++term) {
    const Factor<Real, Along::kSteps> table{
        (term == 0 ? g.weights : g.shares) + g.row_start(image, 0), codewords};
    const Factor<Real, Along::kLines> vectors{
        term == 0 ? g.offsets : g.gradient + g.first_direction(image) * features, features};
    if constexpr (kPlanar) {
      product.add(vectors, table, codewords);
    } else {
      product.add(table, vectors, codewords);
    }
  }

  const Real* const weight_sums = g.weight_sums + image * positions;
  const auto add_multiples_of_x = [&](auto whole) {
    constexpr bool kWhole = decltype(whole)::value;
    product.for_each_quad([&](int64_t row, int64_t column, int count, Quad<Real>& sums) {
      const Quad<Real> values = load_quad<kWhole>(x.at(row, column), count);
      const Quad<Real> of_columns =
          load_quad<kWhole>((kPlanar ? weight_sums : g.centre) + column, count);
      const Real of_row = load_or_zero(count > 0, (kPlanar ? g.centre : weight_sums) + row);
#pragma unroll
      for (int n = 0; n < kQuad; ++n) {
        sums.at[n] += kPlanar ? of_columns.at[n] * (values.at[n] - of_row)
                              : of_row * (values.at[n] - of_columns.at[n]);
      }
    });
  };
  if (g.steps.has_weights) {
    x.whole_quads ? add_multiples_of_x(std::true_type{}) : add_multiples_of_x(std::false_type{});
  }
  const Rows<T> grad_x(&g.p.grad_x(image, 0, 0), g.pitch(), width);
  product.for_each_quad([&](auto... quad) { grad_x.store(quad...); });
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
