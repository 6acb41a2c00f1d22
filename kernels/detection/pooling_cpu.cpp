// The poolers on the CPU. geometry/ has the formulas.
//
// All channels share a bin's geometry, so SIMD lanes run across channels, and the taps are computed
// once for a whole block of channels. That needs channels-last data, so a task works on windows
// (cpu/window.h): dense copies that are the same for every layout and dtype of the tensors.
//
//   forward:   input       -> map window  -> BandKernel -> bins window -> output
//   backward:  grad_output -> bins window -> BandKernel -> map window  -> grad_map
//
// cpu/schedule.h cuts the bins into bands, and cpu/bins.h has each pooler's arithmetic on one band.
#include <functional>

#include "kernels/detection/cpu/bins.h"
#include "kernels/detection/cpu/schedule.h"
#include "kernels/detection/cpu/two_level_sum.h"

namespace encoding_ops::kernels::detection {
namespace {

using cpu::Band;
using cpu::BandGroup;

// One thread's buffers, which its tasks reuse.
template <typename Real>
struct Workspace {
  Workspace(const CpuContext& context, int block)
      : map(context, block), bins(context, block), argmax(context, block) {}

  cpu::Window<Real> map;
  cpu::Window<Real> bins;
  cpu::Window<int32_t> argmax;
  cpu::RoiAlignBins<Real> roi_align;
  PartialSums<Real> partial_sums;
};

// One pooler's arithmetic, between the workspace's map and the band that is in its bins.
template <typename Real>
using BandKernel = std::function<void(Workspace<Real>&)>;

// The number of tasks that is worth waking a thread for, if all `tasks` cover `values` together.
int64_t grain_for(int64_t values, int64_t tasks) {
  constexpr int64_t kValuesPerThread = 1 << 14;
  return ceil_div(kValuesPerThread, std::max<int64_t>(values / tasks, 1));
}

template <typename T>
int64_t size_of(const View<T, 4>& tensor) {
  return tensor.sizes[0] * tensor.sizes[1] * tensor.sizes[2] * tensor.sizes[3];
}

// A task is one group of bands and one block of channels. Groups differ in cost and blocks do not,
// so the block varies slowest, which balances the ranges that the threads get.
template <typename T>
void run_forward(const CpuContext& context, const std::vector<Band>& bands,
                 const Pyramid<const T>& maps, const View<T, 4>& output,
                 const BandKernel<Compute<T>>& kernel) {
  using Real = Compute<T>;
  const std::vector<BandGroup> groups = cpu::group_bands(bands);
  const int block = cpu::block_size<Real>(output.sizes[1]);
  const int64_t count = std::ssize(groups);
  const int64_t tasks = ceil_div(output.sizes[1], block) * count;
  context.parallel_for(tasks, grain_for(size_of(output), tasks), [&](int64_t begin, int64_t end) {
    Workspace<Real> workspace(context, block);
    for (int64_t task = begin; task < end; ++task) {
      const BandGroup& group = groups[task % count];
      const int64_t channel = task / count * block;
      group.read(maps, channel, workspace.map);
      for (const Band& band : group.bands) {
        workspace.bins.move_to(band.extent(channel));
        kernel(workspace);
        workspace.bins.write(output);
      }
    }
  });
}

// A task owns one plane for one block of channels. So no two threads add to one pixel, and the
// order of each sum is fixed.
template <typename T>
void run_backward(const CpuContext& context, const std::vector<Band>& bands,
                  const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps,
                  const BandKernel<Compute<T>>& kernel) {
  using Real = Compute<T>;
  int64_t planes = 0;
  int64_t values = size_of(grad_output);
  for (const View<T, 4>& level : grad_maps.levels) {
    planes = std::max(planes, level.sizes[0] * grad_maps.count);
    values += size_of(level);
  }
  const int block = cpu::block_size<Real>(grad_output.sizes[1]);
  const int64_t tasks = ceil_div(grad_output.sizes[1], block) * planes;
  context.parallel_for(tasks, grain_for(values, tasks), [&](int64_t begin, int64_t end) {
    Workspace<Real> workspace(context, block);
    for (int64_t task = begin; task < end; ++task) {
      const auto plane = static_cast<int>(task % planes);
      const int64_t channel = task / planes * block;
      const View<T, 4>& grad_map = grad_maps.levels[plane % grad_maps.count];
      if (!grad_map) continue;
      workspace.map.move_to({plane / grad_maps.count,
                             channel,
                             {0, static_cast<int>(grad_map.sizes[2])},
                             {0, static_cast<int>(grad_map.sizes[3])}});
      workspace.map.clear();
      cpu::TwoLevelSum<Real> two_level_sum(workspace.map);
      for (const Band& band : cpu::bands_on(bands, plane)) {
        workspace.bins.read(grad_output, band.extent(channel));
        kernel(workspace);
        two_level_sum.after_band(band);
      }
      two_level_sum.restore();
      workspace.partial_sums.restore();
      workspace.map.write(grad_map);
    }
  });
}

// A task is one group of bands with all its channels, because the result sums over them.
template <typename T>
void grid_gradient(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
                   const std::vector<Band>& bands, const View<const T, 4>& map,
                   const CropGradients<T>& gradients) {
  using Real = Compute<T>;
  const std::vector<BandGroup> groups = cpu::group_bands(bands);
  const Pyramid<const T> maps{{map}};
  const int block = cpu::block_size<Real>(map.sizes[1]);
  const int64_t grain = grain_for(size_of(gradients.of_output), std::ssize(groups));
  context.parallel_for(std::ssize(groups), grain, [&](int64_t begin, int64_t end) {
    Workspace<Real> workspace(context, block);
    for (const BandGroup& group : std::span(groups).subspan(begin, end - begin)) {
      for (int64_t channel = 0; channel < map.sizes[1]; channel += block) {
        group.read(maps, channel, workspace.map);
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
  run_forward<T>(
      context, cpu::bands_of(pooler, output.sizes[0]), maps, output,
      [&](auto& workspace) { workspace.roi_align.forward(pooler, workspace.map, workspace.bins); });
}

template <typename T>
void roi_align_backward(const CpuContext& context, const RoiAlign<Compute<T>>& pooler,
                        const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps) {
  run_backward<T>(context, cpu::bands_of(pooler, grad_output.sizes[0]), grad_output, grad_maps,
                  [&](auto& workspace) {
                    workspace.roi_align.backward(pooler, workspace.bins, workspace.map);
                  });
}

template <typename T>
void roi_pool(const CpuContext& context, const RoiPool& pooler, const View<const T, 4>& map,
              const View<T, 4>& output, const View<int32_t, 4>& argmax) {
  run_forward<T>(context, cpu::bands_of(pooler, output.sizes[0]), {{map}}, output,
                 [&](auto& workspace) {
                   workspace.argmax.move_to(workspace.bins.extent());
                   cpu::max_pool_forward(pooler, kLowestFinite<T>, workspace.map, workspace.bins,
                                         workspace.argmax);
                   workspace.argmax.write(argmax);
                 });
}

template <typename T>
void roi_pool_backward(const CpuContext& context, const RoiPool& pooler,
                       const View<const T, 4>& grad_output, const View<const int32_t, 4>& argmax,
                       const View<T, 4>& grad_map) {
  run_backward<T>(context, cpu::bands_of(pooler, grad_output.sizes[0]), grad_output, {{grad_map}},
                  [&](auto& workspace) {
                    workspace.argmax.read(argmax, workspace.bins.extent());
                    cpu::max_pool_backward(pooler, workspace.bins, workspace.argmax, workspace.map);
                  });
}

template <typename T>
void roi_crop(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
              const View<const T, 4>& map, const View<T, 4>& output) {
  run_forward<T>(
      context, cpu::bands_of(pooler, output.sizes[0]), {{map}}, output,
      [&](auto& workspace) { cpu::crop_forward(pooler, workspace.map, workspace.bins); });
}

template <typename T>
void roi_crop_backward(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
                       const View<const T, 4>& map, const CropGradients<T>& gradients) {
  const std::vector<Band> bands = cpu::bands_of(pooler, pooler.grid.sizes[0]);
  if (gradients.of_map) {
    run_backward<T>(
        context, bands, gradients.of_output, {{gradients.of_map}}, [&](auto& workspace) {
          cpu::crop_backward(pooler, workspace.bins, workspace.map, workspace.partial_sums);
        });
  }
  if (gradients.of_grid) grid_gradient(context, pooler, bands, map, gradients);
}

#define INSTANTIATE(T) ENCODING_INSTANTIATE_POOLING(CpuContext, T)
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace encoding_ops::kernels::detection
