// The kernels expand |x - c|² into three terms, so that the work becomes a GEMM. The terms can
// cancel, which loses digits in proportion to their size. Two things keep that loss small:
//
// - x and c are taken relative to a *centre* near x. In each feature it is the codeword value
//   nearest to x's common offset; a distant codeword would pull a mean away, but not this.
// - A distance that still comes out far smaller than its terms is recomputed directly.
//
// With delta = centre - c, a residual is (x - centre) + delta, and
//
//   |r|²   = |x - centre|² + 2 <x - centre, delta> + |delta|²
//   <G, r> =                   <x - centre, G>     + <G, delta>
//
// The kernels call the second operand of the middle term a *direction*. The last term is a
// *constant*, since it does not depend on the position.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/encoding/encoding.h"
#include "kernels/encoding/splits.h"

namespace encoding_ops::kernels::encoding {

// One feature of x, at the first, the middle and the last position of the batch.
template <typename T>
struct FeatureSamples {
  using Real = Compute<T>;

  T values[3] = {};

  ENCODING_HOST_DEVICE static FeatureSamples of(const Params<T>& p, int64_t d) {
    const auto [images, positions, features, codewords] = p.sizes;
    if (d >= features) return {};
    return {{p.x(0, 0, d), p.x(images / 2, positions / 2, d), p.x(images - 1, positions - 1, d)}};
  }

  // The offset that the samples share, if it dwarfs their differences. Otherwise, as with an
  // outlier or NaN, it is 0, which picks the codeword value of least magnitude as the centre.
  [[nodiscard]] ENCODING_HOST_DEVICE Real common_offset() const {
    const Real middle = widen(values[1]);
    const Real variation =
        std::abs(widen(values[0]) - middle) + std::abs(widen(values[2]) - middle);
    return 64 * variation < std::abs(middle) ? middle : 0;
  }
};

// Finds the candidate nearest to `target`. The order of the candidates does not matter.
template <typename Real>
struct NearestValue {
  using Key = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;
  static constexpr int kTopBit = 8 * sizeof(Key) - 1;

  Real target;
  // The smallest difference from the target so far, rotated so that its sign is the lowest bit. As
  // integers, such keys are ordered by magnitude, and NaN is the largest.
  Key key = ~Key{0};

  ENCODING_HOST_DEVICE void update(Real candidate) {
    const Real difference = candidate - target;
    Key bits = 0;
    memcpy(&bits, &difference, sizeof(bits));
    const Key rotated = bits << 1 | bits >> kTopBit;
    key = rotated < key ? rotated : key;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Real value() const {
    const Key bits = key >> 1 | key << kTopBit;
    Real difference = 0;
    memcpy(&difference, &bits, sizeof(bits));
    return std::isfinite(difference) ? target + difference : 0;
  }
};

// An expanded distance below this fraction of |delta|² has lost too many digits. The limit is lower
// for 16-bit data, whose float32 sums have digits to spare.
template <typename T>
inline constexpr Compute<T> kCancellationRatio = sizeof(T) == 2 ? 0x1p-10F : 0x1p-4F;

// |x - c|² without the expansion: slow, but free of cancellation.
template <typename T>
ENCODING_HOST_DEVICE Compute<T> direct_distance(const Params<T>& p, int64_t image, int64_t position,
                                                int64_t k) {
  return chunked_sum<Compute<T>, 1>(p.sizes.features, [&](int64_t d) {
    const Compute<T> residual = widen(p.x(image, position, d)) - p.codewords.get(k, d);
    return residual * residual;
  });
}

}  // namespace encoding_ops::kernels::encoding
