// rectify on the CPU. The factors are tabulated once, for the distinct rows of a plane or for its
// border, and the threads then share the rows or the planes.
#include <span>
#include <vector>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/encoding/rectify.h"

namespace encoding_ops::kernels::encoding {
namespace {

constexpr int64_t kElementsPerThread = int64_t{1} << 15;
// A larger result and its source would not stay in the caches, so it gets non-temporal stores.
constexpr int64_t kMaxCachedBytes = int64_t{8} << 20;

// The factor is factors[i], or with kUniform factors[0].
template <typename Vec, bool kUniform, typename T>
void multiply(const T* source, const Compute<T>* factors, T* result, int64_t count) {
  if (count < Vec::kLanes) {
    for (int64_t i = 0; i < count; ++i) {
      result[i] = narrow<T>(widen(source[i]) * factors[kUniform ? 0 : i]);
    }
    return;
  }
  const Vec uniform = *factors;
  const auto product = [&](int64_t i) {
    return Vec::load(source + i) * (kUniform ? uniform : Vec::load(factors + i));
  };
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + 2 * Vec::kLanes <= count; i += Vec::kLanes) product(i).store(result + i);
  // The last two vectors may overlap. Both are read first, since the source may be the result.
  const int64_t last = count - Vec::kLanes;
  const Vec last_product = product(last);
  product(i).store(result + i);
  last_product.store(result + last);
}

// The same with non-temporal stores, which write whole cache lines without reading them first.
template <typename Vec, typename T>
void multiply_nontemporal(const T* source, const Compute<T>* factors, T* result, int64_t count) {
  int64_t done = 0;
#ifdef __x86_64__
  constexpr int kLineBytes = 64;
  constexpr int64_t kLine = kLineBytes / sizeof(T);
  done = std::min<int64_t>((kLineBytes - misalignment(result, kLineBytes)) % kLineBytes / sizeof(T),
                           count);
  multiply<Vec, false>(source, factors, result, done);
  for (; done + kLine <= count; done += kLine) {
    alignas(kLineBytes) T line[kLine];
#pragma GCC unroll 8
    for (int i = 0; i < kLine; i += Vec::kLanes) {
      (Vec::load(source + done + i) * Vec::load(factors + done + i)).store(line + i);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kLineBytes / 16; ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(result + done) + i,
                       _mm_load_si128(reinterpret_cast<const __m128i*>(line) + i));
    }
  }
#endif
  multiply<Vec, false>(source + done, factors + done, result + done, count - done);
}

// The factors of a plane. Its inner rows are all alike, so the table has only enough of them for a
// long loop, and stays in the cache.
template <typename Real>
class FactorTable {
 public:
  FactorTable(const Window& window, int64_t height, int64_t width)
      : width_(width),
        first_inner_(window.rows.inner(0)),
        kept_(std::min(ceil_div(kLoopLength, width), window.rows.inner_size())),
        dropped_(window.rows.inner_size() - kept_),
        factors_((height - dropped_) * width) {
    const Axis& columns = window.columns;
    for (int64_t row = 0; row < height - dropped_; ++row) {
      const int64_t y = row < first_inner_ + kept_ ? row : row + dropped_;
      Real* const to = &factors_[row * width];
      if (row > first_inner_ && row < first_inner_ + kept_) {
        std::copy_n(to - width, width, to);
        continue;
      }
      for (int64_t n = 0; n < columns.border_size(); ++n) {
        to[columns.border(n)] = window.factor<Real>({y, columns.border(n)});
      }
      std::fill_n(to + columns.inner(0), columns.inner_size(),
                  window.factor<Real>({y, columns.inner(0)}));
    }
  }

  // The factors of row y, and of as many whole rows after it as the table has in order.
  [[nodiscard]] std::span<const Real> from(int64_t y) const {
    const std::span<const Real> all = factors_;
    if (dropped_ == 0 || y - dropped_ >= first_inner_) return all.subspan((y - dropped_) * width_);
    return all.first((first_inner_ + kept_) * width_).subspan(std::min(y, first_inner_) * width_);
  }

 private:
  static constexpr int64_t kLoopLength = 4096;

  int64_t width_;
  int64_t first_inner_;
  int64_t kept_;  // of the inner rows
  int64_t dropped_;
  std::vector<Real> factors_;
};

}  // namespace

template <typename T>
void rectify(const CpuContext& context, const RectifyParams<T>& params) {
  using Real = Compute<T>;
  const int64_t height = params.result.sizes[2];
  const int64_t width = params.result.sizes[3];
  const FactorTable<Real> table(params.window, height, width);
  const int64_t inner_channels = params.inner_channels();
  const int64_t row_size = width * inner_channels;
  const bool nontemporal = params.source != params.result.data &&
                           params.elements() * int64_t{sizeof(T)} > kMaxCachedBytes;
  const auto scale_rows = [&](int64_t first, int64_t last) {
    for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
      while (first < last) {
        const std::span<const Real> factors = table.from(first % height);
        const int64_t pixels = std::min<int64_t>(std::ssize(factors), (last - first) * width);
        const T* const source = params.source + first * row_size;
        T* const result = params.result.data + first * row_size;
        if (inner_channels == 1) {
          nontemporal ? multiply_nontemporal<Vec>(source, factors.data(), result, pixels)
                      : multiply<Vec, false>(source, factors.data(), result, pixels);
        }
        for (int64_t i = 0; i < pixels && inner_channels > 1; ++i) {
          multiply<Vec, true>(source + i * inner_channels, &factors[i], result + i * inner_channels,
                              inner_channels);
        }
        first += pixels / width;
      }
    });
#ifdef __x86_64__
    if (nontemporal) _mm_sfence();  // non-temporal stores are weakly ordered
#endif
  };
  context.parallel_for(params.elements() / row_size, ceil_div(kElementsPerThread, row_size),
                       scale_rows);
}

template <typename T>
void rectify_border(const CpuContext& context, const Window& window, const View<T, 4>& output) {
  using Real = Compute<T>;
  struct BorderPixel {
    int64_t offset;
    Real factor;
  };
  const Border border(window);
  std::vector<BorderPixel> pixels(border.size());
  for (int64_t n = 0; n < border.size(); ++n) {
    const Pixel pixel = border[n];
    pixels[n] = {offset_of(output.strides, 0, 0, pixel.y, pixel.x), window.factor<Real>(pixel)};
  }

  // A plane is a whole image if channels are innermost, and otherwise one channel of it.
  const int64_t inner_channels = output.strides[1] == 1 ? output.sizes[1] : 1;
  const int64_t planes_per_image = output.sizes[1] / inner_channels;
  const auto scale_planes = [&](int64_t first, int64_t last) {
    for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
      for (int64_t plane = first; plane < last; ++plane) {
        T* const start = &output(plane / planes_per_image, plane % planes_per_image, 0, 0);
        for (const auto& [offset, factor] : pixels) {
          multiply<Vec, true>(start + offset, &factor, start + offset, inner_channels);
        }
      }
    });
  };
  context.parallel_for(output.sizes[0] * planes_per_image,
                       ceil_div(kElementsPerThread, inner_channels * border.size() + 1),
                       scale_planes);
}

#define INSTANTIATE(T)                                               \
  template void rectify(const CpuContext&, const RectifyParams<T>&); \
  template void rectify_border(const CpuContext&, const Window&, const View<T, 4>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
