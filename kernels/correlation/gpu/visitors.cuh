// The gradient of local_correlation's second map, as a gather: a block finds the *visitors* of its
// tile, which are the first map's pixels whose windows touch it. Nothing is added atomically.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/correlation/gpu/lookup.cuh"
#include "kernels/correlation/gpu/pack.cuh"

namespace encoding_ops::kernels::correlation {

// What the backward pass first notes of each window. A *run* is 32 consecutive pixels.
template <typename Real>
struct Survey {
  Real* weights;  // the gradients of its dot products
  int2* origins;  // as (x, y), padded to whole runs
  int4* boxes;    // around each run's windows
  int runs;       // in an image

  [[nodiscard]] __device__ Point origin(int64_t image, int pixel) const {
    const int2 origin = __ldg(origins + image * runs * kWarpSize + pixel);
    return {origin.y, origin.x};
  }
  [[nodiscard]] __device__ Box box(int64_t image, int run) const {
    const int4 box = __ldg(boxes + image * runs + run);
    return {box.x, box.y, box.z, box.w};
  }
};

// The grid has runs down, and kPiecesPerBlock pieces of the weights across.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    survey_kernel(const TileGrid grid, const LocalInputs<T> inputs,
                  const View<const T, 4> grad_output, const Survey<Compute<T>> survey) {
  using Real = Compute<T>;
  constexpr int kPerPiece = kPieceChannels<Real>;
  const auto place = grid.place_of(blockIdx.x);
  const int pixels = pixels_of(inputs.first);
  const int first = place.tile.y * kWarpSize;
  const bool has_pixel = lane_index() < pixels - first;
  const int width = frame_of(inputs.first).x;
  const int y = (first + lane_index()) / width;
  const int x = first + lane_index() - y * width;
  const auto lookup = has_pixel ? inputs.lookup(place.image, y, x) : Lookup<Real>{};
  const int window = inputs.window();

  if (place.tile.x == 0 && warp_index() == kWarps - 1) {
    const int64_t run = place.image * survey.runs + place.tile.y;
    const Box own = Box::at(origin_of(lookup), {window, window});
    const bool visits = has_pixel && own.overlaps(Box::at({0, 0}, frame_of(inputs.second)));
    const Point origin = visits ? own.corner() : Windows::nowhere();
    survey.origins[run * kWarpSize + lane_index()] = {origin.x, origin.y};
    const Box box = (visits ? own : Box::none()).merged_over_lanes<kWarpSize>();
    if (lane_index() == 0) survey.boxes[run] = {box.top, box.left, box.bottom, box.right};
  }

  const unsigned diameter = inputs.diameter();
  const T* const grads = &grad_output(place.image, 0, y, x);
  const auto grad = [&](unsigned i, unsigned j) {
    return i < diameter && j < diameter ? widen(grads[(i * diameter + j) * grad_output.strides[1]])
                                        : Real{0};
  };
  const int pieces = window * window / kPerPiece;
  write_rows(reinterpret_cast<uint4*>(survey.weights) + (place.image * pixels + first) * pieces,
             pixels - first, pieces, place.tile.x * kPiecesPerBlock, [&](auto& made, int piece) {
               Point at{piece * kPerPiece / window, piece * kPerPiece % window};
               Real weights[kPiecesPerThread * kPerPiece];
#pragma unroll
               for (int i = 0; i < kPiecesPerThread * kPerPiece; i += 2) {  // a window is even
                 weights[i] = lookup.grad_of_dot(at.y, at.x, grad);
                 weights[i + 1] = lookup.grad_of_dot(at.y, at.x + 1, grad);
                 at = at.x + 2 == window ? Point{at.y + 1, 0} : Point{at.y, at.x + 2};
               }
               memcpy(made, weights, sizeof(weights));
             });
}

// Gives the visitors of an 8 x 8 tile their slots, in the order of their pixels, and as many at a
// time as fit.
template <typename Real>
class VisitorSearch {
 public:
  __device__ VisitorSearch(const Block& block, const Survey<Real>& survey, const LookupTile& tile,
                           int window)
      : block_(block), survey_(survey), tile_(tile), window_(window) {}

  [[nodiscard]] __device__ bool done() const { return next_run_ >= survey_.runs; }

  // Returns the number of slots. It starts and ends with a barrier.
  __device__ __forceinline__ int fill_slots() {
    using Scan = cub::BlockScan<Counts, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage scan_storage;
    Counts taken{};
    for (; !done(); next_run_ += kThreads) {
      const int run = next_run_ + threadIdx.x;
      const bool is_near = run < survey_.runs &&
                           survey_.box(tile_.image, run).overlaps(Box::at(tile_.corner, {8, 8}));
      if (!__syncthreads_or(is_near)) continue;

      unsigned visitors = 0;
      const Counts mine = is_near ? count_visitors(run, visitors) : Counts{};
      Counts with_mine;
      Counts of_all;
      Scan(scan_storage)
          .InclusiveScan(mine, with_mine, [](Counts a, Counts b) { return a + b; }, of_all);
      with_mine = with_mine + taken;
      const bool fits = with_mine.fit(block_.plan);
      const int first_slot = with_mine.slots - mine.slots;
      for (int slot = first_slot; fits && visitors != 0; ++slot, visitors &= visitors - 1) {
        store_shared(block_.source_of(slot), run * kWarpSize + __ffs(visitors) - 1);
      }
      const int runs_that_fit = __syncthreads_count(fits);
      if (runs_that_fit < kThreads) {
        next_run_ += runs_that_fit;
        if (threadIdx.x == runs_that_fit) store_shared(block_.notes(), first_slot);
        __syncthreads();
        return load_shared<int>(block_.notes());
      }
      taken = taken + of_all;
    }
    return taken.slots;
  }

