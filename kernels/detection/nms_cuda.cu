// NMS in one kernel after the sort. nms.h has the definition.
//
// A block owns a chunk of 512 consecutive ranks of one image, and a thread owns one candidate. The
// blocks of an image pass their results on through its KeptList in global memory:
//
//   1. build_iou_mask              Test the pairs inside the chunk. This waits for no other block.
//   2. suppress_by_earlier_chunks  Test against the kept boxes as earlier blocks publish them.
//   3. resolve_chunk               Once all earlier chunks are done, decide this one from the mask.
//   4. Append the kept boxes to the list, and publish them.
//
// Only the last round of step 2, and steps 3 and 4, are serial; the rest overlaps with the wait for
// earlier blocks. The usual kernel instead writes an N x N bitmask to global memory, testing even
// the pairs of two suppressed boxes, and reduces it in a serial pass.
//
// Shared memory holds a BoxTile (the chunk's own boxes in step 1, kept boxes in step 2), the
// chunk's IoU bitmask, and one kept bit for each candidate.
#include "kernels/detection/gpu/box_tile.cuh"
#include "kernels/detection/gpu/kept_list.cuh"
#include "kernels/detection/gpu/sort_by_score.cuh"

namespace encoding_ops::kernels::detection {
namespace {

template <typename Real>
struct SharedStorage {
  BoxTile<Real> boxes;
  // For each candidate, a bit for each earlier one of the chunk that would suppress it if kept.
  // Only the lower triangle is stored: the lanes of warp w have w + 1 words each.
  unsigned iou_mask[kChunkWords * (kChunkWords + 1) / 2][kWarpSize];
  unsigned kept[kChunkWords];
  Progress progress;
  unsigned ticket;

  __device__ unsigned& mask_word(int word) {
    return iou_mask[warp_index() * (warp_index() + 1) / 2 + word][lane_index()];
  }
};

// One thread's state for steps 1 to 3. The whole block calls each step.
template <typename Real>
struct ChunkNms {
  SharedStorage<Real>& shared;
  NmsRule<Real> rule;
  BoundedCandidate<Real> candidate;
  bool alive;  // passes the score threshold, and no earlier chunk has suppressed it

  __device__ __forceinline__ void build_iou_mask() {
    shared.boxes.store(candidate);
    __syncthreads();
    for (int word = 0; word <= warp_index(); ++word) {
      const int first = word * kWarpSize;
      unsigned to_test =
          alive ? shared.boxes.prefilter(candidate, first, kWarpSize, rule.offset) : 0;
      if (word == warp_index()) to_test &= lanemask_lt();
      shared.mask_word(word) =
          shared.boxes.iou_mask(candidate, first, to_test, rule, /*stop_at_first=*/false);
    }
  }

  // Returns the number of boxes that the earlier chunks have kept, once all of them are decided.
  __device__ __forceinline__ int suppress_by_earlier_chunks(const KeptList<Real>& list, int chunk) {
    // One hash search over many boxes costs less than a scan after each chunk. So once the list
    // prefers the hash, the block waits until only this many earlier chunks are undecided.
    constexpr int kLookBackChunks = 16;
    int seen = 0;
    for (int awaited = 0;;) {
      if (threadIdx.x == 0) shared.progress = list.wait_for(awaited);
      __syncthreads();
      const Progress progress = shared.progress;
      if (!search(list, seen, progress.kept)) scan(list, seen, progress.kept);
      if (progress.chunks == chunk) return progress.kept;
      seen = progress.kept;
      awaited = max(progress.chunks + 1, list.prefers_hash(seen) ? chunk - kLookBackChunks : 0);
      __syncthreads();
    }
  }

  // Iterates "kept = alive, and no earlier kept candidate suppresses it" in parallel to its fixed
  // point, which is the greedy result. Within a round each warp iterates on its own, with ballots
  // and no barrier. So even where each box decides the next, a round settles a whole warp, and
  // usually it settles many. The result is also left in shared.kept.
  __device__ __forceinline__ bool resolve_chunk() {
    const unsigned in_warp = shared.mask_word(warp_index());
    bool kept = alive;
    unsigned lanes = warp_ballot(kept);
    bool changed;
    do {
      if (lane_index() == 0) shared.kept[warp_index()] = lanes;
      __syncthreads();
      unsigned suppressors = 0;
#pragma unroll 4
      for (int word = 0; word < warp_index(); ++word) {
        suppressors |= shared.mask_word(word) & shared.kept[word];
      }
      const unsigned published = lanes;
      unsigned previous;
      do {
        previous = lanes;
        kept = alive && (suppressors | (in_warp & previous)) == 0;
        lanes = warp_ballot(kept);
      } while (lanes != previous);
      changed = lanes != published;
    } while (__syncthreads_or(changed));
    return kept;
  }

