// A package from torch alone has no signature. But it holds its own source, with checks of the
// inputs for debugging. Turned on, they miss a wrong rank and refuse a batch of 1, so the server
// reads what they expect and checks that itself.
#pragma once

#include <string>
#include <vector>

#include "protocol/signature.h"

namespace encoding_server {

// Fills in the dtypes, ranks, fixed sizes and bounds, as far as the package shows them. Throws if
// it was compiled for an input that no request can supply.
void read_expected_inputs(const std::string& package_path, std::vector<TensorSpec>& inputs);

}  // namespace encoding_server
