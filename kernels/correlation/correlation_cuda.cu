// Schedules the launches of a correlation. Usually there is one forward and one backward. The
// kernels are in gpu/volume/kernels.cuh.
#include "kernels/correlation/correlation.h"
#include "kernels/correlation/gpu/nhwc_image.cuh"
#include "kernels/correlation/gpu/volume/box_sum.cuh"
#include "kernels/correlation/gpu/volume/kernels.cuh"

namespace encoding_ops::kernels::correlation {
namespace {

// The work of one launch: a run of images, and a window of the patch.
struct Chunk {
  int64_t first_image;
  int64_t images;
  Point first_entry;
  Point window;
  Point displacement;  // of the first entry
  Pass pass;

  template <typename T>
  [[nodiscard]] FeatureMap<T> of(FeatureMap<T> map) const {
    map.data += first_image * map.strides[0];
    return map;
  }

  template <typename T>
  [[nodiscard]] View<T, 5> of(View<T, 5> volume) const {
    volume.data = &volume(first_image, first_entry.y, first_entry.x, 0, 0);
    volume.sizes[0] = images;
    volume.sizes[1] = window.y;
    volume.sizes[2] = window.x;
    return volume;
  }
};

// Divides the work into chunks, so that a window fits a block and a scratch volume fits the memory
// bound. The constructor may transpose the maps to NHWC.
template <typename T>
class Schedule {
  using Real = Compute<T>;

 public:
  // `gradients` is how many are computed, and 0 for the forward pass.
  Schedule(const CudaContext& context, const Geometry& geometry, const FeatureMap<T>& first,
           const FeatureMap<T>& second, int gradients)
      : context_(context),
        geometry_(geometry),
        gpu_(gpu_limits(context)),
        first_(first),
        second_(second),
        jobs_(std::max(gradients, 1)),
        sizes_{Lattices(geometry.y),
               Lattices(geometry.x),
               0,
               first.sizes[1],
               gradients > 0,
               false,
               geometry.is_plain_volume() ? int{sizeof(T)} : int{sizeof(Real)}},
        plan_(plan()) {}

  [[nodiscard]] const FeatureMap<T>& first() const { return first_; }
  [[nodiscard]] const FeatureMap<T>& second() const { return second_; }
  [[nodiscard]] Point spacing() const { return {sizes_.y.spacing, sizes_.x.spacing}; }

  [[nodiscard]] GradientAccumulator<T> accumulator_for(const View<T, 4>& gradient) const {
    const bool divides_patch = plan_.window.y < patch().y || plan_.window.x < patch().x;
    const bool needs_halves = sizeof(T) == 2 && divides_patch && gradient;
    return {gradient.data,
            needs_halves ? context_.scratch<uint16_t>(images_ * sizes_.channels * pixels_of(first_))
                         : nullptr};
  }

  template <typename Visit>
  void for_each_chunk(const Visit& visit) const {
    for (int64_t image = 0; image < first_.sizes[0]; image += images_) {
      for (int u = 0; u < patch().y; u += plan_.window.y) {
        for (int v = 0; v < patch().x; v += plan_.window.x) {
          const Point remaining = patch() - Point{u, v};
          const Point window{std::min(remaining.y, plan_.window.y),
                             std::min(remaining.x, plan_.window.x)};
          visit(Chunk{image,
                      std::min(images_, first_.sizes[0] - image),
                      {u, v},
                      window,
                      {static_cast<int>(geometry_.y.displacement(u)),
                       static_cast<int>(geometry_.x.displacement(v))},
                      {u == 0 && v == 0, window.y == remaining.y && window.x == remaining.x}});
        }
      }
    }
  }

  // A chunk's plain volume in scratch memory, for a result that needs a box sum.
  template <typename Element>
  [[nodiscard]] View<Element, 5> volume_of(const Chunk& chunk) const {
    const int64_t plane = pixels_of(first_);
    const Point window = chunk.window;
    return {volume_,
            {chunk.images, window.y, window.x, first_.sizes[2], first_.sizes[3]},
            {plane * window.x * window.y, plane * window.x, plane, first_.sizes[3], 1}};
  }

