// The four steps of encoding.h on the CPU, for one tile of positions at a time. Vector lanes are
// positions, so that weighing never reduces across lanes.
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
  Matrix<Real> offsets;  // (K, D): centre - c, so that r = (x - centre) + offset

  template <typename T>
  explicit CentredCodewords(const Params<T>& p)
      : centre(p.sizes.features), offsets(p.sizes.codewords, p.sizes.features) {
    const auto [images, positions, features, codewords] = p.sizes;
    for (int64_t d = 0; d < features; ++d) {
      NearestValue<Real> nearest{FeatureSamples<T>::of(p, d).offset()};
      for (int64_t k = 0; k < codewords; ++k) nearest.show(offsets[k][d] = p.codewords.get(k, d));
      centre[d] = nearest.value();
    }
    for (int64_t k = 0; k < codewords; ++k) {
      for (int64_t d = 0; d < features; ++d) offsets[k][d] = centre[d] - offsets[k][d];
    }
  }
};

template <typename T, typename Vec>
class CpuTile {
  using Real = Compute<T>;
  using Product = Block<Vec>;
  static constexpr int kLanes = Vec::kLanes;
  static constexpr int kPerCacheLine = 64 / sizeof(T);

 public:
  CpuTile(const Params<T>& params, const CentredCodewords<Real>& codewords)
      : p_(params), centre_(codewords.centre), offsets_(codewords.offsets) {
    for (int64_t k = 0; k < codewords_; ++k) entries_[k].scale = p_.scale.get(k);
  }

  // Starts a run of tiles from one image.
  void begin(int64_t image) {
    image_ = image;
    if (steps_.has_weights) pooled_.clear();
    for (int64_t k = 0; k < codewords_; ++k) {
      p_.grad_encoded.with_pointer(
          [&](const auto* row) { convert<Vec>(row, gradient_[k], features_); }, image, k, 0);
      Entry& entry = entries_[k];
      entry.constant = dot<Vec>(directions()[k], offsets_[k], features_);
      entry.share_total = entry.weight_total = entry.grad_scale_total = 0;
    }
  }

  void process(int64_t first_position) {
    first_ = first_position;
    size_ = std::min<int64_t>(kCpuTile, p_.sizes.positions - first_);
    if (!p_.planar()) plan_prefetching();
    if (steps_.reads_x()) load_x();
    if (steps_.projects) project();
    if (steps_.projects && !steps_.has_gradient) finish_distances();
    weigh_tile();
    if (steps_.pools && steps_.has_weights) pool();
    if (steps_.spreads) {
      spread();
      store_grad_x();
    }
  }

  // The run's part of the pooled (K, D) sum, and of the scale's gradient.
  void end(Real* pooled, Real* grad_scale) {
    if (steps_.pools && steps_.has_weights) {
      transpose<Vec>(pooled_.pitched(), flipped_.pitched(), features_, codewords_);
    }
    for (int64_t k = 0; k < codewords_; ++k) {
      grad_scale[k] = entries_[k].grad_scale_total.sum();
      if (!steps_.pools) continue;
      const Vec weight = entries_[k].weight_total.sum();
      const Vec share = entries_[k].share_total.sum();
      for (int64_t d = 0; d < features_; d += kLanes) {
        Vec sum = 0;
        if (steps_.has_weights)
          sum = multiply_add(weight, Vec::load(offsets_[k] + d), Vec::load(flipped_[k] + d));
        if (steps_.has_gradient) sum = multiply_add(share, Vec::load(gradient_[k] + d), sum);
        sum.store(flipped_[k] + d);
      }
      std::copy_n(flipped_[k], features_, pooled + k * features_);
    }
  }

 private:
  struct alignas(sizeof(Vec)) Entry {
    Vec share = 0;
    Vec weight = 0;
    Vec grad_scale = 0;
    Vec share_total = 0;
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
    void each(const Function& function) {
      for (int64_t k = 0; k < tile.codewords_; ++k) function(k);
    }
    template <typename Function>
    Vec sum(const Function& function) {
      Vec total = 0;
      each([&](int64_t k) { total = total + function(k); });
      return total;
    }
    template <typename Function>
    Vec max(const Function& function) {
      Vec largest = std::numeric_limits<Real>::lowest();
      each([&](int64_t k) {
        const Vec value = function(k);
        largest = if_nonpositive(largest - value, value, largest);
      });
      return largest;
    }

