// channelnorm on the CPU.
//
// A thread owns tiles of 256 pixels, from one image or from several small ones. It copies 16
// channels of a tile at a time into rows of the compute type, so the arithmetic is the same for
// every dtype and layout. SIMD lanes are adjacent pixels, so the sum over the channels needs no
// reduction across lanes. Only the squares of many adjacent channels are summed in place, with
// channels in the lanes.
#include "kernels/core/cpu/rows.h"
#include "kernels/correlation/channelnorm.h"

namespace encoding_ops::kernels::correlation {
namespace {

constexpr int64_t kTilePixels = 256;
constexpr int64_t kTileChannels = 16;

// The arithmetic on `count` pixels of a tile, for any degree.
template <typename Real>
struct AnyDegree {
  Norm<Real> norm;

  void add_terms(Matrix<Real> values, int64_t channels, Real* sums, int64_t count) const {
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t i = 0; i < count; ++i) sums[i] += norm.term(values[c][i]);
    }
  }

  // Returns whether a sum may be out of range.
  bool take_roots(const Real* sums, Real* norms, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) norms[i] = norm.of_sum(sums[i]);
    return true;
  }

  void turn_into_gradients(Matrix<Real> values, int64_t channels, const Real* norms,
                           const Real* grad_output, int64_t count) const {
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t i = 0; i < count; ++i) {
        values[c][i] = grad_output[i] * norm.slope(values[c][i], norms[i]);
      }
    }
  }
};

// The same for degree 2, vectorized.
template <typename Real>
struct Euclidean {
  Norm<Real> norm{2};
  const CpuContext& context;

  void add_terms(Matrix<Real> values, int64_t channels, Real* sums, int64_t count) const {
    for_each_vector(count, [=]<typename Vec>(int64_t i) {
      Vec sum = Vec::load(sums + i);
      for (int64_t c = 0; c < channels; ++c) {
        const Vec value = Vec::load(values[c] + i);
        sum = multiply_add(value, value, sum);
      }
      sum.store(sums + i);
    });
  }

  bool take_roots(const Real* sums, Real* norms, int64_t count) const {
    bool any_out_of_range = false;
    for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
      Vec min_sum = 1;
      Vec max_sum = 1;
      const Real* const from = sums;  // local copies stay in registers across the stores
      Real* const to = norms;
      for (int64_t i = 0, end = count; i < end; i += Vec::kLanes) {
        const Vec sum = Vec::load(from + i);
        sqrt(sum).store(to + i);
        min_sum = min(sum, min_sum);
        max_sum = max(sum, max_sum);
      }
      any_out_of_range = any_greater(Vec(Norm<Real>::kMinSafeSum), min_sum) ||
                         any_greater(max_sum, Vec(Norm<Real>::kMaxFinite));
    });
    return any_out_of_range;
  }

  void turn_into_gradients(Matrix<Real> values, int64_t channels, const Real* norms,
                           const Real* grad_output, int64_t count) const {
    for_each_vector(count, [=]<typename Vec>(int64_t i) {
      const Vec norm = Vec::load(norms + i);
      const Vec inverse = if_greater(Vec(Norm<Real>::kMinNormal), norm, Vec(0), reciprocal(norm));
      const Vec gradient = Vec::load(grad_output + i);
      for (int64_t c = 0; c < channels; ++c) {
        (Vec::load(values[c] + i) * inverse * gradient).store(values[c] + i);
      }
    });
  }

 private:
  void for_each_vector(int64_t count, const auto& body) const {
    kernels::for_each_vector<Real>(context, count, body);
  }
};

// The same pixels of some images.
struct Region {
  Span images;
  Span pixels;

  [[nodiscard]] int64_t size() const { return images.size() * pixels.size(); }
};

template <typename T>
View<T, 3> with_one_channel(const View<T, 2>& map) {
  return {map.data, {map.sizes[0], 1, map.sizes[1]}, {map.strides[0], 0, map.strides[1]}};
}

// One thread's buffers, and the forward and backward pass over a tile.
template <typename T, typename NormOps>
class Tile {
  using Real = Compute<T>;

 public:
  Tile(const CpuContext& context, const View<const T, 3>& input, const NormOps& ops)
      : context_(context), input_(input), ops_(ops) {}

  void write_norms(const Region& region, const View<T, 2>& output) {
    compute_norms(region);
    store(region, norms_, with_one_channel(output), {0, 1});
  }

  void write_gradients(const Region& region, const NormBackwardParams<T>& params) {
    compute_norms(region);
    load(region, with_one_channel(params.grad_output), {0, 1}, grad_output_);
    for_each_chunk(input_.sizes[1], kTileChannels, [&](Span channels) {
      // A single chunk of channels is still in values_.
      if (input_.sizes[1] > kTileChannels) load(region, input_, channels, values_);
      ops_.turn_into_gradients(values_.all(), channels.size(), norms_[0], grad_output_[0],
                               region.size());
      store(region, values_, params.grad_input, channels);
    });
  }

