#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/processor.h"
#include "core/types.h"
#include "core/weight_format.h"
#include "ops/tuning/tile_table.h"

// How tuned config files are named, which follows vLLM, and where they are searched for.
namespace samestep {

struct ConfigName {
  static ConfigName of(int64_t experts, int64_t width, WeightFormat format,
                       const std::string& device = processor_name());

  std::string file_name() const;

  int64_t experts = 0;  // The number on one rank.
  int64_t width = 0;    // Of one rank's part of an expert.
  std::string device;
  std::string dtype;        // Empty for 16-bit weights.
  std::string block_shape;  // Such as "[128,128]", or empty.
};

// A CPU's or GPU's name as it is spelt in a config's file name.
std::string device_in_file_name(const std::string& name);

constexpr const char* kConfigFolderVariable = "VLLM_TUNED_CONFIG_FOLDER";

// The folder that kConfigFolderVariable names, if it does, and then the user's own.
std::vector<std::filesystem::path> config_folders();

struct FoundTiles {
  TileTable table;     // Empty if there is no usable file.
  std::string source;  // Its path.

  bool is_from(const std::filesystem::path& path) const {
    std::error_code no_such_file;
    return std::filesystem::equivalent(source, path, no_such_file);
  }
};

// Takes the first usable file of this name, from the folders and then from those bundled. Files are
// never merged. One that cannot be used is reported and passed over.
FoundTiles find_tiles(const ConfigName& name, const std::vector<std::filesystem::path>& folders,
                      const Notify& notify);

// find_tiles in the usual folders. It tells the user which file, if any, it found.
TileTable look_up_tiles(const ExpertShape& shape, WeightFormat format, const Notify& notify,
                        const std::string& device = processor_name());

}  // namespace samestep
