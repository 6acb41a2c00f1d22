// vmap over the poolers: all samples' images become one batch, and their rois one list.
#pragma once

#include "ops/core/checks.h"
#include "ops/core/composite.h"
#include "ops/core/vmap.h"

namespace encoding_ops::ops {

// Each roi's image moves past those of the samples before it. A void roi must stay void.
inline void renumber_images(VmapCall& call, const c10::SymInt& images) {
  const Checks check(call.stacked.name());
  const Tensor given = call.stacked["rois"].toTensor();
  if (!given.defined() || given.dim() != 3 || !given.is_floating_point()) return;  // it is refused
  // The kernels may read the number in float32.
  const c10::SymInt total = call.size * images;
  check.require(total.maybe_as_int().value_or(0) <= 1 << 24, "the images under vmap",
                "at most 2^24 in all", total);
  const Tensor rois = composite::widened(given.detach());
  const Tensor image = rois.slice(2, 0, 1);
  const Tensor first = composite::indices_along(rois, 0, rois.scalar_type()) * images;
  const Tensor renumbered =
      composite::where((image >= 0) & (image < images), image.floor() + first, -1);
  call.stacked["rois"] = at::cat({renumbered, rois.slice(2, 1)}, 2);
}

inline Fold fold_pooler(VmapCall& call) {
  const Tensors maps = tensors_in(call.stacked.arguments.front());
  if (!call.batched[0]) {
    call.shared.set(0);  // several sets of rois on the same maps need no copies of them
  } else if (maps.front().defined() && maps.front().dim() > 1) {
    renumber_images(call, maps.front().sym_size(1));
  }
  return Fold::kIntoBatch;
}

inline Fold fold_pooler_backward(VmapCall& call) {
  c10::IValue& argument =
      call.stacked[call.stacked.find("input_size") ? "input_size" : "input_sizes"];
  std::vector<c10::SymInt> sizes = argument.toSymIntVector();  // (B, H, W) of each map
  if (!sizes.empty()) renumber_images(call, sizes.front());
  for (size_t i = 0; i < sizes.size(); i += 3) sizes[i] *= call.size;
  argument = sizes;
  return Fold::kIntoBatch;
}

}  // namespace encoding_ops::ops
