#include <functional>

#include "kernels/detection/cpu/bins.h"
#include "kernels/detection/cpu/crowded_sums.h"
#include "kernels/detection/cpu/schedule.h"

namespace encoding_ops::kernels::detection {
namespace {

using cpu::Band;
using cpu::Batch;

// What one thread works in.
template <typename Real>
struct Workspace {
  Workspace(const CpuContext& context, int block)
      : map(context, block), bins(context, block), argmax(context, block) {}

  cpu::Window<Real> map;
  cpu::Window<Real> bins;
  cpu::Window<int32_t> argmax;
  cpu::AlignedBins<Real> aligned;
  PartialSums<Real> partial_sums;
};

// Does the arithmetic between the workspace's map and bins.
template <typename Real>
using Step = std::function<void(Workspace<Real>&)>;

// So many tasks of `values` each are worth waking a thread for.
int64_t grain_for(int64_t values, int64_t tasks) {
  constexpr int64_t kValuesPerThread = 1 << 14;
  return ceil_div(kValuesPerThread, std::max<int64_t>(values / tasks, 1));
}

template <typename T>
int64_t size_of(const View<T, 4>& tensor) {
  return tensor.sizes[0] * tensor.sizes[1] * tensor.sizes[2] * tensor.sizes[3];
}

// A task is one batch and one block of channels. Blocks cost alike, so they vary slowest.
template <typename T>
void pool(const CpuContext& context, const std::vector<Band>& bands, const Pyramid<const T>& maps,
          const View<T, 4>& output, const Step<Compute<T>>& step) {
  using Real = Compute<T>;
  const std::vector<Batch> batches = cpu::batches_of(bands);
  const int block = cpu::block_size<Real>(output.sizes[1]);
  const int64_t count = std::ssize(batches);
  const int64_t tasks = ceil_div(output.sizes[1], block) * count;
  context.parallel_for(tasks, grain_for(size_of(output), tasks), [&](int64_t begin, int64_t end) {
    Workspace<Real> space(context, block);
    for (int64_t task = begin; task < end; ++task) {
      const Batch& batch = batches[task % count];
      const int64_t channel = task / count * block;
      batch.read(maps, channel, space.map);
      for (const Band& band : batch.bands) {
        space.bins.move_to(band.extent(channel));
        step(space);
        space.bins.write(output);
      }
    }
  });
}

// A task owns one plane of one block of channels, so the order of each sum is fixed.
template <typename T>
void spread(const CpuContext& context, const std::vector<Band>& bands,
            const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps,
            const Step<Compute<T>>& step) {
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
    Workspace<Real> space(context, block);
    for (int64_t task = begin; task < end; ++task) {
      const auto plane = static_cast<int>(task % planes);
      const int64_t channel = task / planes * block;
      const View<T, 4>& grad_map = grad_maps.levels[plane % grad_maps.count];
      if (!grad_map) continue;
      space.map.move_to({plane / grad_maps.count,
                         channel,
                         {0, static_cast<int>(grad_map.sizes[2])},
                         {0, static_cast<int>(grad_map.sizes[3])}});
      space.map.clear();
      cpu::CrowdedSums<Real> crowded(space.map);
      for (const Band& band : cpu::bands_on(bands, plane)) {
        space.bins.read(grad_output, band.extent(channel));
        step(space);
        crowded.count(band);
      }
      crowded.restore();
      space.partial_sums.restore();
      space.map.write(grad_map);
    }
  });
}

// A task is one batch with all its channels, since they are summed.
template <typename T>
void grid_gradient(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
                   const std::vector<Band>& bands, const View<const T, 4>& map,
                   const CropGradients<T>& gradients) {
  using Real = Compute<T>;
  const std::vector<Batch> batches = cpu::batches_of(bands);
  const Pyramid<const T> maps{{map}};
  const int block = cpu::block_size<Real>(map.sizes[1]);
  const int64_t grain = grain_for(size_of(gradients.of_output), std::ssize(batches));
  context.parallel_for(std::ssize(batches), grain, [&](int64_t begin, int64_t end) {
    Workspace<Real> space(context, block);
    for (const Batch& batch : std::span(batches).subspan(begin, end - begin)) {
      for (int64_t channel = 0; channel < map.sizes[1]; channel += block) {
        batch.read(maps, channel, space.map);
        for (const Band& band : batch.bands) {
          space.bins.read(gradients.of_output, band.extent(channel));
          cpu::add_to_grid(pooler, space.map, space.bins, gradients.of_grid);
        }
      }
    }
  });
}

}  // namespace

template <typename T>
void roi_align(const CpuContext& context, const RoiAlign<Compute<T>>& pooler,
               const Pyramid<const T>& maps, const View<T, 4>& output) {
  pool<T>(context, cpu::bands_of(pooler, output.sizes[0]), maps, output,
          [&](auto& space) { space.aligned.forward(pooler, space.map, space.bins); });
}

template <typename T>
void roi_align_backward(const CpuContext& context, const RoiAlign<Compute<T>>& pooler,
                        const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps) {
  spread<T>(context, cpu::bands_of(pooler, grad_output.sizes[0]), grad_output, grad_maps,
            [&](auto& space) { space.aligned.backward(pooler, space.bins, space.map); });
}

template <typename T>
void roi_pool(const CpuContext& context, const RoiPool& pooler, const View<const T, 4>& map,
              const View<T, 4>& output, const View<int32_t, 4>& argmax) {
  pool<T>(context, cpu::bands_of(pooler, output.sizes[0]), {{map}}, output, [&](auto& space) {
    space.argmax.move_to(space.bins.extent());
    cpu::take_maxima(pooler, kLowestFinite<T>, space.map, space.bins, space.argmax);
    space.argmax.write(argmax);
  });
}

template <typename T>
void roi_pool_backward(const CpuContext& context, const RoiPool& pooler,
                       const View<const T, 4>& grad_output, const View<const int32_t, 4>& argmax,
                       const View<T, 4>& grad_map) {
  spread<T>(context, cpu::bands_of(pooler, grad_output.sizes[0]), grad_output, {{grad_map}},
            [&](auto& space) {
              space.argmax.read(argmax, space.bins.extent());
              cpu::add_to_maxima(pooler, space.bins, space.argmax, space.map);
            });
}

template <typename T>
void roi_crop(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
              const View<const T, 4>& map, const View<T, 4>& output) {
  pool<T>(context, cpu::bands_of(pooler, output.sizes[0]), {{map}}, output,
          [&](auto& space) { cpu::crop(pooler, space.map, space.bins); });
}

template <typename T>
void roi_crop_backward(const CpuContext& context, const RoiCrop<Compute<T>>& pooler,
                       const View<const T, 4>& map, const CropGradients<T>& gradients) {
  const std::vector<Band> bands = cpu::bands_of(pooler, pooler.grid.sizes[0]);
  if (gradients.of_map) {
    spread<T>(context, bands, gradients.of_output, {{gradients.of_map}}, [&](auto& space) {
      cpu::add_to_cropped(pooler, space.bins, space.map, space.partial_sums);
    });
  }
  if (gradients.of_grid) grid_gradient(context, pooler, bands, map, gradients);
}

#define INSTANTIATE(T) ENCODING_INSTANTIATE_POOLING(CpuContext, T)
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace encoding_ops::kernels::detection
