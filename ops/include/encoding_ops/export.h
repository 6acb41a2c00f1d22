#pragma once

#include "encoding_ops/built_for.h"

// Everything else in the library is hidden.
#define ENCODING_OPS_API __attribute__((visibility("default")))
