#include "encoding_ops/encoding_ops.h"

const char* encoding_ops::version() { return ENCODING_OPS_VERSION; }
