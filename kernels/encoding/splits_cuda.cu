// Adds up the splits' partial sums (splits.h) in a fixed order. They form a matrix with a column
// for each result: first those of E or dc, and then those of the scale's gradient.
//
//   block   adjacent columns, at least a 32-byte sector of them
//   thread  every `rows`-th term of one column; a tree in shared memory adds the threads' sums
#include <algorithm>
#include <bit>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/splits.h"

namespace encoding_ops::kernels::encoding {
namespace {

constexpr int kLeastThreads = 256;
constexpr int kMostThreads = 1024;
constexpr int kLeastColumns = 8;

template <typename T>
__global__ void __launch_bounds__(kMostThreads)
    reduce_splits_kernel(const Params<T> p, const Splits<Compute<T>> splits, int64_t pooled_results,
                         int log2_columns, Divisor by_matrix, Divisor by_features) {
  using Real = Compute<T>;
  __shared__ Real sums[kMostThreads];
  const int64_t features = p.sizes.features;
  const int64_t codewords = p.sizes.codewords;
  const int columns = 1 << log2_columns;
  const unsigned rows = blockDim.x >> log2_columns;
  const unsigned row = threadIdx.x >> log2_columns;
  const int64_t index = int64_t{blockIdx.x} * columns + (threadIdx.x & (columns - 1));
  const bool is_pooled = index < pooled_results;
  const int64_t k_of_scale = index - pooled_results;
  const bool exists = is_pooled || (p.grad_scale && k_of_scale < codewords);

  const int64_t terms = p.encoded ? splits.per_image : splits.count;
  const int64_t pitch = is_pooled ? codewords * features : codewords;
  const int64_t image = index / by_matrix;
  const int64_t element = index - image * pitch;
  const Real* const column =
      is_pooled ? splits.pooled + image * terms * pitch + element : splits.grad_scale + k_of_scale;
  const int64_t own_terms = (terms - row + rows - 1) >> (__ffs(static_cast<int>(rows)) - 1);
  Real sum = chunked_sum<Real>(exists ? own_terms : 0,
                               [&](int64_t n) { return column[(n * rows + row) * pitch]; });
  for (unsigned half = rows / 2; half > 0; half /= 2) {
    if (half <= row && row < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (row < half) sum += sums[threadIdx.x + half * columns];
  }

  if (row > 0 || !exists) return;
  if (is_pooled) {
    const int64_t k = element / by_features;
    p.encoded.set(sum, image, k, element - k * features);
    p.grad_codewords.set(-sum, k, element - k * features);
  } else {
    p.grad_scale.set(sum, k_of_scale);
  }
}

}  // namespace

template <typename T>
void reduce_splits(const CudaContext& context, const Params<T>& p,
                   const Splits<Compute<T>>& splits) {
  const int64_t matrices = !Steps::of(p).pools ? 0 : p.encoded ? p.sizes.images : 1;
  const int64_t pooled_results = matrices * p.sizes.codewords * p.sizes.features;
  const int64_t results = pooled_results + (p.grad_scale ? p.sizes.codewords : 0);
  if (results == 0) return;

  // Threads share a column as long as each has a few terms, and the GPU is not yet full.
  constexpr int64_t kTermsPerThread = 8;
  constexpr int64_t kEnoughThreads = 1 << 18;
  const int64_t terms = p.encoded ? splits.per_image : splits.count;
  const int64_t sharing = std::min(terms / kTermsPerThread, kEnoughThreads / results);
  const auto rows = static_cast<int>(
      std::bit_floor(static_cast<uint64_t>(clamp(sharing, 1, kMostThreads / kLeastColumns))));
  const int threads = std::max(kLeastThreads, rows * kLeastColumns);
  launch(context, reduce_splits_kernel<T>,
         LaunchShape{.blocks = ceil_div(results, threads / rows), .threads = threads}, p, splits,
         pooled_results, std::countr_zero(static_cast<unsigned>(threads / rows)),
         Divisor(p.sizes.codewords * p.sizes.features), Divisor(p.sizes.features));
}

#define INSTANTIATE(T) \
  template void reduce_splits(const CudaContext&, const Params<T>&, const Splits<Compute<T>>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
