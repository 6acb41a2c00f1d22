// The four steps of encoding.h on the CPU, for one tile of 32 positions at a time.
//
// A tile of x is widened, centred (centre.h) and laid out as (D, 32), so it is read from memory
// once and all steps find it in the cache. The three GEMMs share the microkernel of matrix.h:
//
//   project      (K, 32) = directions * x
//   pool         (D, K) += x * weightsᵀ
//   backproject  (D, 32) = deltasᵀ * weights + Gᵀ * assignments + (Σ weights) x
//
// In the (K, 32) tables a lane is a position, so the softmax never reduces across lanes.
//
// That layout suits NCHW. If the features are innermost, or the positions too few to fill the
// lanes, the tile is (32, D) instead and its lanes are features. Pooling and backprojecting are
// then the transposed GEMMs, and projecting is dot products.
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

#include "kernels/core/cpu/simd.h"
#include "kernels/encoding/centre.h"
#include "kernels/encoding/cpu/matrix.h"
#include "kernels/encoding/weights.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kCpuTile = 32;  // positions

template <typename Real>
struct CentredCodewords {
  std::vector<Real> centre;
  Matrix<Real> deltas;  // (K, D): centre - c, so that r = (x - centre) + delta

  template <typename T>
  explicit CentredCodewords(const Params<T>& p)
      : centre(round_up(p.sizes.features, Matrix<Real>::kPadding)),
        deltas(p.sizes.codewords, p.sizes.features) {
    const auto [images, positions, features, codewords] = p.sizes;
    std::vector<NearestValue<Real>> nearest(features);
    for (int64_t d = 0; d < features; ++d) {
      nearest[d].target = FeatureSamples<T>::of(p, d).common_offset();
    }
    for (int64_t k = 0; k < codewords; ++k) {
      const auto load = [&, count = features, to = deltas[k]](const auto* row) {
        for (int64_t d = 0; d < count; ++d) nearest[d].update(to[d] = widen(row[d]));
      };
      p.codewords.with_pointer(load, k, 0);
    }
    for (int64_t d = 0; d < features; ++d) centre[d] = nearest[d].value();
    for (int64_t k = 0; k < codewords; ++k) {
      for (int64_t d = 0; d < features; ++d) deltas[k][d] = centre[d] - deltas[k][d];
    }
  }
};

template <typename T, typename Vec>
class CpuTile {
  using Real = Compute<T>;
  using Accumulators = MicroTile<Vec>;
  static constexpr int kLanes = Vec::kLanes;
  static constexpr int64_t kDepth = 64;  // of a projection: it fits the L1 cache, and rounds little
  static constexpr int kPerCacheLine = 64 / sizeof(T);

 public:
  CpuTile(const Params<T>& params, const CentredCodewords<Real>& codewords)
      : p_(params), centre_(codewords.centre), deltas_(codewords.deltas) {
    for (int64_t k = 0; k < codewords_; ++k) {
      entries_[k].scale = p_.scale.get(k);
      entries_[k].constant = dot<Vec>(deltas_[k], deltas_[k], features_);
    }
  }

  // Starts a split (splits.h) of this image.
  void begin_split(int64_t image) {
    image_ = image;
    if (steps_.has_weights) pooled_.clear();
    for (int64_t k = 0; k < codewords_; ++k) {
      p_.grad_encoded.with_pointer(
          [&](const auto* row) { convert<Vec>(row, gradient_[k], features_); }, image, k, 0);
      Entry& entry = entries_[k];
      if (steps_.has_gradient) entry.constant = dot<Vec>(gradient_[k], deltas_[k], features_);
      entry.assignment_total = entry.weight_total = entry.grad_scale_total = 0;
    }
  }

  void process(int64_t first_position) {
    first_ = first_position;
    size_ = std::min<int64_t>(kCpuTile, p_.sizes.positions - first_);
    if (!p_.is_nchw()) plan_prefetching();
    if (steps_.reads_x()) lanes_are_features_ ? load_rows_of_x() : load_x();
    if (steps_.projects) project();
    if (steps_.projects && !steps_.has_gradient) finish_distances();
    weigh_tile();
    if (steps_.pools && steps_.has_weights) pool();
    if (steps_.backprojects) {
      lanes_are_features_ ? backproject<true>() : backproject<false>();
      store_grad_x();
    }
  }

