// The C++ API. Each function goes through torch's dispatcher, so autograd and autocast apply.
#pragma once

#include "encoding_ops/correlation.h"
#include "encoding_ops/deformable.h"
#include "encoding_ops/detection.h"
#include "encoding_ops/encoding.h"
#include "encoding_ops/export.h"
#include "encoding_ops/interpolation.h"
#include "encoding_ops/syncbn.h"

namespace encoding_ops {

ENCODING_OPS_API const char* version();

namespace detail {

// A program that only runs scripted models names no symbol of ours, and the linker would drop us.
[[gnu::used]] inline const auto kLinkerAnchor = &version;

}  // namespace detail
}  // namespace encoding_ops
