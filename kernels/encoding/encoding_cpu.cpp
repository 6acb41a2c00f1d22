// The CPU kernel, in two parallel passes. In the first a thread takes whole splits (splits.h), tile
// by tile (cpu/tile.h), and writes their partial sums. The second adds those in a fixed order.
// With few positions the partial sums would be most of the traffic. So an image that is one split
// goes straight to `encoded`, and short splits share one partial sum of the codewords' gradient.
#include <vector>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/encoding/cpu/tile.h"
#include "kernels/encoding/splits.h"

namespace encoding_ops::kernels::encoding {
namespace {

// Independent of the number of threads, so that the results are too.
constexpr int64_t kWantedSplits = 64;
constexpr int64_t kMinSplitLength = int64_t{4} * kCpuTile;
constexpr int64_t kOperationsPerThread = int64_t{1} << 20;

// A softmax gives many tiny assignments, and x86 takes a hundred cycles for each subnormal product.
class FlushToZero {
 public:
#ifdef __x86_64__
  FlushToZero() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _MM_SET_FLUSH_ZERO_MODE(previous_); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

 private:
  unsigned previous_ = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

template <typename T>
int64_t splits_per_partial(const Params<T>& p, const Splits<Compute<T>>& splits) {
  constexpr int64_t kMinPartials = 8;
  if (p.encoded) return 1;
  return clamp(kMinSplitLength / p.sizes.positions, 1, ceil_div(splits.count, kMinPartials));
}

template <typename T>
bool is_encoded_directly(const Params<T>& p, const Splits<Compute<T>>& splits) {
  return p.encoded && splits.per_image == 1;
}

template <typename T>
void process_splits(const CpuContext& context, const Params<T>& p,
                    const Splits<Compute<T>>& splits) {
  using Real = Compute<T>;
  const CentredCodewords<Real> codewords(p);
  const int64_t features = p.sizes.features;
  const int64_t matrix_size = p.sizes.codewords * features;
  const int64_t group = splits_per_partial(p, splits);
  const bool is_direct = is_encoded_directly(p, splits);
  const int64_t positions = std::clamp<int64_t>(p.sizes.positions, kCpuTile, splits.length);
  const int64_t grain = ceil_div(kOperationsPerThread, group * positions * matrix_size);
  context.parallel_for(ceil_div(splits.count, group), grain, [&](int64_t first, int64_t last) {
    [[maybe_unused]] const FlushToZero flush;
    for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
      CpuTile<T, Vec> tile(p, codewords);
      for (int64_t split = first * group; split < std::min(last * group, splits.count); ++split) {
        tile.begin_split(splits.image(split));
        for (int64_t i = splits.begin(split); i < splits.end(split, p.sizes); i += kCpuTile) {
          tile.process(i);
        }
        const int64_t partial = split / group;
        tile.end_split(splits.grad_scale + split * p.sizes.codewords,
                       [&](int64_t k, const Real* row) {
                         const auto write = [&](auto* to) { convert<Vec>(row, to, features); };
                         if (is_direct) return p.encoded.with_pointer(write, split, k, 0);
                         Real* const sum = splits.pooled + partial * matrix_size + k * features;
                         split == partial* group ? write(sum) : add<Vec>(row, sum, features);
                       });
      }
    });
  });
}

// Adds `count` rows, which are `pitch` apart, and writes `sign` times their sum.
template <typename Vec, typename Real, typename Stored>
void add_rows(const Real* rows, int64_t pitch, int64_t count, int64_t width, Real sign,
              Stored* to) {
  const auto add_column = [&]<typename Value>(int64_t column) {
    const auto sum = chunked_sum<Value>(
        count, [&](int64_t row) { return Value::load(rows + row * pitch + column); });
    (sum * sign).store(to + column);
  };
  int64_t column = 0;
  for (; column + Vec::kLanes <= width; column += Vec::kLanes) {
    add_column.template operator()<Vec>(column);
  }
  for (; column < width; ++column) add_column.template operator()<Simd<Real, 1>>(column);
}

template <typename T>
void reduce_splits(const CpuContext& context, const Params<T>& p,
                   const Splits<Compute<T>>& splits) {
  using Real = Compute<T>;
  const int64_t features = p.sizes.features;
  const int64_t codewords = p.sizes.codewords;
  p.grad_scale.with_pointer(
      [&](auto* to) {
        add_rows<Simd<Real, 1>>(splits.grad_scale, codewords, splits.count, codewords, Real{1}, to);
      },
      0);
  if (!Steps::of(p).pools || is_encoded_directly(p, splits)) return;

  const int64_t terms =
      p.encoded ? splits.per_image : ceil_div(splits.count, splits_per_partial(p, splits));
  const int64_t rows = (p.encoded ? p.sizes.images : 1) * codewords;
  const int64_t grain = ceil_div(kOperationsPerThread / 16, terms * features);
  context.parallel_for(rows, grain, [&](int64_t first, int64_t last) {
    for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
      for (int64_t row = first; row < last; ++row) {
        const int64_t image = row / codewords;
        const int64_t k = row % codewords;
        const auto add = [&](auto* to) {
          add_rows<Vec>(splits.pooled + (image * terms * codewords + k) * features,
                        codewords * features, terms, features, Real(p.encoded ? 1 : -1), to);
        };
        p.encoded.with_pointer(add, image, k, 0);
        p.grad_codewords.with_pointer(add, k, 0);
      }
    });
  });
}

}  // namespace

template <typename T>
void run(const CpuContext& context, const Params<T>& params) {
  const Splits<Compute<T>> splits(context, params, kWantedSplits, kMinSplitLength);
  process_splits(context, params, splits);
  reduce_splits(context, params, splits);
}

#define INSTANTIATE(T) template void run(const CpuContext&, const Params<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
