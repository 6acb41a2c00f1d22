// The kernels expand |x - c|² into three terms, so that the work becomes a matrix product. That
// loses digits in proportion to the terms' size, and two things keep the loss small:
//
// - x and c are taken relative to a *centre* that lies where x does. In each feature it is the
//   codeword value nearest to x's offset. No distant codeword can pull it away, as it would a mean.
// - A distance that still comes out far smaller than its terms is summed again, directly.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/encoding/encoding.h"
#include "kernels/encoding/parts.h"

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

  // What they have in common, if that dwarfs their differences. An outlier or NaN gives 0, with
  // which the centre is no larger than any codeword.
  [[nodiscard]] ENCODING_HOST_DEVICE Real offset() const {
    const Real middle = widen(values[1]);
    const Real spread = std::abs(widen(values[0]) - middle) + std::abs(widen(values[2]) - middle);
    return 64 * spread < std::abs(middle) ? middle : 0;
  }
};

// Finds one feature's centre among the values that it is shown, in any order.
template <typename Real>
struct NearestValue {
  using Key = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;
  static constexpr int kTopBit = 8 * sizeof(Key) - 1;

  Real target;
  // The least difference from the target, with its sign bit moved last. Such keys are ordered by
  // magnitude, and NaN is the largest.
  Key key = ~Key{0};

  ENCODING_HOST_DEVICE void show(Real candidate) {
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

// Below this share of |c - centre|², an expanded distance has lost too many digits. 16-bit data has
// more to spare in float32.
template <typename T>
inline constexpr Compute<T> kCancellationShare = sizeof(T) == 2 ? 0x1p-10F : 0x1p-4F;

template <typename T>
ENCODING_HOST_DEVICE Compute<T> direct_distance(const Params<T>& p, int64_t image, int64_t position,
                                                int64_t k) {
  return add_in_runs<Compute<T>, 1>(p.sizes.features, [&](int64_t d) {
    const Compute<T> residual = widen(p.x(image, position, d)) - p.codewords.get(k, d);
    return residual * residual;
  });
}

}  // namespace encoding_ops::kernels::encoding