  // Writes the split's part of the scale's gradient, and calls use(k, row) for each row of its
  // pooled (K, D) matrix.
  template <typename Use>
  void end_split(Real* grad_scale, const Use& use) {
    if (steps_.pools && steps_.has_weights && !lanes_are_features_) {
      transpose<Vec>(pooled_.view(), pooled_transposed_.view(), features_, codewords_);
    }
    for (int64_t k = 0; k < codewords_; ++k) {
      grad_scale[k] = entries_[k].grad_scale_total.sum();
      if (!steps_.pools) continue;
      const Vec weight = entries_[k].weight_total.sum();
      const Vec assignment = entries_[k].assignment_total.sum();
      const Real* const pooled = lanes_are_features_ ? pooled_[k] : pooled_transposed_[k];
      const Real* const delta = deltas_[k];
      const Real* const gradient = gradient_[k];
      Real* const row = row_[0];
      const Steps steps = steps_;
      for (int64_t d = 0, end = features_; d < end; d += kLanes) {
        Vec sum = 0;
        if (steps.has_weights)
          sum = multiply_add(weight, Vec::load(delta + d), Vec::load(pooled + d));
        if (steps.has_gradient) sum = multiply_add(assignment, Vec::load(gradient + d), sum);
        sum.store(row + d);
      }
      use(k, row);
    }
  }

 private:
  // One codeword's values for the current vector of positions, and their totals over the split.
  struct alignas(sizeof(Vec)) Entry {
    Vec assignment = 0;
    Vec weight = 0;
    Vec grad_scale = 0;
    Vec assignment_total = 0;
    Vec weight_total = 0;
    Vec grad_scale_total = 0;
    Real scale = 0;
    Real constant = 0;  // the projection of a position at the centre
  };

  // The row of weights.h for a vector of positions.
  struct Row {
    using Value = Vec;

    CpuTile& tile;
    int first;

    template <typename Function>
    void for_each(const Function& function) {
      for (int64_t k = 0; k < tile.codewords_; ++k) function(k);
    }
    template <typename Function>
    Vec sum(const Function& function) {
      Vec total = 0;
      for_each([&](int64_t k) { total = total + function(k); });
      return total;
    }
    template <typename Function>
    Vec max(const Function& function) {
      Vec maximum = std::numeric_limits<Real>::lowest();
      for_each([&](int64_t k) {
        const Vec value = function(k);
        maximum = if_nonpositive(maximum - value, value, maximum);
      });
      return maximum;
    }

    [[nodiscard]] Vec projection(int64_t k) const {
      const Vec product = Vec::load(tile.products_[k] + first);
      return tile.steps_.has_gradient ? product + tile.entries_[k].constant : product;
    }
    [[nodiscard]] Vec given(int64_t k) const { return Vec::load(tile.given_[k] + first); }
    [[nodiscard]] Vec scale(int64_t k) const { return tile.entries_[k].scale; }
    void set_result(int64_t k, const Vec& value) { value.store(tile.results_[k] + first); }
    Vec& assignment(int64_t k) { return tile.entries_[k].assignment; }
    Vec& weight(int64_t k) { return tile.entries_[k].weight; }
    Vec& grad_scale(int64_t k) { return tile.entries_[k].grad_scale; }
  };

  static bool wants_features_in_lanes(const Params<T>& p) {
    const auto [images, positions, features, codewords] = p.sizes;
    return features >= 2 * std::min<int64_t>(positions, kCpuTile) &&
           (!p.is_nchw() || positions < kCpuTile);
  }

  // A matrix with the features along one side, and `size` along the other.
  [[nodiscard]] Matrix<Real> features_by(int64_t size) const {
    return lanes_are_features_ ? Matrix<Real>(size, features_) : Matrix<Real>(features_, size);
  }

