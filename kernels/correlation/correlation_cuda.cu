// Cuts a correlation into launches. Usually that is one for each direction.
#include "kernels/correlation/correlation.h"
#include "kernels/correlation/gpu/packed_image.cuh"
#include "kernels/correlation/gpu/volume/box_sum.cuh"
#include "kernels/correlation/gpu/volume/kernels.cuh"

namespace encoding_ops::kernels::correlation {
namespace {

// Some images, and some of the patch.
struct Part {
  int64_t first_image;
  int64_t images;
  Point first;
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
    volume.data = &volume(first_image, first.y, first.x, 0, 0);
    volume.sizes[0] = images;
    volume.sizes[1] = window.y;
    volume.sizes[2] = window.x;
    return volume;
  }
};

template <typename T>
class Schedule {
  using Real = Compute<T>;

 public:
  // `gradients` is 0 for the forward pass.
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
               geometry.keeps_volume() ? int{sizeof(T)} : int{sizeof(Real)}},
        plan_(plan()) {}

  [[nodiscard]] const FeatureMap<T>& first() const { return first_; }
  [[nodiscard]] const FeatureMap<T>& second() const { return second_; }
  [[nodiscard]] Point spacing() const { return {sizes_.y.spacing, sizes_.x.spacing}; }

  [[nodiscard]] Totals<T> totals_in(const View<T, 4>& gradient) const {
    const bool splits_patch = plan_.window.y < patch().y || plan_.window.x < patch().x;
    const bool needs_halves = sizeof(T) == 2 && splits_patch && gradient;
    return {gradient.data,
            needs_halves ? context_.scratch<uint16_t>(images_ * sizes_.channels * pixels_of(first_))
                         : nullptr};
  }

  template <typename Visit>
  void for_each_part(const Visit& visit) const {
    for (int64_t image = 0; image < first_.sizes[0]; image += images_) {
      for (int u = 0; u < patch().y; u += plan_.window.y) {
        for (int v = 0; v < patch().x; v += plan_.window.x) {
          const Point left = patch() - Point{u, v};
          const Point window{std::min(left.y, plan_.window.y), std::min(left.x, plan_.window.x)};
          visit(Part{image,
                     std::min(images_, first_.sizes[0] - image),
                     {u, v},
                     window,
                     {static_cast<int>(geometry_.y.displacement(u)),
                      static_cast<int>(geometry_.x.displacement(v))},
                     {u == 0 && v == 0, window.y == left.y && window.x == left.x}});
        }
      }
    }
  }

  // Scratch memory for a part's volume, where that is not the result itself.
  template <typename Element>
  [[nodiscard]] View<Element, 5> volume_of(const Part& part) const {
    const int64_t plane = pixels_of(first_);
    const Point window = part.window;
    return {volume_,
            {part.images, window.y, window.x, first_.sizes[2], first_.sizes[3]},
            {plane * window.x * window.y, plane * window.x, plane, first_.sizes[3], 1}};
  }