    [[nodiscard]] Vec projection(int64_t k) const {
      const Vec product = Vec::load(tile.products_[k] + first);
      return tile.steps_.has_gradient ? product + tile.entries_[k].constant : product;
    }
    [[nodiscard]] Vec given(int64_t k) const { return Vec::load(tile.given_[k] + first); }
    [[nodiscard]] Vec scale(int64_t k) const { return tile.entries_[k].scale; }
    void put(int64_t k, const Vec& value) { value.store(tile.results_[k] + first); }
    Vec& share(int64_t k) { return tile.entries_[k].share; }
    Vec& weight(int64_t k) { return tile.entries_[k].weight; }
    Vec& grad_scale(int64_t k) { return tile.entries_[k].grad_scale; }
  };

  // What x is multiplied with in projecting.
  [[nodiscard]] const Matrix<Real>& directions() const {
    return steps_.has_gradient ? gradient_ : offsets_;
  }

  void load_x() {
    if (!p_.planar()) {
      return transpose<Vec>(Pitched<const T>{&p_.x(image_, first_, 0), features_}, x_.pitched(),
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

  // The hardware does not follow hundreds of rows at once.
  void prefetch_next_tile(const T* row) const {
    if (first_ + int64_t{2} * kCpuTile >= p_.sizes.positions) return;
    for (int i = kPerCacheLine; i <= kCpuTile; i += kPerCacheLine) {
      __builtin_prefetch(row + kCpuTile + i - 1, 0, 2);
    }
  }

  // With adjacent features, a tile is one run of memory. The products ask for it bit by bit, so
  // that it arrives while they compute: the next tile of x, and this one of its gradient.
  void plan_prefetching() {
    const int64_t start = (image_ * p_.sizes.positions + first_) * features_;
    const int64_t next = start + size_ * features_;
    const int64_t end = p_.sizes.images * p_.sizes.positions * features_;
    wanted_[0] = {p_.x.data + next, p_.x.data + std::min(next + kCpuTile * features_, end)};
    if (steps_.spreads) wanted_[1] = {p_.grad_x.data + start, p_.grad_x.data + next};
  }

  void prefetch_ahead() {
    constexpr int kLinesAtOnce = 4;
    for (auto& wanted : wanted_) {
      for (int line = 0; line < kLinesAtOnce && wanted.size() >= kPerCacheLine; ++line) {
        __builtin_prefetch(wanted.data(), 0, 2);
        wanted = wanted.subspan(kPerCacheLine);
      }
    }
  }

  void project() {
    constexpr int64_t kDepth = 64;  // fits the L1 cache, and short sums round less
    products_.clear();
    squared_norms_.clear();
    for (int64_t d = 0; d < features_; d += kDepth) {
      const int64_t depth = std::min(kDepth, features_ - d);
      for (int i = 0; i < kCpuTile; i += Product::kColumns) {
        for (int64_t k = 0; k < codewords_; k += Product::kRows) {
          prefetch_ahead();
          Product block;
          block.add_product(directions()[k] + d, offsets_.pitch(), 1, x_[d] + i, x_.pitch(), depth);
          block.add_to(products_, k, i);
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

  // Turns the products into distances.
  void finish_distances() {
    for (int64_t k = 0; k < codewords_; ++k) {
      Real* const distances = products_[k];
      const Real constant = entries_[k].constant;
      const Real least_trusted = kCancellationShare<T> * constant;
      Vec least = least_trusted;
      for (int i = 0; i < size_; i += kLanes) {
        const Vec distance =
            Vec::load(squared_norms_[0] + i) + multiply_add(Vec::load(distances + i), 2, constant);
        distance.store(distances + i);
        least = min(distance, least);
      }
      if (!any_greater(Vec(least_trusted), least)) continue;
      for (int i = 0; i < size_; ++i) {
        if (distances[i] < least_trusted) distances[i] = direct_distance(p_, image_, first_ + i, k);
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
        entry.share.store(shares_[k] + first);
        entry.weight.store(weights_[k] + first);
        weight_sum = weight_sum + entry.weight;
        const auto add = [&](Vec& total, const Vec& term) {
          total = total + if_nonpositive(beyond_end, term, 0);
        };
        add(entry.share_total, entry.share);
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
      return transpose<Vec>(Pitched<const Stored>{table, pitch}, given_.pitched(), size_,
                            codewords_);
    }
    for (int64_t k = 0; k < codewords_; ++k) {
      for (int64_t i = 0; i < size_; ++i) given_[k][i] = widen(table[i * pitch + k * stride]);
    }
  }

  template <typename Stored>
  void store_table(Stored* table) {
    transpose<Vec>(results_.pitched(), Pitched<Stored>{table, codewords_}, codewords_, size_);
  }

  void pool() {
    transpose<Vec>(weights_.pitched(), table_.pitched(), codewords_, size_);
    for (int64_t d = 0; d < features_; d += Product::kRows) {
      for (int64_t k = 0; k < codewords_; k += Product::kColumns) {
        prefetch_ahead();
        Product block;
        block.add_product(x_[d], x_.pitch(), 1, table_[0] + k, table_.pitch(), size_);
        block.add_to(pooled_, d, k);
      }
    }
  }

  // Turns x_ into its gradient.
  void spread() {
    for (int64_t d = 0; d < features_; d += Product::kRows) {
      for (int i = 0; i < size_; i += Product::kColumns) {
        prefetch_ahead();
        Product block;
        const auto add = [&](const Matrix<Real>& vectors, const Matrix<Real>& factors) {
          block.add_product(vectors[0] + d, 1, vectors.pitch(), factors[0] + i, factors.pitch(),
                            codewords_);
        };
        if (steps_.has_gradient) add(gradient_, shares_);
        if (steps_.has_weights) add(offsets_, weights_);
        block.for_each([&](int row, int column, Vec& sum) {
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
    if (p_.planar()) {
      for (int64_t d = 0; d < features_; ++d) {
        T* const row = &p_.grad_x(image_, first_, d);
        prefetch_next_tile(row);
        convert<Vec>(x_[d], row, size_);
      }
      return;
    }
    transpose<Vec>(x_.pitched(), Pitched<T>{&p_.grad_x(image_, first_, 0), features_}, features_,
                   size_);
  }

  const Params<T>& p_;
  const std::vector<Real>& centre_;
  const Matrix<Real>& offsets_;
  Steps steps_ = Steps::of(p_);
  int64_t features_ = p_.sizes.features;
  int64_t codewords_ = p_.sizes.codewords;

  int64_t image_ = 0;
  std::vector<Entry> entries_ = std::vector<Entry>(codewords_);
  Matrix<Real> gradient_{codewords_, features_};
  Matrix<Real> pooled_{features_, codewords_};

  // Of the tile. Padding and the columns from size_ on hold anything, and reach no result.
  int64_t first_ = 0;
  int64_t size_ = 0;
  std::span<const T> wanted_[2];         // what is left to prefetch
  Matrix<Real> x_{features_, kCpuTile};  // centred
  Matrix<Real> squared_norms_{1, kCpuTile};
  Matrix<Real> weight_sums_{1, kCpuTile};
  Matrix<Real> products_{codewords_, kCpuTile};
  Matrix<Real> given_{codewords_, kCpuTile};
  Matrix<Real> results_{codewords_, kCpuTile};
  Matrix<Real> shares_{codewords_, kCpuTile};
  Matrix<Real> weights_{codewords_, kCpuTile};
  // Two workspaces for transposing.
  Matrix<Real> table_{kCpuTile, codewords_};
  Matrix<Real> flipped_{codewords_, features_};
};

}  // namespace encoding_ops::kernels::encoding