  // Calls visit(row, column) for the micro-tiles of such a matrix.
  template <typename Tile = Accumulators, typename Visit>
  void for_each_micro_tile(int64_t size, const Visit& visit) {
    const bool across = lanes_are_features_;
    for (int64_t d = 0; d < features_; d += across ? Tile::kColumns : Tile::kRows) {
      for (int64_t i = 0; i < size; i += across ? Tile::kRows : Tile::kColumns) {
        prefetch_ahead();
        visit(across ? i : d, across ? d : i);
      }
    }
  }

  // The second operand of the projection (centre.h).
  [[nodiscard]] const Matrix<Real>& directions() const {
    return steps_.has_gradient ? gradient_ : deltas_;
  }

  void load_x() {
    if (!p_.is_nchw()) {
      return transpose<Vec>(MatrixView<const T>{&p_.x(image_, first_, 0), features_}, x_.view(),
                            size_, features_, centre_.data());
    }
    for (int64_t d = 0; d < features_; ++d) {
      const T* const row = &p_.x(image_, first_, d);
      prefetch_next_tile(row);
      convert<Vec>(row, x_[d], size_);
      for (int i = 0; i < kCpuTile; i += kLanes) {
        (Vec::load(x_[d] + i) - centre_[d]).store(x_[d] + i);
      }
    }
  }

  void load_rows_of_x() {
    const T* const first = &p_.x(image_, first_, 0);
    if (p_.is_nchw()) {
      transpose<Vec>(MatrixView<const T>{first, p_.x.strides[2]}, x_.view(), features_, size_);
    }
    const Real* const centre = centre_.data();
    for (int64_t i = 0; i < size_; ++i) {
      Real* const row = x_[i];
      if (!p_.is_nchw()) convert<Vec>(first + i * features_, row, features_);
      // The padding enters the dot products, and backprojecting may have left NaN in it.
      std::fill(row + features_, row + round_up(features_, kLanes), Real{0});
      for (int64_t d = 0, end = features_; d < end; d += kLanes) {
        (Vec::load(row + d) - Vec::load(centre + d)).store(row + d);
      }
    }
  }

  // In NCHW a tile touches one row for each feature, more than the hardware prefetcher can track.
  void prefetch_next_tile(const T* row) const {
    if (first_ + int64_t{2} * kCpuTile >= p_.sizes.positions) return;
    for (int i = kPerCacheLine; i <= kCpuTile; i += kPerCacheLine) {
      __builtin_prefetch(row + kCpuTile + i - 1, 0, 2);
    }
  }

  // In NHWC a tile is contiguous. The GEMM loops prefetch a few cache lines at a time, so that the
  // next tile of x and this tile of dx arrive while they compute.
  void plan_prefetching() {
    const int64_t start = (image_ * p_.sizes.positions + first_) * features_;
    const int64_t next = start + size_ * features_;
    const int64_t end = p_.sizes.images * p_.sizes.positions * features_;
    to_prefetch_[0] = {p_.x.data + next, p_.x.data + std::min(next + kCpuTile * features_, end)};
    if (steps_.backprojects) to_prefetch_[1] = {p_.grad_x.data + start, p_.grad_x.data + next};
  }

  void prefetch_ahead() {
    constexpr int kLinesAtOnce = 4;
    for (auto& range : to_prefetch_) {
      for (int line = 0; line < kLinesAtOnce && range.size() >= kPerCacheLine; ++line) {
        __builtin_prefetch(range.data(), 0, 2);
        range = range.subspan(kPerCacheLine);
      }
    }
  }

  void project() {
    products_.clear();
    squared_norms_.clear();
    lanes_are_features_ ? project_by_dots() : project_by_gemm();
  }

  void project_by_dots() {
    for (int64_t d = 0; d < features_; d += kDepth * kLanes) {
      const int64_t depth = std::min(kDepth * kLanes, features_ - d);
      for (int64_t i = 0; i < size_; i += DotTile<Vec>::kColumns) {
        for (int64_t k = 0; k < codewords_; k += DotTile<Vec>::kRows) {
          prefetch_ahead();
          DotTile<Vec>(directions()[k] + d, x_[i] + d, x_.pitch(), depth).add_to(products_, k, i);
        }
      }
      for (int64_t i = 0; i < size_ && !steps_.has_gradient; ++i) {
        squared_norms_[0][i] += dot<Vec>(x_[i] + d, x_[i] + d, depth);
      }
    }
  }

