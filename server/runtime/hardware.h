// What this machine has.
#pragma once

#include <c10/core/Device.h>

#include "runtime/archive.h"

namespace encoding_server {

// Throws if the name is not that of the CPU or of a GPU that is present.
c10::Device usable_device(const std::string& name);

// Throws if a package was compiled for another device, processor or GPU, as far as torch recorded.
void require_hardware(Metadata metadata, c10::Device device);

}  // namespace encoding_server
