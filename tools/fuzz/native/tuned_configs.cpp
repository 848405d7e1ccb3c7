// An input is a file's name, a line break, and its contents. The working folder is scratch space.

#include <algorithm>
#include <filesystem>
#include <string_view>

#include "core/files.h"
#include "harness.h"
#include "ops/tuning/inspect.h"
#include "ops/tuning/tile_table.h"

namespace samestep::fuzz {
namespace {

bool is_file_name(std::string_view name) {
  const auto is_plain = [](char letter) { return letter >= ' ' && letter < 127 && letter != '/'; };
  return name.size() > 2 && name.size() < 200 && std::all_of(name.begin(), name.end(), is_plain);
}

void require_usable(const TileTable& table) {
  for (const int64_t tokens : {0, 1, 100, 1 << 30}) {
    const ExpertTiles tiles = tiles_for(table, {8, 40, 24, {2}}, tokens);
    require(std::min({tiles.rows, tiles.columns, tiles.depth, tiles.group, tiles.stages}) > 0,
            "every tile has a size");
  }
  const std::string saved = to_json(table);
  require(to_json(to_tile_table(parse_config_entries(saved, "copy"), "copy")) == saved,
          "a table reads back as it was saved");
}

void try_input(std::string_view input) {
  const std::string_view first = input.substr(0, input.find('\n'));
  const std::string name(is_file_name(first) ? first : "unnamed.json");
  write_file(name, input.substr(std::min(first.size() + 1, input.size())));
  returns_or_refuses(name, [&] {
    require_text(inspect_config(name, "Some CPU"));
    require_usable(to_tile_table(read_config_entries(name), name));
  });
  std::filesystem::remove(name);
}

}  // namespace
}  // namespace samestep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  samestep::fuzz::try_input({data, size});
  return 0;
}