  void project_by_gemm() {
    for (int64_t d = 0; d < features_; d += kDepth) {
      const int64_t depth = std::min(kDepth, features_ - d);
      for (int i = 0; i < kCpuTile; i += Accumulators::kColumns) {
        for (int64_t k = 0; k < codewords_; k += Accumulators::kRows) {
          prefetch_ahead();
          Accumulators accumulators;
          accumulators.add_product(directions()[k] + d, deltas_.pitch(), 1, x_[d] + i, x_.pitch(),
                                   depth);
          accumulators.add_to(products_, k, i);
        }
      }
      for (int i = 0; i < kCpuTile && !steps_.has_gradient; i += kLanes) {
        Vec sum = 0;
        for (int64_t row = d; row < d + depth; ++row) {
          sum = multiply_add(Vec::load(x_[row] + i), Vec::load(x_[row] + i), sum);
        }
        (Vec::load(squared_norms_[0] + i) + sum).store(squared_norms_[0] + i);
      }
    }
  }

  // Turns the products into distances, and recomputes those that have cancelled.
  void finish_distances() {
    for (int64_t k = 0; k < codewords_; ++k) {
      Real* const distances = products_[k];
      const Real constant = entries_[k].constant;
      const Real threshold = kCancellationRatio<T> * constant;
      Vec min_distance = threshold;
      for (int i = 0; i < size_; i += kLanes) {
        const Vec distance =
            Vec::load(squared_norms_[0] + i) + multiply_add(Vec::load(distances + i), 2, constant);
        distance.store(distances + i);
        min_distance = min(distance, min_distance);
      }
      if (!any_greater(Vec(threshold), min_distance)) continue;
      for (int i = 0; i < size_; ++i) {
        if (distances[i] < threshold) distances[i] = direct_distance(p_, image_, first_ + i, k);
      }
    }
  }

  void weigh_tile() {
    p_.given_table.with_pointer([&](const auto* table) { load_table(table); }, image_, first_, 0);
    for (int first = 0; first < size_; first += kLanes) {
      Row row{*this, first};
      weigh(p_.task, row);

      // Positive in lanes that hold no position.
      const Vec beyond_end =
          (lane_indices<Vec>() + static_cast<int>(first + 1 - size_)).template cast<Real>();
      Vec weight_sum = 0;
      for (int64_t k = 0; k < codewords_; ++k) {
        Entry& entry = entries_[k];
        entry.assignment.store(assignments_[k] + first);
        entry.weight.store(weights_[k] + first);
        weight_sum = weight_sum + entry.weight;
        const auto add = [&](Vec& total, const Vec& term) {
          total = total + if_nonpositive(beyond_end, term, 0);
        };
        add(entry.assignment_total, entry.assignment);
        add(entry.weight_total, entry.weight);
        add(entry.grad_scale_total, entry.grad_scale);
      }
      weight_sum.store(weight_sums_[0] + first);
    }
    p_.result_table.with_pointer([&](auto* table) { store_table(table); }, image_, first_, 0);
  }

  template <typename Stored>
  void load_table(const Stored* table) {
    const int64_t stride = p_.given_table.stride(2);
    const int64_t pitch = p_.given_table.stride(1);
    if (stride == 1) {
      return transpose<Vec>(MatrixView<const Stored>{table, pitch}, given_.view(), size_,
                            codewords_);
    }
    for (int64_t k = 0; k < codewords_; ++k) {
      for (int64_t i = 0; i < size_; ++i) given_[k][i] = widen(table[i * pitch + k * stride]);
    }
  }

  template <typename Stored>
  void store_table(Stored* table) {
    transpose<Vec>(results_.view(), MatrixView<Stored>{table, codewords_}, codewords_, size_);
  }