 private:
  struct Counts {
    uint64_t of_groups;  // 16 bits each
    int slots;

    __device__ Counts operator+(Counts other) const {
      return {of_groups + other.of_groups, slots + other.slots};
    }
    [[nodiscard]] __device__ bool fit(const BlockPlan& plan) const {
      bool fits = slots <= plan.listed_slots;
      for (int i = 0; i < 4; ++i) {
        fits &= static_cast<int>(of_groups >> 16 * i & 0xffff) <= plan.tiling.longest_list();
      }
      return fits;
    }
  };

  __device__ __forceinline__ Counts count_visitors(int run, unsigned& visitors) const {
    unsigned rows[2] = {};  // which windows touch each row of groups
    unsigned columns[2] = {};
#pragma unroll 16
    for (int i = 0; i < kWarpSize; ++i) {
      const Point last = tile_.corner + Point{3, 3} - survey_.origin(tile_.image, run * kWarpSize + i);
      for (int half = 0; half < 2; ++half) {
        rows[half] |= (unsigned(last.y + 4 * half) < unsigned(window_ + 3)) << i;
        columns[half] |= (unsigned(last.x + 4 * half) < unsigned(window_ + 3)) << i;
      }
    }
    visitors = (rows[0] | rows[1]) & (columns[0] | columns[1]);
    Counts counts{0, __popc(visitors)};
    for (int i = 0; i < 4; ++i) {
      counts.of_groups += static_cast<uint64_t>(__popc(rows[i / 2] & columns[i % 2])) << 16 * i;
    }
    return counts;
  }

  const Block& block_;
  const Survey<Real>& survey_;
  const LookupTile& tile_;
  int window_;
  int next_run_ = 0;
};

// Lists the slots for which visits(slot) holds.
template <typename Visits>
__device__ __forceinline__ WarpList list_visitors(const Block& block, int slots,
                                                  const Visits& visits) {
  WarpList list(block);
  int length = 0;
#pragma unroll 1
  for (int first = 0; first < slots; first += kWarpSize) {
    const int slot = first + lane_index();
    const bool is_listed = slot < slots && visits(slot);
    const unsigned listed = __ballot_sync(~0U, is_listed);
    if (is_listed) list.set_position(length + __popc(listed & ((1U << lane_index()) - 1)), slot);
    length += __popc(listed);
  }
  const int padded = (length + kBundle - 1) / kBundle * kBundle;
  for (int i = length + lane_index(); i < padded; i += kWarpSize) list.set_position(i, slots);
  list.resize(length);
  __syncwarp();
  return list;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    second_gradient_kernel(const LookupPlan plan, const LocalInputs<T> inputs, int mode,
                           const Survey<Compute<T>> survey, const Totals<T> totals) {
  using Real = Compute<T>;
  const Block block = Block::of(plan.block);
  const LookupTile tile(block, plan, frame_of(inputs.second));
  const auto first = Image<T>::of(inputs.first, tile.image, tile.first_channel);
  const int window = inputs.window();

  const auto source_of = [&](int slot) { return load_shared<int>(block.source_of(slot)); };
  const auto window_of = [&](int source) {
    return Box::at(survey.origin(tile.image, source), {window, window});
  };
  const auto weight = [&](int source, const Box& box, Point pixel) {
    const Real* const weights =
        survey.weights + (tile.image * pixels_of(inputs.first) + source) * (window * window);
    return __ldg(weights + ((pixel.y - box.top) * window + pixel.x - box.left));
  };

  VisitorSearch<Real> search(block, survey, tile, window);
  for (bool is_first = true; !search.done(); is_first = false) {
    const int slots = search.fill_slots();
    const WarpList list = list_visitors(block, slots, [&](int slot) {
      return window_of(source_of(slot)).overlaps(Box::at(tile.member(0), {4, 4}));
    });
    const Point members[] = {tile.member(Block::member(0)), tile.member(Block::member(1))};
    const auto lane_weights = [&](int strip, int half) {
      const auto of_slot = [&](int slot) {
        const int source = slot < slots ? source_of(slot) : 0;
        const Box box = window_of(source);
        return slot < slots && box.contains(members[half]) ? weight(source, box, members[half]) : 0;
      };
      const int2 pair = list.lane_slots(strip);
      return WeightPair<Real>{of_slot(pair.x), of_slot(pair.y)};
    };
    const auto exact = [&](int channel) {
      return sum_over<Real>(Box::at({0, 0}, {1, slots}), [&](Point at) {
        const int source = source_of(at.x);
        const Box box = window_of(source);
        return box.contains(tile.own()) ? weight(source, box, tile.own()) * first.at(source, channel)
                                        : 0;
      });
    };
    gather<T, Real>(block, {first, first, 0, tile.channels, mode}, list, slots, lane_weights, exact,
                    tile.destination(totals, plan.ranges.channels, tile.has(tile.own()),
                                     {is_first, search.done()}));
  }
}

}  // namespace encoding_ops::kernels::correlation
