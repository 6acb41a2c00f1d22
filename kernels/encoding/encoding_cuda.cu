// Picks the GPU kernels for a task.
#include "kernels/encoding/gpu/codeword_chunks.h"
#include "kernels/encoding/gpu/direct/plan.h"
#include "kernels/encoding/gpu/fused/plan.h"
#include "kernels/encoding/gpu/general/launch.cuh"
#include "kernels/encoding/gpu/image_ranges.cuh"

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

// Whether a part of the task would keep the GPU busy for longer than its launches take. Even a tiny
// image costs the general kernels a whole tile.
bool is_worth_cutting(const Sizes& sizes) {
  constexpr int64_t kLeastElements = int64_t{1} << 23;
  const int64_t per_image =
      round_up(sizes.positions, kGemmRows) * round_up(sizes.features, kGemmRows);
  return sizes.images * per_image >= kLeastElements;
}

// Returns false, having queued nothing, if chunks of the codewords would not pay.
template <typename T>
bool run_in_chunks(const CudaContext& context, const GpuLimits& gpu, const Params<T>& p) {
  const int64_t codewords = p.sizes.codewords;
  const Steps steps = Steps::of(p);
  if (has_softmax(p.task) || codewords <= kFusedCodewords || !is_worth_cutting(p.sizes) ||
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

// The first `count` images take the best kernels for them, and the others the general ones.
template <typename T>
void run_head_and_tail(const CudaContext& context, const GpuLimits& gpu, const Params<T>& p,
                       int64_t count) {
  const bool has_sums = p.grad_codewords || p.grad_scale;
  const int64_t row = range_row_size(p.sizes);
  Compute<T>* const head = has_sums ? context.scratch<Compute<T>>(2 * row) : nullptr;
  Compute<T>* const tail = has_sums ? head + row : nullptr;
  run(context, images_of(p, 0, count, head));
  run_step_by_step(context, gpu, images_of(p, count, p.sizes.images - count, tail));
  if (has_sums) add_ranges(context, p, head, 2);
}

}  // namespace

template <typename T>
void run(const CudaContext& context, const Params<T>& params) {
  const GpuLimits gpu = gpu_limits(context);
  if (run_in_one_pass(context, gpu, params)) return;
  // The fused kernel needs x to end on a vector's boundary, so the last few images go apart.
  const int64_t head = images_in_whole_vectors<T>(params.sizes);
  if (0 < head && head < params.sizes.images && is_worth_cutting(params.sizes)) {
    return run_head_and_tail(context, gpu, params, head);
  }
  if (!run_in_chunks(context, gpu, params)) run_step_by_step(context, gpu, params);
}

#define INSTANTIATE(T) template void run(const CudaContext&, const Params<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
