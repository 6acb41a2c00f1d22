// channelnorm on the CPU.
//
// A thread owns tiles of 256 pixels. It copies 16 channels of a tile at a time into rows of the
// compute type, so the arithmetic is the same for every dtype and layout. SIMD lanes are adjacent
// pixels, so the sum over the channels needs no reduction across lanes.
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

// One thread's buffers, and the forward and backward pass over a tile.
template <typename T, typename NormOps>
class Tile {
  using Real = Compute<T>;

 public:
  Tile(const CpuContext& context, const View<const T, 3>& input, const NormOps& ops)
      : context_(context), input_(input), ops_(ops) {}

  void write_norms(int64_t image, Span pixels, const View<T, 2>& output) {
    compute_norms(image, pixels);
    copy_matrix(context_, norms_.all(), Matrix<T>{&output(image, pixels.begin), 0}, 1,
                pixels.size());
  }

  void write_gradients(int64_t image, Span pixels, const NormBackwardParams<T>& params) {
    compute_norms(image, pixels);
    const View<const T, 2>& grad_output = params.grad_output;
    copy_matrix(context_,
                Matrix<const T>{&grad_output(image, pixels.begin), 0, grad_output.strides[1]},
                grad_output_.all(), 1, pixels.size());
    for_each_chunk(input_.sizes[1], kTileChannels, [&](Span channels) {
      // A single chunk of channels is still in values_.
      if (input_.sizes[1] > kTileChannels) load(image, channels, pixels);
      ops_.turn_into_gradients(values_.all(), channels.size(), norms_[0], grad_output_[0],
                               pixels.size());
      copy_matrix(context_, values_.all(), tile_of(params.grad_input, image, channels, pixels),
                  channels.size(), pixels.size());
    });
  }

 private:
  template <typename Element>
  static Matrix<Element> tile_of(const View<Element, 3>& map, int64_t image, Span channels,
                                 Span pixels) {
    return {&map(image, channels.begin, pixels.begin), map.strides[1], map.strides[2]};
  }

  void load(int64_t image, Span channels, Span pixels) {
    copy_matrix(context_, tile_of(input_, image, channels, pixels), values_.all(), channels.size(),
                pixels.size());
  }

  void compute_norms(int64_t image, Span pixels) {
    sums_.clear();
    for_each_chunk(input_.sizes[1], kTileChannels, [&](Span channels) {
      load(image, channels, pixels);
      ops_.add_terms(values_.all(), channels.size(), sums_[0], pixels.size());
    });
    if (!ops_.take_roots(sums_[0], norms_[0], pixels.size())) return;
    for (int64_t i = 0; i < pixels.size(); ++i) {
      if (!Norm<Real>::is_out_of_range(sums_[0][i])) continue;
      norms_[0][i] = ops_.norm.rescaled(
          input_.sizes[1], [&](int64_t c) { return widen(input_(image, c, pixels.begin + i)); });
    }
  }

  const CpuContext& context_;
  const View<const T, 3>& input_;
  NormOps ops_;
  Rows<Real> values_{kTileChannels, kTilePixels};
  Rows<Real> norms_{1, kTilePixels};
  Rows<Real> sums_{1, kTilePixels};
  Rows<Real> grad_output_{1, kTilePixels};
};

// Calls visit(tile, image, pixels) on several threads.
template <typename T, typename Visit>
void for_each_tile(const CpuContext& context, const View<const T, 3>& input, int64_t degree,
                   const Visit& visit) {
  using Real = Compute<T>;
  const int64_t pixels = input.sizes[2];
  const auto run = [&]<typename NormOps>(const NormOps& ops) {
    parallel_rows(
        context, {0, input.sizes[0]}, ceil_div(pixels, kTilePixels),
        cost_of(input.sizes[1], std::min(pixels, kTilePixels)), [&] {
          return
              [&, tile = Tile<T, NormOps>(context, input, ops)](int64_t image, Span tiles) mutable {
                for (int64_t i = tiles.begin; i < tiles.end; ++i) {
                  visit(tile, image, {i * kTilePixels, std::min((i + 1) * kTilePixels, pixels)});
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
  for_each_tile(context, params.input, params.degree, [&](auto& tile, int64_t image, Span pixels) {
    tile.write_norms(image, pixels, params.output);
  });
}

template <typename T>
void channel_norm_backward(const CpuContext& context, const NormBackwardParams<T>& params) {
  for_each_tile(context, params.input, params.degree, [&](auto& tile, int64_t image, Span pixels) {
    tile.write_gradients(image, pixels, params);
  });
}

#define INSTANTIATE(T)                                                 \
  template void channel_norm(const CpuContext&, const NormParams<T>&); \
  template void channel_norm_backward(const CpuContext&, const NormBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
