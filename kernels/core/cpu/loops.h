// Ranges, chunked loops and the division of rows among threads, for the CPU kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kernels/core/context.h"
#include "kernels/core/integer.h"
#include "kernels/core/unrolled.h"

namespace encoding_ops::kernels {

// The half-open range [begin, end).
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
  [[nodiscard]] bool contains(int64_t index) const { return index >= begin && index < end; }
  [[nodiscard]] bool overlaps(Span other) const { return begin < other.end && other.begin < end; }
};

// The i in [0, count) for which start + i * step lies in `bounds`. The step is not 0.
inline Span steps_within(Span bounds, int64_t start, int64_t step, int64_t count) {
  if (step < 0) {
    bounds = {1 - bounds.end, 1 - bounds.begin};
    start = -start;
    step = -step;
  }
  const auto first_to_reach = [&](int64_t bound) -> int64_t {
    if (start >= bound) return 0;
    return start + (count - 1) * step < bound ? count : ceil_div(bound - start, step);
  };
  return {first_to_reach(bounds.begin), first_to_reach(bounds.end)};
}

// Register blocking: splits a span evenly into blocks of at most kMaxSize, and calls
// body.operator()<size>(begin) on each, so that the size is a compile-time constant.
template <int kMaxSize, typename Body>
void for_each_block(Span span, const Body& body) {
  for (int64_t blocks = ceil_div(span.size(), kMaxSize); blocks > 0; --blocks) {
    const int64_t size = blocks == 1 ? span.size() : ceil_div(span.size(), blocks);
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      ((size == kIndex + 1 ? body.template operator()<kIndex + 1>(span.begin) : void()), ...);
    }(std::make_integer_sequence<int, kMaxSize>{});
    span.begin += size;
  }
}

// Calls visit(chunk) for consecutive chunks of [0, count). All but the last are `size` long.
template <typename Visit>
void for_each_chunk(int64_t count, int64_t size, const Visit& visit) {
  for (int64_t begin = 0; begin < count; begin += size) {
    visit(Span{begin, std::min(begin + size, count)});
  }
}

// Divides the rows of some planes among the threads. Each thread calls make_worker() once, to set
// up its buffers, and then worker(plane, rows) for each plane in which it has rows. `row_cost` is
// the number of multiplications per row, and sets the grain size.
template <typename MakeWorker>
void parallel_rows(const CpuContext& context, Span planes, int64_t rows, double row_cost,
                   const MakeWorker& make_worker) {
  constexpr double kMinCostPerThread = 1 << 16;
  const auto grain = static_cast<int64_t>(kMinCostPerThread / (row_cost + 1)) + 1;
  context.parallel_for(planes.size() * rows, grain, [&](int64_t begin, int64_t end) {
    auto worker = make_worker();  // NOLINT(misc-const-correctness): most have buffers
    for (int64_t plane = begin / rows; plane * rows < end; ++plane) {
      const int64_t first = plane * rows;
      worker(planes.begin + plane,
             Span{std::max(begin, first) - first, std::min(end - first, rows)});
    }
  });
}

// A product of sizes, as a double so that it cannot overflow.
template <typename... Sizes>
double cost_of(Sizes... sizes) {
  return (static_cast<double>(sizes) * ...);
}

// How many images to transpose and process in one *round*: enough to occupy the threads, few enough
// to stay in cache.
inline int64_t images_per_round(int64_t images, int64_t elements_per_image) {
  constexpr int64_t kElementsPerRound = int64_t{1} << 20;
  return std::clamp<int64_t>(kElementsPerRound / (elements_per_image + 1), 1, images);
}

}  // namespace encoding_ops::kernels
