// The poolers on the CPU. geometry/ has the formulas.
//
// All channels share a bin's geometry, so SIMD lanes run across channels, and the taps are computed
// once for a whole block of channels. That needs channels-last data, so a task works on windows
// (cpu/window.h): dense copies that are the same for every layout and dtype of the tensors.
//
//   forward:   input       -> map window  -> BandKernel -> bins window -> output
//   backward:  grad_output -> bins window -> BandKernel -> map window  -> grad_map
//
// If the bins touch little of the map, its windows are in place instead (cpu/plan.h).
// cpu/schedule.h cuts the bins into bands, and cpu/*_bins.h have the arithmetic on one band.
#include <functional>

#include "kernels/detection/cpu/align_bins.h"
#include "kernels/detection/cpu/crop_bins.h"
#include "kernels/detection/cpu/plan.h"
#include "kernels/detection/cpu/pool_bins.h"
#include "kernels/detection/cpu/two_level_sum.h"

namespace encoding_ops::kernels::detection {
namespace {

using cpu::Band;
using cpu::BandGroup;
using cpu::Plan;

// One thread's buffers, which its tasks reuse.
template <typename Real>
struct Workspace {
  Workspace(const CpuContext& context, int block)
      : map(context, block), bins(context, block), argmax(context, block) {}

  cpu::Window<Real> map;
  cpu::Window<Real> bins;
  cpu::Window<int32_t> argmax;
  cpu::RoiAlignBins<Real> roi_align;
  cpu::RoiPoolBins<Real> roi_pool;
  PartialSums<Real> partial_sums;
};

// One pooler's arithmetic, between the workspace's map and the band that is in its bins.
template <typename Real>
using BandKernel = std::function<void(Workspace<Real>&, const Band&)>;

// The number of tasks that is worth waking a thread for, if all `tasks` cover `values` together.
int64_t grain_for(int64_t values, int64_t tasks) {
  constexpr int64_t kValuesPerThread = 1 << 14;
  return ceil_div(kValuesPerThread, std::max<int64_t>(values / tasks, 1));
}

template <typename T>
int64_t size_of(const View<T, 4>& tensor) {
  return tensor.sizes[0] * tensor.sizes[1] * tensor.sizes[2] * tensor.sizes[3];
}

template <typename Real>
int64_t taps_per_bin(const RoiAlign<Real>& pooler) {
  if (pooler.lattice == Lattice::kCorners) return 4;
  const int64_t ratio = pooler.sampling_ratio;
  return ratio > 0 ? 4 * ratio * ratio : cpu::kEveryPixel;
}

// The bands of a pass that reads the maps.
struct Reading {
  std::vector<BandGroup> groups;
  int64_t taps;
  Plan plan;

