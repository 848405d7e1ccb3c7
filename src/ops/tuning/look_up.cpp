#include "ops/tuning/look_up.h"

#include <cctype>
#include <cstdlib>
#include <map>

#include "core/error.h"

namespace samestep {
namespace {

// The files of bundled/, by name. The build compiles them in.
const std::map<std::string, const char*>& bundled_configs() {
  static const std::map<std::string, const char*> kConfigs{
#include "bundled_configs.inc"
  };
  return kConfigs;
}

std::filesystem::path path_from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

}  // namespace

ConfigName ConfigName::of(int64_t experts, int64_t width, WeightFormat format,
                          const std::string& device) {
  ConfigName name{experts, width, device_in_file_name(device), "", ""};
  if (format == WeightFormat::kFloat32) name.dtype = "float32";
  if (is_quantised(format)) {
    name.dtype = "fp8_w8a8";
    name.block_shape =
        concat("[", scale_block(format).outputs, ",", scale_block(format).inputs, "]");
  }
  return name;
}

std::string ConfigName::file_name() const {
  return concat("E=", experts, ",N=", width, ",device_name=", device,
                dtype.empty() ? "" : ",dtype=" + dtype,
                block_shape.empty() ? "" : ",block_shape=" + block_shape, ".json");
}

std::string device_in_file_name(const std::string& name) {
  std::string spelt;
  bool in_gap = false;
  for (const char letter : name) {
    const bool gap = letter == '/' || std::isspace(static_cast<unsigned char>(letter)) != 0;
    if (!gap || !in_gap) spelt += gap ? '_' : letter;
    in_gap = gap;
  }
  // The cards of this family share their files.
  return concat("_", spelt, "_").find("_H200_") != std::string::npos ? "NVIDIA_H200" : spelt;
}

std::vector<std::filesystem::path> config_folders() {
  std::vector<std::filesystem::path> folders;
  if (auto named = path_from_environment(kConfigFolderVariable); !named.empty()) {
    folders.push_back(std::move(named));
  }
  std::filesystem::path settings = path_from_environment("XDG_CONFIG_HOME");
  if (settings.empty()) settings = path_from_environment("HOME") / ".config";
  folders.push_back(settings / "samestep" / "moe-configs");
  return folders;
}

FoundTiles find_tiles(const ConfigName& name, const std::vector<std::filesystem::path>& folders,
                      const Notify& notify) {
  const std::string file = name.file_name();
  for (const std::filesystem::path& folder : folders) {
    const std::filesystem::path path = folder / file;
    std::error_code unreadable;
    if (!std::filesystem::exists(std::filesystem::symlink_status(path, unreadable))) continue;
    try {
      return {to_tile_table(read_config_entries(path), path), path};
    } catch (const InputError& error) {
      notify(concat("Passing over a tuned config: ", error.what()));
    }
  }
  const auto bundled = bundled_configs().find(file);
  if (bundled == bundled_configs().end()) return {};
  const std::string source = "the bundled " + file;
  return {to_tile_table(parse_config_entries(bundled->second, source), source), source};
}

TileTable look_up_tiles(const ExpertShape& shape, WeightFormat format, const Notify& notify,
                        const std::string& device) {
  const ConfigName name = ConfigName::of(shape.experts, shape.width, format, device);
  FoundTiles found = find_tiles(name, config_folders(), notify);
  notify(found.table.empty() ? concat("Experts use default tiles. `samestep tune --dtype ",
                                      name_of(format), "` can make ", name.file_name())
                             : concat("Experts use the tiles of ", found.source));
  return std::move(found.table);
}

}  // namespace samestep
