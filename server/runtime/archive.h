// torch's loaders verify no checksum, and do not say what a file is if it is not theirs.
#pragma once

#include <map>
#include <optional>
#include <string>

namespace encoding_server {

using Metadata = std::map<std::string, std::string>;

// The metadata of a package, or none for a script. Throws if the file is damaged, or is neither.
std::optional<Metadata> inspect_archive(const std::string& path);

}  // namespace encoding_server