 private:
  template <typename Element>
  static Matrices<Element> part_of(const View<Element, 3>& map, const Region& region,
                                   Span channels) {
    Element* const first = &map(region.images.begin, channels.begin, region.pixels.begin);
    return {{first, map.strides[1], map.strides[2]}, map.strides[0]};
  }

  void load(const Region& region, const View<const T, 3>& map, Span channels, Rows<Real>& to) {
    copy_matrices(context_, part_of(map, region, channels),
                  Matrices<Real>{to.all(), region.pixels.size()}, region.images.size(),
                  channels.size(), region.pixels.size());
  }

  void store(const Region& region, Rows<Real>& from, const View<T, 3>& map, Span channels) {
    copy_matrices(context_, Matrices<Real>{from.all(), region.pixels.size()},
                  part_of(map, region, channels), region.images.size(), channels.size(),
                  region.pixels.size());
  }

  void compute_norms(const Region& region) {
    sums_.clear();
    if (ops_.norm.degree == 2 && input_.strides[1] == 1 && input_.sizes[1] > kTileChannels) {
      sum_squares_in_place(region);
    } else {
      for_each_chunk(input_.sizes[1], kTileChannels, [&](Span channels) {
        load(region, input_, channels, values_);
        ops_.add_terms(values_.all(), channels.size(), sums_[0], region.size());
      });
    }
    if (!ops_.take_roots(sums_[0], norms_[0], region.size())) return;
    for (int64_t i = 0; i < region.size(); ++i) {
      if (!Norm<Real>::is_out_of_range(sums_[0][i])) continue;
      const int64_t image = region.images.begin + i / region.pixels.size();
      const int64_t pixel = region.pixels.begin + i % region.pixels.size();
      norms_[0][i] = ops_.norm.rescaled(input_.sizes[1],
                                        [&](int64_t c) { return widen(input_(image, c, pixel)); });
    }
  }

  void sum_squares_in_place(const Region& region) {
    for_best_instruction_set<Real>(context_, [&]<typename Vec>(std::type_identity<Vec>) {
      const int64_t channels = input_.sizes[1];
      Real* to = sums_[0];
      for (int64_t image = region.images.begin; image < region.images.end; ++image) {
        for (int64_t pixel = region.pixels.begin; pixel < region.pixels.end; ++pixel) {
          const T* const values = &input_(image, 0, pixel);
          Vec squares = 0;
          int64_t c = 0;
          for (; c + Vec::kLanes <= channels; c += Vec::kLanes) {
            squares = multiply_add(Vec::load(values + c), Vec::load(values + c), squares);
          }
          Real sum = squares.sum();
          for (; c < channels; ++c) sum += widen(values[c]) * widen(values[c]);
          *to++ = sum;
        }
      }
    });
  }

  const CpuContext& context_;
  const View<const T, 3>& input_;
  NormOps ops_;
  Rows<Real> values_{std::min(input_.sizes[1], kTileChannels), kTilePixels};
  Rows<Real> norms_{1, kTilePixels};
  Rows<Real> sums_{1, kTilePixels};
  Rows<Real> grad_output_{1, kTilePixels};
};

// Calls visit(tile, region) on several threads.
template <typename T, typename Visit>
void for_each_tile(const CpuContext& context, const View<const T, 3>& input, int64_t degree,
                   const Visit& visit) {
  using Real = Compute<T>;
  const int64_t images = input.sizes[0];
  const int64_t pixels = input.sizes[2];
  const int64_t stack = std::max<int64_t>(kTilePixels / pixels, 1);
  const auto run = [&]<typename NormOps>(const NormOps& ops) {
    parallel_rows(
        context, {0, ceil_div(images, stack)}, ceil_div(pixels, kTilePixels),
        cost_of(input.sizes[1], kTilePixels), [&] {
          return
              [&, tile = Tile<T, NormOps>(context, input, ops)](int64_t index, Span tiles) mutable {
                for (int64_t i = tiles.begin; i < tiles.end; ++i) {
                  visit(tile, Region{{index * stack, std::min((index + 1) * stack, images)},
                                     {i * kTilePixels, std::min((i + 1) * kTilePixels, pixels)}});
                }
              };
        });
  };
  degree == 2 ? run(Euclidean<Real>{.context = context})
              : run(AnyDegree<Real>{{static_cast<Real>(degree)}});
}

}  // namespace

template <typename T>
void channel_norm(const CpuContext& context, const NormParams<T>& params) {
  for_each_tile(context, params.input, params.degree,
                [&](auto& tile, const Region& region) { tile.write_norms(region, params.output); });
}

template <typename T>
void channel_norm_backward(const CpuContext& context, const NormBackwardParams<T>& params) {
  for_each_tile(context, params.input, params.degree,
                [&](auto& tile, const Region& region) { tile.write_gradients(region, params); });
}

#define INSTANTIATE(T)                                                 \
  template void channel_norm(const CpuContext&, const NormParams<T>&); \
  template void channel_norm_backward(const CpuContext&, const NormBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
