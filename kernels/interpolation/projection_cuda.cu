// Launches the projections, whose kernels are in gpu/projection/. The type of the support selects
// the overload of launch_projection(): the one in mean.cuh or the one in z_buffer.cuh.
#include "kernels/interpolation/gpu/projection/fill_backward.cuh"
#include "kernels/interpolation/gpu/projection/mean.cuh"
#include "kernels/interpolation/gpu/projection/z_buffer.cuh"
#include "kernels/interpolation/projection.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace gpu;

template <typename Real>
SourceMaps<Real> source_maps(const ProjectionInputs<Real>& inputs) {
  return {FlowField<Real>::inside(inputs.flow), inputs.inv_depth};
}

}  // namespace

template <typename Real, typename Support>
void project(const CudaContext& context, const ProjectionInputs<Real>& inputs,
             const View<Real, 4>& output, const View<Support, 4>& support) {
  const DonorSegments donors = inputs.fill_holes
                                   ? DonorSegments(context, output.sizes[0], frame_of(output))
                                   : DonorSegments();
  launch_projection(context, source_maps(inputs), output, support, donors);
  if (donors) fill(context, donors, output, support);
}

template <typename Real, typename Support>
void project_backward(const CudaContext& context, const ProjectionInputs<Real>& inputs,
                      const View<const Real, 4>& output, const View<const Support, 4>& support,
                      const ProjectionGradients<Real>& gradients) {
  ProjectionGradients<Real> unfilled = gradients;
  if (inputs.fill_holes) unfilled.of_output = fill_backward(context, gradients.of_output, support);
  launch_projection_backward(context, source_maps(inputs), output, support, unfilled);
}

#define INSTANTIATE(Real, Support)                                                               \
  template void project(const CudaContext&, const ProjectionInputs<Real>&, const View<Real, 4>&, \
                        const View<Support, 4>&);                                                \
  template void project_backward(const CudaContext&, const ProjectionInputs<Real>&,              \
                                 const View<const Real, 4>&, const View<const Support, 4>&,      \
                                 const ProjectionGradients<Real>&);
INSTANTIATE(float, float)
INSTANTIATE(float, int32_t)
INSTANTIATE(double, double)
INSTANTIATE(double, int32_t)

}  // namespace encoding_ops::kernels::interpolation