  void pool() {
    if (!lanes_are_features_) {
      transpose<Vec>(weights_.view(), weights_transposed_.view(), codewords_, size_);
    }
    const auto left = (lanes_are_features_ ? weights_ : x_).view();
    const auto right = (lanes_are_features_ ? x_ : weights_transposed_).view();
    const auto multiply = [&]<typename Tile>() {
      for_each_micro_tile<Tile>(codewords_, [&](int64_t row, int64_t column) {
        Tile accumulators;
        accumulators.add_product(left[row], left.pitch, 1, right[0] + column, right.pitch, size_);
        accumulators.add_to(pooled_, row, column);
      });
    };
    // Few codewords would leave the second vector of each row empty.
    if (!lanes_are_features_ && codewords_ <= kLanes) {
      multiply.template operator()<MicroTile<Vec, 1>>();
    } else {
      multiply.template operator()<Accumulators>();
    }
  }

  // Overwrites x_ with its gradient.
  template <bool kLanesAreFeatures>
  void backproject() {
    const bool has_weights = steps_.has_weights;
    const auto x = x_.view();
    const Real* const weight_sums = weight_sums_[0];
    for_each_micro_tile(size_, [&](int64_t first_row, int64_t first_column) {
      Accumulators accumulators;
      const auto add = [&](const Matrix<Real>& matrix, const Matrix<Real>& table) {
        const Matrix<Real>& left = kLanesAreFeatures ? table : matrix;
        const Matrix<Real>& right = kLanesAreFeatures ? matrix : table;
        accumulators.add_product(left[0] + first_row, 1, left.pitch(), right[0] + first_column,
                                 right.pitch(), codewords_);
      };
      if (steps_.has_gradient) add(gradient_, assignments_);
      if (has_weights) add(deltas_, weights_);
      accumulators.for_each([&](int row, int column, Vec& sum) {
        Real* const to = x[first_row + row] + first_column + column;
        if (has_weights) {
          const Vec weight_sum = kLanesAreFeatures ? Vec(weight_sums[first_row + row])
                                                   : Vec::load(weight_sums + first_column + column);
          sum = multiply_add(weight_sum, Vec::load(to), sum);
        }
        sum.store(to);
      });
    });
  }

  void store_grad_x() {
    const MatrixView<T> to{&p_.grad_x(image_, first_, 0),
                           p_.is_nchw() ? p_.grad_x.strides[2] : features_};
    const int64_t rows = lanes_are_features_ ? size_ : features_;
    const int64_t columns = lanes_are_features_ ? features_ : size_;
    if (p_.is_nchw() == lanes_are_features_) return transpose<Vec>(x_.view(), to, rows, columns);
    for (int64_t row = 0; row < rows; ++row) {
      if (p_.is_nchw()) prefetch_next_tile(to[row]);
      convert<Vec>(x_[row], to[row], columns);
    }
  }

  const Params<T>& p_;
  const std::vector<Real>& centre_;
  const Matrix<Real>& deltas_;
  Steps steps_ = Steps::of(p_);
  int64_t features_ = p_.sizes.features;
  int64_t codewords_ = p_.sizes.codewords;
  bool lanes_are_features_ = wants_features_in_lanes(p_);

  int64_t image_ = 0;
  std::vector<Entry> entries_ = std::vector<Entry>(codewords_);
  Matrix<Real> gradient_{codewords_, features_};
  Matrix<Real> pooled_ = features_by(codewords_);

  // Of the current tile. The padding and positions from size_ on hold garbage that reaches no
  // result.
  int64_t first_ = 0;
  int64_t size_ = 0;
  std::span<const T> to_prefetch_[2];
  Matrix<Real> x_ = features_by(kCpuTile);  // centred
  Matrix<Real> squared_norms_{1, kCpuTile};
  Matrix<Real> weight_sums_{1, kCpuTile};
  Matrix<Real> products_{codewords_, kCpuTile};
  Matrix<Real> given_{codewords_, kCpuTile};
  Matrix<Real> results_{codewords_, kCpuTile};
  Matrix<Real> assignments_{codewords_, kCpuTile};
  Matrix<Real> weights_{codewords_, kCpuTile};
  // Workspaces of pool() and end_split().
  Matrix<Real> weights_transposed_{kCpuTile, codewords_};
  Matrix<Real> pooled_transposed_{lanes_are_features_ ? 0 : codewords_, features_};
  Matrix<Real> row_{1, features_};
};

}  // namespace encoding_ops::kernels::encoding
