// vmap in one call of the operator: its dimension is folded into one that the operator has.
#pragma once

#include <bitset>

#include "ops/core/boxed_call.h"

namespace encoding_ops::ops {

// The arguments of a call under vmap, for the operator's rule to look at and to adjust.
struct VmapCall {
  using ArgumentSet = std::bitset<16>;

  // Every tensor has vmap's dimension first, expanded if it had none.
  BoxedCall stacked;
  c10::SymInt size;
  ArgumentSet batched;  // as they were given

  ArgumentSet shared;   // not batched, and passed on as they were given
  ArgumentSet updated;  // written to by the operator
  // With kIntoChannels, these fold into dimension 0, as a convolution's weight does.
  ArgumentSet by_outputs;
  ArgumentSet results_by_outputs;
};

enum class Fold : uint8_t {
  kIntoBatch,     // dimension 0
  kIntoChannels,  // dimension 1, or 0 of a vector
  kNone,          // the composite runs instead, on the batching rules of stock operators
  kLoop,          // the operator runs once for each sample
};

using VmapRule = Fold (*)(VmapCall&);

// For an operator all of whose tensors have a batch of independent images, or independent channels.
inline Fold fold_into_batch(VmapCall& /*call*/) { return Fold::kIntoBatch; }
inline Fold fold_into_channels(VmapCall& /*call*/) { return Fold::kIntoChannels; }

torch::CppFunction vmap_kernel(VmapRule rule);
// For autograd's batched gradients. torch loops over those itself, but not over lists of tensors.
torch::CppFunction legacy_vmap_kernel(VmapRule rule);

}  // namespace encoding_ops::ops