  template <typename T>
  static Reading of(std::span<const Band> bands, int64_t channels, int64_t taps_per_bin) {
    std::vector<BandGroup> groups = cpu::group_bands(bands);
    const int64_t taps = cpu::count_taps(bands, taps_per_bin);
    const Plan plan = Plan::to_read<T>(channels, taps, groups);
    return {std::move(groups), taps, plan};
  }
};

// A task is one group of bands and one block of channels. Groups differ in cost and blocks do not,
// so the block varies slowest, which balances the ranges that the threads get.
template <typename T>
void run_forward(const CpuContext& context, const Reading& reading, const Pyramid<const T>& maps,
                 const View<T, 4>& output, const BandKernel<Compute<T>>& kernel) {
  using Real = Compute<T>;
  const Plan plan = reading.plan;
  const int64_t channels = output.sizes[1];
  const int64_t count = std::ssize(reading.groups);
  const int64_t tasks = ceil_div(channels, plan.block) * count;
  const int64_t grain = grain_for(reading.taps * channels, tasks);
  context.parallel_for(tasks, grain, [&](int64_t begin, int64_t end) {
    Workspace<Real> workspace(context, plan.block);
    for (int64_t task = begin; task < end; ++task) {
      const BandGroup& group = reading.groups[task % count];
      const int64_t channel = task / count * plan.block;
      group.open(maps, channel, plan.in_place, workspace.map);
      for (const Band& band : group.bands) {
        workspace.bins.move_to(band.extent(channel), channels);
        kernel(workspace, band);
        workspace.bins.write(output);
      }
    }
  });
}

template <typename T>
void fill_with_zeros(const CpuContext& context, const View<T, 4>& dense) {
  constexpr int64_t kValuesPerThread = 1 << 16;
  context.parallel_for(size_of(dense), kValuesPerThread, [&](int64_t begin, int64_t end) {
    std::memset(dense.data + begin, 0, (end - begin) * sizeof(T));
  });
}

// A task owns one plane for one block of channels. So no two threads add to one pixel, and the
// order of each sum is fixed.
template <typename T>
void run_backward(const CpuContext& context, std::span<const Band> bands, int64_t taps_per_bin,
                  const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps,
                  const BandKernel<Compute<T>>& kernel) {
  using Real = Compute<T>;
  const int64_t channels = grad_output.sizes[1];
  int64_t planes = 0;
  int64_t pixels = 0;
  for (const View<T, 4>& level : grad_maps.levels) {
    planes = std::max(planes, level.sizes[0] * grad_maps.count);
    pixels += size_of(level) / channels;
  }
  const int64_t taps = cpu::count_taps(bands, taps_per_bin);
  const Plan plan = Plan::of<T>(channels, taps, pixels);
  for (const View<T, 4>& level : grad_maps.levels) {
    if (plan.in_place && level) fill_with_zeros(context, level);
  }
  const int64_t tasks = ceil_div(channels, plan.block) * planes;
  const int64_t grain = grain_for((taps + (plan.in_place ? 0 : pixels)) * channels, tasks);
  context.parallel_for(tasks, grain, [&](int64_t begin, int64_t end) {
    Workspace<Real> workspace(context, plan.block);
    for (int64_t task = begin; task < end; ++task) {
      const auto plane = static_cast<int>(task % planes);
      const int64_t channel = task / planes * plan.block;
      const View<T, 4>& grad_map = grad_maps.levels[plane % grad_maps.count];
      if (!grad_map) continue;
      const cpu::Extent image{plane / grad_maps.count,
                              channel,
                              {0, static_cast<int>(grad_map.sizes[2])},
                              {0, static_cast<int>(grad_map.sizes[3])}};
      if (!plan.in_place) {
        workspace.map.move_to(image, channels);
        workspace.map.clear();
      } else if constexpr (std::is_same_v<T, Real>) {
        workspace.map.refer_to(grad_map, image);
      }
      const std::span<const Band> plane_bands = cpu::bands_on(bands, plane);
      cpu::TwoLevelSum<Real> two_level_sum(workspace.map, plane_bands);
      for (const Band& band : plane_bands) {
        workspace.bins.read(grad_output, band.extent(channel));
        kernel(workspace, band);
        two_level_sum.after_band(band);
      }
      two_level_sum.restore();
      workspace.partial_sums.restore();
      if (!plan.in_place) workspace.map.write(grad_map);
    }
  });
}

// A task is one group of bands with all its channels, because the result sums over them. The size
// of a block affects the rounding of that sum, so the plan depends on the shapes alone.
template <typename T>
void grid_gradient(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
                   std::span<const Band> bands, const View<const T, 4>& map,
                   const CropGradients<T>& gradients) {
  using Real = Compute<T>;
  const std::vector<BandGroup> groups = cpu::group_bands(bands);
  const Pyramid<const T> maps{{map}};
  const int64_t channels = map.sizes[1];
  const int64_t values = size_of(gradients.of_output);
  const Plan plan = Plan::of<T>(channels, 4 * values / channels, size_of(map) / channels);
  const int64_t grain = grain_for(values, std::ssize(groups));
  context.parallel_for(std::ssize(groups), grain, [&](int64_t begin, int64_t end) {
    Workspace<Real> workspace(context, plan.block);
    for (const BandGroup& group : std::span(groups).subspan(begin, end - begin)) {
      for (int64_t channel = 0; channel < channels; channel += plan.block) {
        group.open(maps, channel, plan.in_place, workspace.map);
        for (const Band& band : group.bands) {
          workspace.bins.read(gradients.of_output, band.extent(channel));
          cpu::crop_grid_backward(pooler, workspace.map, workspace.bins, gradients.of_grid);
        }
      }
    }
  });
}

}  // namespace

template <typename T>
void roi_align(const CpuContext& context, const RoiAlign<Compute<T>>& pooler,
               const Pyramid<const T>& maps, const View<T, 4>& output) {
  const auto bands = cpu::bands_of(context, pooler, output.sizes[0]);
  run_forward<T>(context, Reading::of<T>(bands, output.sizes[1], taps_per_bin(pooler)), maps,
                 output, [&](auto& workspace, const Band& band) {
                   if (band.footprint.pixels() == 0) return workspace.bins.clear();
                   workspace.roi_align.forward(pooler, workspace.map, workspace.bins);
                 });
}

template <typename T>
void roi_align_backward(const CpuContext& context, const RoiAlign<Compute<T>>& pooler,
                        const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps) {
  run_backward<T>(context, cpu::bands_of(context, pooler, grad_output.sizes[0]),
                  taps_per_bin(pooler), grad_output, grad_maps,
                  [&](auto& workspace, const Band& /*band*/) {
                    workspace.roi_align.backward(pooler, workspace.bins, workspace.map);
                  });
}

template <typename T>
void roi_pool(const CpuContext& context, const RoiPool& pooler, const View<const T, 4>& map,
              const View<T, 4>& output, const View<int32_t, 4>& argmax) {
  const int64_t channels = output.sizes[1];
  const auto bands = cpu::bands_of(context, pooler, output.sizes[0]);
  Reading reading = Reading::of<T>(bands, channels, cpu::kEveryPixel);
  // Large bins fill the lanes with the pixels of one channel, which saves transposing them.
  constexpr int64_t kLargeBin = 64;
  if (reading.plan.block == cpu::kNarrowBlock && map.strides[3] == 1 &&
      reading.taps >= kLargeBin * (size_of(output) / channels)) {
    reading.plan = Plan::to_read<T>(1, reading.taps, reading.groups);
  }
  run_forward<T>(context, reading, {{map}}, output, [&](auto& workspace, const Band& /*band*/) {
    workspace.argmax.move_to(workspace.bins.extent(), channels);
    workspace.roi_pool.forward(pooler, kLowestFinite<T>, workspace.map, workspace.bins,
                               workspace.argmax);
    workspace.argmax.write(argmax);
  });
}

template <typename T>
void roi_pool_backward(const CpuContext& context, const RoiPool& pooler,
                       const View<const T, 4>& grad_output, const View<const int32_t, 4>& argmax,
                       const View<T, 4>& grad_map) {
  run_backward<T>(context, cpu::bands_of(context, pooler, grad_output.sizes[0]), 1, grad_output,
                  {{grad_map}}, [&](auto& workspace, const Band& /*band*/) {
                    workspace.argmax.read(argmax, workspace.bins.extent());
                    workspace.roi_pool.backward(workspace.bins, workspace.argmax, workspace.map);
                  });
}

template <typename T>
void roi_crop(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
              const View<const T, 4>& map, const View<T, 4>& output) {
  const auto bands = cpu::bands_of(context, pooler, output.sizes[0]);
  run_forward<T>(context, Reading::of<T>(bands, output.sizes[1], 4), {{map}}, output,
                 [&](auto& workspace, const Band& /*band*/) {
                   cpu::crop_forward(pooler, workspace.map, workspace.bins);
                 });
}

template <typename T>
void roi_crop_backward(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
                       const View<const T, 4>& map, const CropGradients<T>& gradients) {
  const auto bands = cpu::bands_of(context, pooler, pooler.grid.sizes[0]);
  if (gradients.of_map) {
    run_backward<T>(context, bands, 4, gradients.of_output, {{gradients.of_map}},
                    [&](auto& workspace, const Band& /*band*/) {
                      cpu::crop_backward(pooler, workspace.bins, workspace.map,
                                         workspace.partial_sums);
                    });
  }
  if (gradients.of_grid) grid_gradient(context, pooler, bands, map, gradients);
}

#define INSTANTIATE(T) ENCODING_INSTANTIATE_POOLING(CpuContext, T)
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace encoding_ops::kernels::detection