  // Returns whether the kernel was compiled with programmatic dependent launch (sm_90 and later).
  template <auto kKernel, typename Job>
  bool launch_chunk(const Chunk& chunk, const Job& job) const {
    const bool can_overlap = prepare_kernel<kKernel>(context_, gpu_).capability >= 90;
    const VolumeShape shape{plan_.block,
                            StagingShape(plan_.block.tiling, chunk.window),
                            plan_.grid,
                            sizes_.y,
                            sizes_.x,
                            chunk.window,
                            static_cast<int>(sizes_.channels),
                            plan_.channel_chunks,
                            plan_.chunk_channels,
                            sizes_.nhwc};
    const bool follows_box_sum = sizes_.backward && !geometry_.is_plain_volume();
    launch(
        context_, kKernel,
        LaunchShape{.blocks = jobs_ * chunk.images * plan_.grid.per_image() * plan_.channel_chunks,
                    .threads = kThreads,
                    .shared_bytes = static_cast<size_t>(plan_.block.shared.bytes),
                    .starts_early = can_overlap && follows_box_sum},
        shape, job);
    return can_overlap;
  }

 private:
  [[nodiscard]] Point patch() const {
    return {static_cast<int>(geometry_.y.patch), static_cast<int>(geometry_.x.patch)};
  }
  [[nodiscard]] int64_t entries() const { return geometry_.y.patch * geometry_.x.patch; }

  // Transposing costs a pass over the maps. It pays where blocks would read each pixel many times,
  // or would use only a part of each 32-byte sector.
  [[nodiscard]] bool should_transpose() const {
    if (sizes_.channels < 2 * kStepChannels<T> || !geometry_.is_plain_volume()) return false;
    return sizes_.x.spacing > 1 || entries() > 256 || first_.strides[3] != 1 ||
           second_.strides[3] != 1;
  }

  // How many planes a scratch volume may have. A pass may allocate the size of the output plus two
  // copies of the inputs, its own results included. A divided 16-bit backward pass also needs one
  // image's lower halves.
  [[nodiscard]] int64_t max_scratch_planes(bool divides_patch) const {
    const int64_t plane = pixels_of(first_);
    const int64_t inputs = 2 * first_.sizes[0] * sizes_.channels * plane;
    const int64_t outputs = first_.sizes[0] * entries() * geometry_.y.outputs * geometry_.x.outputs;
    const bool needs_halves = sizeof(T) == 2 && sizes_.backward && divides_patch;
    const int64_t spare = inputs + (sizes_.backward ? outputs : inputs) -
                          (needs_halves ? inputs / first_.sizes[0] : 0);
    return std::max<int64_t>(spare / plane * sizeof(T) / sizeof(Real), 1);
  }

  VolumePlan plan() {
    sizes_.nhwc = is_compact_nhwc(first_) && is_compact_nhwc(second_);
    const bool transposes = !sizes_.nhwc && should_transpose();
    if (transposes) {
      ensure_compact_nhwc(context_, &first_, &second_);
      sizes_.nhwc = true;
    }
    const auto plan_for = [&](int64_t images, int64_t max_entries) {
      images_ = ceil_div(first_.sizes[0], ceil_div(first_.sizes[0], images));
      sizes_.images = jobs_ * images_;
      return plan_volume<T>(sizes_, gpu_, patch(), max_entries);
    };
    const auto area = [](Point window) { return int64_t{window.y} * window.x; };
    if (geometry_.is_plain_volume()) {
      const VolumePlan plan = plan_for(first_.sizes[0], entries());
      const bool needs_halves = sizeof(T) == 2 && jobs_ == 2 && area(plan.window) < entries();
      if (!transposes || !needs_halves) return plan;
      // The gradients and the transposed maps are two copies, so the lower halves must fit in the
      // size of the output.
      const int64_t images = first_.sizes[0] * entries() / (2 * sizes_.channels);
      return plan_for(std::max<int64_t>(images, 1), entries());
    }

    VolumePlan plan = plan_for(std::max<int64_t>(max_scratch_planes(false) / entries(), 1),
                               max_scratch_planes(false));
    if (area(plan.window) < entries()) plan = plan_for(1, max_scratch_planes(true));
    volume_ = context_.scratch<Real>(images_ * area(plan.window) * pixels_of(first_));
    return plan;
  }

