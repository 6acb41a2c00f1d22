// Lanes are adjacent pixels. A tile of a few channels is copied into rows, whatever its layout.
#include "kernels/core/cpu/rows.h"
#include "kernels/correlation/channelnorm.h"

namespace encoding_ops::kernels::correlation {
namespace {

constexpr int64_t kTilePixels = 256;
constexpr int64_t kTileChannels = 16;

// The three steps for any degree, each over `count` pixels.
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
                           const Real* incoming, int64_t count) const {
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t i = 0; i < count; ++i) {
        values[c][i] = incoming[i] * norm.slope(values[c][i], norms[i]);
      }
    }
  }
};

// The same for degree 2.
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
    bool is_any_out = false;
    for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
      Vec least = 1;
      Vec largest = 1;
      const Real* const from = sums;  // stores cannot alias locals
      Real* const to = norms;
      for (int64_t i = 0, end = count; i < end; i += Vec::kLanes) {
        const Vec sum = Vec::load(from + i);
        sqrt(sum).store(to + i);
        least = min(sum, least);
        largest = max(sum, largest);
      }
      is_any_out = any_greater(Vec(Norm<Real>::kLeastSafeSum), least) ||
                   any_greater(largest, Vec(Norm<Real>::kLargest));
    });
    return is_any_out;
  }

  void turn_into_gradients(Matrix<Real> values, int64_t channels, const Real* norms,
                           const Real* incoming, int64_t count) const {
    for_each_vector(count, [=]<typename Vec>(int64_t i) {
      const Vec norm = Vec::load(norms + i);
      const Vec inverse = if_greater(Vec(Norm<Real>::kLeastNormal), norm, Vec(0), reciprocal(norm));
      const Vec gradient = Vec::load(incoming + i);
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

// One thread's buffers, and what both passes do with them.
template <typename T, typename Steps>
class Tile {
  using Real = Compute<T>;

 public:
  Tile(const CpuContext& context, const View<const T, 3>& input, const Steps& steps)
      : context_(context), input_(input), steps_(steps) {}

  void write_norms(int64_t image, Span pixels, const View<T, 2>& output) {
    find_norms(image, pixels);
    copy_matrix(context_, norms_.all(), Matrix<T>{&output(image, pixels.begin), 0}, 1,
                pixels.size());
  }

  void write_gradients(int64_t image, Span pixels, const NormBackwardParams<T>& params) {
    find_norms(image, pixels);
    const View<const T, 2>& incoming = params.grad_output;
    copy_matrix(context_, Matrix<const T>{&incoming(image, pixels.begin), 0, incoming.strides[1]},
                incoming_.all(), 1, pixels.size());
    for_each_chunk(input_.sizes[1], kTileChannels, [&](Span channels) {
      if (input_.sizes[1] > kTileChannels) load(image, channels, pixels);  // else still there
      steps_.turn_into_gradients(values_.all(), channels.size(), norms_[0], incoming_[0],
                                 pixels.size());
      copy_matrix(context_, values_.all(), corner(params.grad_input, image, channels, pixels),
                  channels.size(), pixels.size());
    });
  }

 private:
  template <typename Element>
  static Matrix<Element> corner(const View<Element, 3>& map, int64_t image, Span channels,
                                Span pixels) {
    return {&map(image, channels.begin, pixels.begin), map.strides[1], map.strides[2]};
  }

  void load(int64_t image, Span channels, Span pixels) {
    copy_matrix(context_, corner(input_, image, channels, pixels), values_.all(), channels.size(),
                pixels.size());
  }

  void find_norms(int64_t image, Span pixels) {
    sums_.clear();
    for_each_chunk(input_.sizes[1], kTileChannels, [&](Span channels) {
      load(image, channels, pixels);
      steps_.add_terms(values_.all(), channels.size(), sums_[0], pixels.size());
    });
    if (!steps_.take_roots(sums_[0], norms_[0], pixels.size())) return;
    for (int64_t i = 0; i < pixels.size(); ++i) {
      if (!Norm<Real>::is_out_of_range(sums_[0][i])) continue;
      norms_[0][i] = steps_.norm.rescaled(
          input_.sizes[1], [&](int64_t c) { return widen(input_(image, c, pixels.begin + i)); });
    }
  }

  const CpuContext& context_;
  const View<const T, 3>& input_;
  Steps steps_;
  Rows<Real> values_{kTileChannels, kTilePixels};
  Rows<Real> norms_{1, kTilePixels};
  Rows<Real> sums_{1, kTilePixels};
  Rows<Real> incoming_{1, kTilePixels};
};

// Calls visit(tile, image, pixels) on several threads.
template <typename T, typename Visit>
void for_each_tile(const CpuContext& context, const View<const T, 3>& input, int64_t degree,
                   const Visit& visit) {
  using Real = Compute<T>;
  const int64_t pixels = input.sizes[2];
  const auto run = [&]<typename Steps>(const Steps& steps) {
    parallel_rows(
        context, {0, input.sizes[0]}, ceil_div(pixels, kTilePixels),
        cost_of(input.sizes[1], std::min(pixels, kTilePixels)), [&] {
          return
              [&, tile = Tile<T, Steps>(context, input, steps)](int64_t image, Span tiles) mutable {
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
