// One kernel decides all boxes. A block takes a chunk of consecutive ranks, a box to each thread.
// While it waits for its turn it finds the conflicts inside its chunk, and compares with the kept
// boxes as earlier blocks publish them. So little is left for the turn itself.
#include "kernels/detection/gpu/kept_list.cuh"
#include "kernels/detection/gpu/ranking.cuh"
#include "kernels/detection/gpu/rivals.cuh"

namespace encoding_ops::kernels::detection {
namespace {

template <typename Real>
struct SharedMemory {
  Rivals<Real> rivals;
  // For each box, a bit for each earlier one of the chunk that it conflicts with.
  unsigned conflicts[kChunkWords * (kChunkWords + 1) / 2][kWarpSize];
  unsigned kept[kChunkWords];
  Progress progress;
  unsigned ticket;

  __device__ unsigned& my_conflicts(int word) {
    return conflicts[warp_index() * (warp_index() + 1) / 2 + word][lane_index()];
  }
};

// One thread's part in its block's work. All threads call each step.
template <typename Real>
struct Contest {
  SharedMemory<Real>& shared;
  NmsRule<Real> rule;
  Contender<Real> mine;
  bool alive;

  __device__ __forceinline__ void find_conflicts_in_chunk() {
    shared.rivals.put(mine);
    __syncthreads();
    for (int word = 0; word <= warp_index(); ++word) {
      const int first = word * kWarpSize;
      unsigned suspects = alive ? shared.rivals.suspects(mine, first, kWarpSize, rule.offset) : 0;
      if (word == warp_index()) suspects &= lanemask_lt();
      shared.my_conflicts(word) =
          shared.rivals.conflicts(mine, first, suspects, rule, /*one_will_do=*/false);
    }
  }

  // Returns how many boxes the earlier chunks have kept, once all of those are decided.
  __device__ __forceinline__ int face_earlier_chunks(const KeptList<Real>& list, int chunk) {
    // With a hash, one late search costs less than following the list all along.
    constexpr int kLead = 16;
    int seen = 0;
    for (int awaited = 0;;) {
      if (threadIdx.x == 0) shared.progress = list.wait_for(awaited);
      __syncthreads();
      const Progress progress = shared.progress;
      if (!search(list, seen, progress.kept)) scan(list, seen, progress.kept);
      if (progress.chunks == chunk) return progress.kept;
      seen = progress.kept;
      awaited = max(progress.chunks + 1, list.is_worth_searching(seen) ? chunk - kLead : 0);
      __syncthreads();
    }
  }

  // Each round settles at least the next box, and usually a whole generation of them. It leaves
  // the result in shared.kept too.
  __device__ __forceinline__ bool decide() {
    bool kept = alive;
    bool changed;
    do {
      const unsigned lanes = warp_ballot(kept);
      if (lane_index() == 0) shared.kept[warp_index()] = lanes;
      __syncthreads();
      unsigned suppressors = 0;
#pragma unroll 4
      for (int word = 0; word <= warp_index(); ++word) {
        suppressors |= shared.my_conflicts(word) & shared.kept[word];
      }
      changed = kept != (alive && suppressors == 0);
      kept ^= changed;
    } while (__syncthreads_or(changed));
    return kept;
  }

 private:
  // False if a scan is needed after all.
  __device__ __forceinline__ bool search(const KeptList<Real>& list, int begin, int end) {
    constexpr int kLeastSearched = 4096;
    constexpr int kScannedPerStep = 16;
    if (!list.is_worth_searching(end) || end - begin < kLeastSearched) return false;
    const Verdict verdict =
        alive && mine.is_somewhere()
            ? list.search(mine, rule, begin, end, (end - begin) / kScannedPerStep)
            : Verdict::kClear;
    alive &= verdict != Verdict::kConflict;
    return !__syncthreads_or(verdict == Verdict::kOverBudget);
  }

  __device__ __forceinline__ void scan(const KeptList<Real>& list, int begin, int end) {
    for (int left = end - begin; left > 0; left -= kChunk) {
      const int count = min(left, kChunk);
      const int place = threadIdx.x;
      if (left != end - begin) __syncthreads();
      shared.rivals.put({place < count ? list[end - left + place] : mine.nowhere(), rule});
      __syncthreads();
      for (int first = 0; alive && first < count; first += kWarpSize) {
        const unsigned suspects =
            shared.rivals.suspects(mine, first, min(count - first, kWarpSize), rule.offset);
        alive = shared.rivals.conflicts(mine, first, suspects, rule, /*one_will_do=*/true) == 0;
      }
    }
  }
};

template <typename Real>
__global__ void __launch_bounds__(kChunk)
    suppress_kernel(const NmsInputs<Real> inputs, const KeptList<Real> lists,
                    const NmsOutputs outputs) {
  __shared__ SharedMemory<Real> shared;
  if (threadIdx.x == 0) shared.ticket = lists.take_ticket();
  __syncthreads();
  const int image = shared.ticket % inputs.images();
  const int chunk = shared.ticket / inputs.images();
  const KeptList<Real> list = lists.of_image(image);

  const int64_t rank = int64_t{chunk} * kChunk + threadIdx.x;
  const bool present = rank < inputs.count();
  const int64_t place = int64_t{image} * inputs.count() + rank;
  const int64_t index = present ? outputs.order[place] : 0;
  Contest<Real> contest{shared,
                        inputs.rule,
                        {inputs.candidate(image, index), inputs.rule},
                        present && inputs.may_be_kept(image, index)};
  contest.find_conflicts_in_chunk();
  int entry = contest.face_earlier_chunks(list, chunk);
  const bool kept = contest.decide();

  for (int word = 0; word < warp_index(); ++word) entry += __popc(shared.kept[word]);
  entry += count_before_lane(shared.kept[warp_index()]);
  if (kept) list.put(entry, contest.mine);
  __syncthreads();
  if (threadIdx.x == kChunk - 1) {
    list.publish({chunk + 1, entry + kept});
    if (outputs.kept_count != nullptr && rank + 1 >= inputs.count()) {
      *outputs.kept_count = entry + kept;
    }
  }
  if (outputs.mask != nullptr && present) outputs.mask[place] = kept;
  if (outputs.kept != nullptr && kept) outputs.kept[entry] = index;
}

}  // namespace

template <typename Real>
void suppress(const CudaContext& context, const NmsInputs<Real>& inputs,
              const NmsOutputs& outputs) {
  rank(context, inputs.scores, inputs.images(), inputs.count(), outputs.order);
  const LaunchShape shape{.blocks = inputs.images() * ceil_div(inputs.count(), kChunk),
                          .threads = kChunk};
  launch(context, suppress_kernel<Real>, shape, inputs, KeptList<Real>(context, inputs), outputs);
}

template void suppress(const CudaContext&, const NmsInputs<float>&, const NmsOutputs&);
template void suppress(const CudaContext&, const NmsInputs<double>&, const NmsOutputs&);

}  // namespace encoding_ops::kernels::detection
