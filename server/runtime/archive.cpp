#include "runtime/archive.h"

#include <zip.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <vector>

#include "refusal.h"

namespace encoding_server {
namespace {

// libzip compares the checksum when it reaches the entry's end.
void read_entry(zip_t* archive, const std::string& name, std::string* content) {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> entry(zip_fopen(archive, name.c_str(), 0),
                                                                zip_fclose);
  require(entry != nullptr, "it is damaged: ", name, ": ", zip_strerror(archive));
  std::vector<char> block(65536);
  while (const zip_int64_t count = zip_fread(entry.get(), block.data(), block.size())) {
    require(count > 0, "it is damaged: ", name, ": ", zip_file_strerror(entry.get()));
    if (content != nullptr) content->append(block.data(), count);
  }
}

}  // namespace

std::optional<Metadata> inspect_archive(const std::string& path) {
  require(std::filesystem::is_regular_file(path), "there is no such file");
  int error = 0;
  const std::unique_ptr<zip_t, void (*)(zip_t*)> archive(zip_open(path.c_str(), ZIP_RDONLY, &error),
                                                         zip_discard);
  require(error != ZIP_ER_OPEN, "it cannot be opened for reading");
  require(
      archive != nullptr,
      "it is no zip archive: it is damaged, or an old state_dict or other file that is no model");
  std::vector<std::string> names(zip_get_num_entries(archive.get(), 0));
  for (size_t i = 0; i < names.size(); ++i) names[i] = zip_get_name(archive.get(), i, 0);
  const auto find = [&](const char* folder, const char* ending) {
    const auto found = std::ranges::find_if(names, [&](const std::string& name) {
      return name.find(folder) != std::string::npos && name.ends_with(ending);
    });
    return found == names.end() ? "" : *found;
  };

  const std::string metadata = find("data/aotinductor/model/", "_metadata.json");
  if (metadata.empty() && find("", "/constants.pkl").empty()) {
    require(
        find("models/", ".json").empty() && find("", "exported_program.json").empty(),
        "it is a program from torch.export.save. Compile it with encoding_ops.serving.package.");
    require(find("", "/data.pkl").empty(), "it is a state_dict or other object from torch.save. ",
            "Load it into its model, and script or export that.");
    throw std::runtime_error("it holds neither TorchScript nor an AOTInductor model");
  }
  std::string text;
  for (const std::string& name : names)
    read_entry(archive.get(), name, name == metadata ? &text : nullptr);
  if (metadata.empty()) return std::nullopt;
  return nlohmann::json::parse(text).get<Metadata>();
}

}  // namespace encoding_server
