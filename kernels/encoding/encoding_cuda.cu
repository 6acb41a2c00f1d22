// Picks the GPU kernels for a task.
#include "kernels/encoding/gpu/codeword_chunks.h"
#include "kernels/encoding/gpu/direct/plan.h"
#include "kernels/encoding/gpu/fused/plan.h"
#include "kernels/encoding/gpu/general/launch.cuh"

namespace encoding_ops::kernels::encoding {
namespace {

// Returns false, having queued nothing, if neither the direct nor the fused kernel suits.
template <typename T>
bool run_in_one_pass(const CudaContext& context, const GpuLimits& gpu, const Params<T>& p) {
  const std::optional<DirectPlan> direct = plan_direct(p.task, p.sizes);
  if constexpr (!std::is_same_v<T, double>) {
    const bool prefers_direct = direct && beats_fused_kernel<T>(*direct, p.sizes);
    if (!prefers_direct && run_fused(context, gpu, p)) return true;
  }
  if (direct) run_direct(context, gpu, *direct, p);
  return direct.has_value();
}

template <typename T>
void run_step_by_step(const CudaContext& context, const GpuLimits& gpu, const Params<T>& p) {
  p.is_nchw() ? run_general<true>(context, gpu, p) : run_general<false>(context, gpu, p);
}

// Returns false, having queued nothing, if chunks of the codewords would not pay.
template <typename T>
bool run_in_chunks(const CudaContext& context, const GpuLimits& gpu, const Params<T>& p) {
  const auto [images, positions, features, codewords] = p.sizes;
  const Steps steps = Steps::of(p);
  // A chunk must keep the GPU busy for longer than its launches take. Even a tiny image costs the
  // general kernels a whole tile.
  constexpr int64_t kLeastElements = int64_t{1} << 23;
  const int64_t elements = images * round_up(positions, kGemmRows) * round_up(features, kGemmRows);
  if (has_softmax(p.task) || codewords <= kFusedCodewords || elements < kLeastElements ||
      !(steps.projects || steps.pools)) {
    return false;
  }

  // Either kernel allocates once for a chunk, and the stream runs the chunks in order, so they can
  // share that.
  void* scratch = nullptr;
  size_t scratch_bytes = 0;
  CudaContext reusing = context;
  reusing.allocate = [&](size_t bytes) {
    if (bytes > scratch_bytes) scratch = context.allocate(scratch_bytes = bytes);
    return scratch;
  };
  for (int64_t first = 0; first < codewords; first += kFusedCodewords) {
    const Params<T> chunk = chunk_of(p, first, kFusedCodewords);
    if (run_in_one_pass(reusing, gpu, chunk)) continue;
    if (first == 0) return false;
    run_step_by_step(context, gpu, chunk);
  }
  if (p.grad_x) run_step_by_step(context, gpu, only_grad_x(p));
  return true;
}

}  // namespace

template <typename T>
void run(const CudaContext& context, const Params<T>& params) {
  const GpuLimits gpu = gpu_limits(context);
  if (run_in_one_pass(context, gpu, params) || run_in_chunks(context, gpu, params)) return;
  run_step_by_step(context, gpu, params);
}

#define INSTANTIATE(T) template void run(const CudaContext&, const Params<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