  const CudaContext& context_;
  const Geometry& geometry_;
  GpuLimits gpu_;
  FeatureMap<T> first_;
  FeatureMap<T> second_;
  int jobs_;
  VolumeSizes sizes_;
  int64_t images_ = 0;  // in a chunk
  Real* volume_ = nullptr;
  VolumePlan plan_;
};

template <typename T, typename Result>
bool fill_volume(const Schedule<T>& schedule, const Chunk& chunk, const View<Result, 5>& volume,
                 Compute<T> scale) {
  return schedule.template launch_chunk<volume_kernel<T, Result>>(
      chunk, VolumeJob<T, Result>{chunk.of(schedule.first()), chunk.of(schedule.second()),
                                  chunk.displacement, volume, scale});
}

// Turns a job into that of the second map's gradient:
//
//   gradient[c, p] = sum over d of weights[d, p - d] * first[c, p - d]
//
// The window is reversed, and moving to the next entry also moves the weight's pixel.
template <typename T, typename Weight>
GradientJob<T, Weight> mirrored(GradientJob<T, Weight> job, Point window, Point spacing) {
  const Point last{window.y - 1, window.x - 1};
  job.displacement = Point{0, 0} - job.displacement - Point{last.y * spacing.y, last.x * spacing.x};
  auto& strides = job.weights.strides;
  job.first_weight = offset_of(strides, 0, last.y, last.x, job.displacement.y, job.displacement.x);
  strides[1] = spacing.y * strides[3] - strides[1];
  strides[2] = spacing.x * strides[4] - strides[2];
  return job;
}

template <typename T, typename Weight>
void gather_gradients(const Schedule<T>& schedule, const Chunk& chunk,
                      const View<const Weight, 5>& weights,
                      const GradientAccumulator<T> (&accumulators)[2], Compute<T> scale) {
  const int64_t skipped =
      chunk.first_image * schedule.first().sizes[1] * pixels_of(schedule.first());
  const auto job = [&](const FeatureMap<T>& other, const GradientAccumulator<T>& accumulator) {
    return GradientJob<T, Weight>{chunk.of(other),
                                  chunk.displacement,
                                  weights,
                                  0,
                                  {accumulator.data + skipped, accumulator.lower_halves}};
  };
  GradientJobs<T, Weight> jobs{{}, 0, scale, chunk.pass};
  if (accumulators[0].data != nullptr)
    jobs.at[jobs.count++] = job(schedule.second(), accumulators[0]);
  if (accumulators[1].data != nullptr) {
    jobs.at[jobs.count++] =
        mirrored(job(schedule.first(), accumulators[1]), chunk.window, schedule.spacing());
  }
  schedule.template launch_chunk<volume_backward_kernel<T, Weight>>(chunk, jobs);
}

}  // namespace

template <typename T>
void correlate(const CudaContext& context, const ForwardParams<T>& params) {
  using Real = Compute<T>;
  const Geometry& geometry = params.geometry;
  const auto scale = static_cast<Real>(geometry.scale);
  const Schedule<T> schedule(context, geometry, params.first, params.second, 0);
  schedule.for_each_chunk([&](const Chunk& chunk) {
    if (geometry.is_plain_volume()) {
      fill_volume(schedule, chunk, chunk.of(params.output), scale);
      return;
    }
    const bool can_overlap =
        fill_volume(schedule, chunk, schedule.template volume_of<Real>(chunk), 1);
    box_sum<Real, T>(
        context,
        {BoxAxis::of(geometry.y), BoxAxis::of(geometry.x),
         schedule.template volume_of<const Real>(chunk), chunk.of(params.output), scale},
        can_overlap);
  });
}

template <typename T>
void correlate_backward(const CudaContext& context, const BackwardParams<T>& params) {
  using Real = Compute<T>;
  const Geometry& geometry = params.geometry;
  const auto scale = static_cast<Real>(geometry.scale);
  const int gradients = (params.grad_first ? 1 : 0) + (params.grad_second ? 1 : 0);
  if (gradients == 0) return;
  const Schedule<T> schedule(context, geometry, params.first, params.second, gradients);
  const GradientAccumulator<T> accumulators[] = {schedule.accumulator_for(params.grad_first),
                                                 schedule.accumulator_for(params.grad_second)};
  schedule.for_each_chunk([&](const Chunk& chunk) {
    if (geometry.is_plain_volume()) {
      return gather_gradients(schedule, chunk, chunk.of(params.grad_output), accumulators, scale);
    }
    box_sum<T, Real>(context,
                     {BoxAxis::transpose_of(geometry.y), BoxAxis::transpose_of(geometry.x),
                      chunk.of(params.grad_output), schedule.template volume_of<Real>(chunk), 1},
                     /*starts_early=*/false);
    gather_gradients(schedule, chunk, schedule.template volume_of<const Real>(chunk), accumulators,
                     scale);
  });
}

#define INSTANTIATE(T)                                                  \
  template void correlate(const CudaContext&, const ForwardParams<T>&); \
  template void correlate_backward(const CudaContext&, const BackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
