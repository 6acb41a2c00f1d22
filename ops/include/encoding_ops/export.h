#pragma once

// Everything else in the library is hidden.
#define ENCODING_OPS_API __attribute__((visibility("default")))
