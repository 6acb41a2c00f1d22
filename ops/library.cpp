#include "encoding_ops/encoding_ops.h"
#include "ops/families.h"

const char* encoding_ops::version() { return ENCODING_OPS_VERSION; }

TORCH_LIBRARY(encoding, library) {
  encoding_ops::ops::define_syncbn(library);
  encoding_ops::ops::define_moments(library);
  encoding_ops::ops::define_encoding(library);
  encoding_ops::ops::define_rectify(library);
}