  // Returns whether this build lets a kernel start before the previous one has ended.
  template <auto kKernel, typename Job>
  bool launch_part(const Part& part, const Job& job) const {
    const bool can_overlap = prepare_kernel<kKernel>(context_, gpu_).capability >= 90;
    const VolumeShape shape{plan_.block,
                            TableShape(plan_.block.tiling, part.window),
                            plan_.grid,
                            sizes_.y,
                            sizes_.x,
                            part.window,
                            static_cast<int>(sizes_.channels),
                            plan_.ranges,
                            plan_.range_channels,
                            sizes_.packed};
    const bool follows_box_sum = sizes_.backward && !geometry_.keeps_volume();
    launch(context_, kKernel,
           LaunchShape{.blocks = jobs_ * part.images * plan_.grid.per_image() * plan_.ranges,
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

  // Packing costs a pass over the maps. It pays where blocks would read them many times, or use
  // only a part of each sector.
  [[nodiscard]] bool should_pack() const {
    if (sizes_.channels < 2 * kStepChannels<T> || !geometry_.keeps_volume()) return false;
    return sizes_.x.spacing > 1 || entries() > 256 || first_.strides[3] != 1 ||
           second_.strides[3] != 1;
  }

  // What the promised bound leaves for a volume: two copies of the inputs beyond the output, of
  // which the gradients take one. A split patch also needs one image's lower halves.
  [[nodiscard]] int64_t spare_planes(bool splits_patch) const {
    const int64_t plane = pixels_of(first_);
    const int64_t inputs = 2 * first_.sizes[0] * sizes_.channels * plane;
    const int64_t outputs = first_.sizes[0] * entries() * geometry_.y.outputs * geometry_.x.outputs;
    const bool needs_halves = sizeof(T) == 2 && sizes_.backward && splits_patch;
    const int64_t spare = inputs + (sizes_.backward ? outputs : inputs) -
                          (needs_halves ? inputs / first_.sizes[0] : 0);
    return std::max<int64_t>(spare / plane * sizeof(T) / sizeof(Real), 1);
  }

  VolumePlan plan() {
    sizes_.packed = is_closely_packed(first_) && is_closely_packed(second_);
    if (!sizes_.packed && should_pack()) {
      pack(context_, &first_, &second_);
      sizes_.packed = true;
    }
    const auto plan_for = [&](int64_t images, int64_t most_entries) {
      images_ = ceil_div(first_.sizes[0], ceil_div(first_.sizes[0], images));
      sizes_.images = jobs_ * images_;
      return plan_volume<T>(sizes_, gpu_, patch(), most_entries);
    };
    if (geometry_.keeps_volume()) return plan_for(first_.sizes[0], entries());

    const auto area = [](Point window) { return int64_t{window.y} * window.x; };
    VolumePlan plan =
        plan_for(std::max<int64_t>(spare_planes(false) / entries(), 1), spare_planes(false));
    if (area(plan.window) < entries()) plan = plan_for(1, spare_planes(true));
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
  int64_t images_ = 0;  // in a part
  Real* volume_ = nullptr;
  VolumePlan plan_;
};

template <typename T, typename Result>
bool fill_volume(const Schedule<T>& schedule, const Part& part, const View<Result, 5>& volume,
                 Compute<T> scale) {
  return schedule.template launch_part<volume_kernel<T, Result>>(
      part, VolumeJob<T, Result>{part.of(schedule.first()), part.of(schedule.second()),
                                 part.displacement, volume, scale});
}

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
void gather_gradients(const Schedule<T>& schedule, const Part& part,
                      const View<const Weight, 5>& weights, const Totals<T> (&totals)[2],
                      Compute<T> scale) {
  const int64_t skipped =
      part.first_image * schedule.first().sizes[1] * pixels_of(schedule.first());
  const auto job = [&](const FeatureMap<T>& other, const Totals<T>& all) {
    return GradientJob<T, Weight>{
        part.of(other), part.displacement, weights, 0, {all.data + skipped, all.lower_halves}};
  };
  GradientJobs<T, Weight> jobs{{}, 0, scale, part.pass};
  if (totals[0].data != nullptr) jobs.at[jobs.count++] = job(schedule.second(), totals[0]);
  if (totals[1].data != nullptr) {
    jobs.at[jobs.count++] =
        mirrored(job(schedule.first(), totals[1]), part.window, schedule.spacing());
  }
  schedule.template launch_part<volume_backward_kernel<T, Weight>>(part, jobs);
}

}  // namespace

template <typename T>
void correlate(const CudaContext& context, const ForwardParams<T>& params) {
  using Real = Compute<T>;
  const Geometry& geometry = params.geometry;
  const auto scale = static_cast<Real>(geometry.scale);
  const Schedule<T> schedule(context, geometry, params.first, params.second, 0);
  schedule.for_each_part([&](const Part& part) {
    if (geometry.keeps_volume()) {
      fill_volume(schedule, part, part.of(params.output), scale);
      return;
    }
    const bool can_overlap =
        fill_volume(schedule, part, schedule.template volume_of<Real>(part), 1);
    box_sum<Real, T>(context,
                     {BoxAxis::of(geometry.y), BoxAxis::of(geometry.x),
                      schedule.template volume_of<const Real>(part), part.of(params.output), scale},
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
  const Totals<T> totals[] = {schedule.totals_in(params.grad_first),
                              schedule.totals_in(params.grad_second)};
  schedule.for_each_part([&](const Part& part) {
    if (geometry.keeps_volume()) {
      return gather_gradients(schedule, part, part.of(params.grad_output), totals, scale);
    }
    box_sum<T, Real>(context,
                     {BoxAxis::transpose_of(geometry.y), BoxAxis::transpose_of(geometry.x),
                      part.of(params.grad_output), schedule.template volume_of<Real>(part), 1},
                     /*starts_early=*/false);
    gather_gradients(schedule, part, schedule.template volume_of<const Real>(part), totals, scale);
  });
}

#define INSTANTIATE(T)                                                  \
  template void correlate(const CudaContext&, const ForwardParams<T>&); \
  template void correlate_backward(const CudaContext&, const BackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