 private:
  // Tests the candidate against entries `begin` to `end` through the spatial hash. Returns false if
  // the block must scan them: there are too few, or a thread ran out of budget.
  __device__ __forceinline__ bool search(const KeptList<Real>& list, int begin, int end) {
    constexpr int kMinSearchedBoxes = 4096;
    constexpr int kBoxesPerHashStep = 16;
    if (!list.prefers_hash(end) || end - begin < kMinSearchedBoxes) return false;
    const SearchResult result =
        alive && candidate.has_area()
            ? list.search(candidate, rule, begin, end, (end - begin) / kBoxesPerHashStep)
            : SearchResult::kNotSuppressed;
    alive &= result != SearchResult::kSuppressed;
    return !__syncthreads_or(result == SearchResult::kOverBudget);
  }

  // Tests the candidate against every entry from `begin` to `end`, one BoxTile at a time.
  __device__ __forceinline__ void scan(const KeptList<Real>& list, int begin, int end) {
    for (int remaining = end - begin; remaining > 0; remaining -= kChunkSize) {
      const int count = min(remaining, kChunkSize);
      const int thread = threadIdx.x;
      if (remaining != end - begin) __syncthreads();
      shared.boxes.store(
          {thread < count ? list[end - remaining + thread] : Candidate<Real>::empty_box(), rule});
      __syncthreads();
      for (int first = 0; alive && first < count; first += kWarpSize) {
        const unsigned to_test =
            shared.boxes.prefilter(candidate, first, min(count - first, kWarpSize), rule.offset);
        alive = shared.boxes.iou_mask(candidate, first, to_test, rule, /*stop_at_first=*/true) == 0;
      }
    }
  }
};

template <typename Real>
__global__ void __launch_bounds__(kChunkSize)
    suppress_kernel(const NmsInputs<Real> inputs, const KeptList<Real> lists,
                    const NmsOutputs outputs) {
  __shared__ SharedStorage<Real> shared;
  if (threadIdx.x == 0) shared.ticket = lists.next_ticket();
  __syncthreads();
  const int image = shared.ticket % inputs.images();
  const int chunk = shared.ticket / inputs.images();
  const KeptList<Real> list = lists.of_image(image);

  const int64_t rank = int64_t{chunk} * kChunkSize + threadIdx.x;
  const bool present = rank < inputs.count();
  const int64_t position = int64_t{image} * inputs.count() + rank;
  const int64_t index = present ? outputs.order[position] : 0;
  ChunkNms<Real> nms{shared,
                     inputs.rule,
                     {inputs.candidate(image, index), inputs.rule},
                     present && inputs.passes_score_threshold(image, index)};
  nms.build_iou_mask();
  int entry = nms.suppress_by_earlier_chunks(list, chunk);
  const bool kept = nms.resolve_chunk();

  // A prefix sum of the kept bits gives each kept candidate its entry in the list.
  for (int word = 0; word < warp_index(); ++word) entry += __popc(shared.kept[word]);
  entry += count_before_lane(shared.kept[warp_index()]);
  if (kept) list.insert(entry, nms.candidate);
  __syncthreads();
  if (threadIdx.x == kChunkSize - 1) {
    list.publish({chunk + 1, entry + kept});
    if (outputs.kept_count != nullptr && rank + 1 >= inputs.count()) {
      *outputs.kept_count = entry + kept;
    }
  }
  if (outputs.mask != nullptr && present) outputs.mask[position] = kept;
  if (outputs.kept != nullptr && kept) outputs.kept[entry] = index;
}

}  // namespace

template <typename Real>
void suppress(const CudaContext& context, const NmsInputs<Real>& inputs,
              const NmsOutputs& outputs) {
  sort_by_score(context, inputs.scores, inputs.images(), inputs.count(), outputs.order);
  const LaunchShape shape{.blocks = inputs.images() * ceil_div(inputs.count(), kChunkSize),
                          .threads = kChunkSize};
  launch(context, suppress_kernel<Real>, shape, inputs, KeptList<Real>(context, inputs), outputs);
}

template void suppress(const CudaContext&, const NmsInputs<float>&, const NmsOutputs&);
template void suppress(const CudaContext&, const NmsInputs<double>&, const NmsOutputs&);

}  // namespace encoding_ops::kernels::detection
