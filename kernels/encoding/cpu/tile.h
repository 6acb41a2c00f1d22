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
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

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
      : centre(p.sizes.features), deltas(p.sizes.codewords, p.sizes.features) {
    const auto [images, positions, features, codewords] = p.sizes;
    for (int64_t d = 0; d < features; ++d) {
      NearestValue<Real> nearest{FeatureSamples<T>::of(p, d).common_offset()};
      for (int64_t k = 0; k < codewords; ++k) nearest.update(deltas[k][d] = p.codewords.get(k, d));
      centre[d] = nearest.value();
    }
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
  static constexpr int kPerCacheLine = 64 / sizeof(T);

 public:
  CpuTile(const Params<T>& params, const CentredCodewords<Real>& codewords)
      : p_(params), centre_(codewords.centre), deltas_(codewords.deltas) {
    for (int64_t k = 0; k < codewords_; ++k) entries_[k].scale = p_.scale.get(k);
  }

  // Starts a split (splits.h) of this image.
  void begin_split(int64_t image) {
    image_ = image;
    if (steps_.has_weights) pooled_.clear();
    for (int64_t k = 0; k < codewords_; ++k) {
      p_.grad_encoded.with_pointer(
          [&](const auto* row) { convert<Vec>(row, gradient_[k], features_); }, image, k, 0);
      Entry& entry = entries_[k];
      entry.constant = dot<Vec>(directions()[k], deltas_[k], features_);
      entry.assignment_total = entry.weight_total = entry.grad_scale_total = 0;
    }
  }

  void process(int64_t first_position) {
    first_ = first_position;
    size_ = std::min<int64_t>(kCpuTile, p_.sizes.positions - first_);
    if (!p_.is_nchw()) plan_prefetching();
    if (steps_.reads_x()) load_x();
    if (steps_.projects) project();
    if (steps_.projects && !steps_.has_gradient) finish_distances();
    weigh_tile();
    if (steps_.pools && steps_.has_weights) pool();
    if (steps_.backprojects) {
      backproject();
      store_grad_x();
    }
  }

  // Writes the split's partial sums: the pooled (K, D) matrix, and the scale's gradient.
  void end_split(Real* pooled, Real* grad_scale) {
    if (steps_.pools && steps_.has_weights) {
      transpose<Vec>(pooled_.view(), pooled_transposed_.view(), features_, codewords_);
    }
    for (int64_t k = 0; k < codewords_; ++k) {
      grad_scale[k] = entries_[k].grad_scale_total.sum();
      if (!steps_.pools) continue;
      const Vec weight = entries_[k].weight_total.sum();
      const Vec assignment = entries_[k].assignment_total.sum();
      for (int64_t d = 0; d < features_; d += kLanes) {
        Vec sum = 0;
        if (steps_.has_weights)
          sum =
              multiply_add(weight, Vec::load(deltas_[k] + d), Vec::load(pooled_transposed_[k] + d));
        if (steps_.has_gradient) sum = multiply_add(assignment, Vec::load(gradient_[k] + d), sum);
        sum.store(pooled_transposed_[k] + d);
      }
      std::copy_n(pooled_transposed_[k], features_, pooled + k * features_);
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
    constexpr int64_t kDepth = 64;  // fits the L1 cache, and short sums round less
    products_.clear();
    squared_norms_.clear();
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

      Vec beyond_end = 0;  // positive in lanes that hold no position
      for (int lane = 0; lane < kLanes; ++lane) beyond_end.set(lane, first + lane + 1 - size_);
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
    transpose<Vec>(weights_.view(), weights_transposed_.view(), codewords_, size_);
    for (int64_t d = 0; d < features_; d += Accumulators::kRows) {
      for (int64_t k = 0; k < codewords_; k += Accumulators::kColumns) {
        prefetch_ahead();
        Accumulators accumulators;
        accumulators.add_product(x_[d], x_.pitch(), 1, weights_transposed_[0] + k,
                                 weights_transposed_.pitch(), size_);
        accumulators.add_to(pooled_, d, k);
      }
    }
  }

  // Overwrites x_ with its gradient.
  void backproject() {
    for (int64_t d = 0; d < features_; d += Accumulators::kRows) {
      for (int i = 0; i < size_; i += Accumulators::kColumns) {
        prefetch_ahead();
        Accumulators accumulators;
        const auto add = [&](const Matrix<Real>& matrix, const Matrix<Real>& table) {
          accumulators.add_product(matrix[0] + d, 1, matrix.pitch(), table[0] + i, table.pitch(),
                                   codewords_);
        };
        if (steps_.has_gradient) add(gradient_, assignments_);
        if (steps_.has_weights) add(deltas_, weights_);
        accumulators.for_each([&](int row, int column, Vec& sum) {
          Real* const x = x_[d + row] + i + column;
          if (steps_.has_weights) {
            sum = multiply_add(Vec::load(weight_sums_[0] + i + column), Vec::load(x), sum);
          }
          sum.store(x);
        });
      }
    }
  }

  void store_grad_x() {
    if (p_.is_nchw()) {
      for (int64_t d = 0; d < features_; ++d) {
        T* const row = &p_.grad_x(image_, first_, d);
        prefetch_next_tile(row);
        convert<Vec>(x_[d], row, size_);
      }
      return;
    }
    transpose<Vec>(x_.view(), MatrixView<T>{&p_.grad_x(image_, first_, 0), features_}, features_,
                   size_);
  }

  const Params<T>& p_;
  const std::vector<Real>& centre_;
  const Matrix<Real>& deltas_;
  Steps steps_ = Steps::of(p_);
  int64_t features_ = p_.sizes.features;
  int64_t codewords_ = p_.sizes.codewords;

  int64_t image_ = 0;
  std::vector<Entry> entries_ = std::vector<Entry>(codewords_);
  Matrix<Real> gradient_{codewords_, features_};
  Matrix<Real> pooled_{features_, codewords_};

  // Of the current tile. The padding and columns from size_ on hold garbage that reaches no result.
  int64_t first_ = 0;
  int64_t size_ = 0;
  std::span<const T> to_prefetch_[2];
  Matrix<Real> x_{features_, kCpuTile};  // centred
  Matrix<Real> squared_norms_{1, kCpuTile};
  Matrix<Real> weight_sums_{1, kCpuTile};
  Matrix<Real> products_{codewords_, kCpuTile};
  Matrix<Real> given_{codewords_, kCpuTile};
  Matrix<Real> results_{codewords_, kCpuTile};
  Matrix<Real> assignments_{codewords_, kCpuTile};
  Matrix<Real> weights_{codewords_, kCpuTile};
  // Workspaces of pool() and end_split().
  Matrix<Real> weights_transposed_{kCpuTile, codewords_};
  Matrix<Real> pooled_transposed_{codewords_, features_};
};

}  // namespace encoding_ops::kernels::encoding
