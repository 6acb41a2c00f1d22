#include <cstdio>

#include "encoding_ops/encoding_ops.h"
#include "ops/core/torch_compat.h"
#include "ops/families.h"

const char* encoding_ops::version() { return ENCODING_OPS_VERSION; }

// This runs while the library loads, where an exception would abort the process. So would a second
// TORCH_LIBRARY for the namespace, unless it is a fragment.
TORCH_LIBRARY_FRAGMENT(encoding, library) {
  if (const auto mismatch = encoding_ops::ops::torch_mismatch()) {
    std::fprintf(stderr, "%s\n", mismatch->c_str());
    return;
  }
  if (c10::Dispatcher::singleton().findSchema({"encoding::syncbn_forward", ""})) {
    return;  // another copy of the library is loaded, and serves this one's callers too
  }
  encoding_ops::ops::define_syncbn(library);
  encoding_ops::ops::define_moments(library);
  encoding_ops::ops::define_encoding(library);
  encoding_ops::ops::define_rectify(library);
  encoding_ops::ops::define_correlation(library);
  encoding_ops::ops::define_sampling(library);
  encoding_ops::ops::define_channelnorm(library);
  encoding_ops::ops::define_pooling(library);
  encoding_ops::ops::define_boxes(library);
  encoding_ops::ops::define_projections(library);
  encoding_ops::ops::define_warping(library);
  encoding_ops::ops::define_separable(library);
}
