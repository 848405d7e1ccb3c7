#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/arguments.h"

// What tuned config files hold, in vLLM's JSON. A fault is an InputError that names the source.
namespace samestep {

// One batch size of any such file, whichever kernel it was made for.
struct ConfigEntry {
  int64_t tokens = 0;
  std::vector<std::pair<std::string, std::string>> fields;  // Each value is JSON, cut if long.
};

// In the file's order. There is at least one. Keys that are no batch size are passed over.
std::vector<ConfigEntry> parse_config_entries(std::string_view text, const std::string& source);
std::vector<ConfigEntry> read_config_entries(const std::filesystem::path& path);

struct TunedTiles {
  int64_t tokens = 0;
  ExpertTiles tiles;
};

// In the file's order. Empty means untuned.
using TileTable = std::vector<TunedTiles>;

// Refuses entries that our kernel cannot run.
TileTable to_tile_table(const std::vector<ConfigEntry>& entries, const std::string& source);
std::string to_json(const TileTable& table);

ExpertTiles default_tiles(const ExpertShape& shape, int64_t tokens);
// The tiles of the nearest batch size. A tie goes to the earlier entry.
ExpertTiles tiles_for(const TileTable& table, const ExpertShape& shape, int64_t tokens);

}  // namespace samestep
