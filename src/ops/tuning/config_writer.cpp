#include "ops/tuning/config_writer.h"

#include <unistd.h>

#include <algorithm>

#include "core/error.h"
#include "core/files.h"

namespace samestep {

ConfigWriter::ConfigWriter(ConfigName name, const std::optional<std::filesystem::path>& folder)
    : name_(std::move(name)), folder_(folder.value_or(config_folders().front())) {
  try {
    folder_ = std::filesystem::weakly_canonical(std::filesystem::current_path() / folder_);
    std::filesystem::create_directories(folder_);
    if (std::filesystem::is_directory(folder_ / name_.file_name())) {
      throw InputError(name_.file_name(), " is a folder");
    }
    write_file(draft(), "");
    std::filesystem::remove(draft());
  } catch (const std::runtime_error& error) {
    throw InputError("Nothing can be saved in ", folder_.string(), " (", error.what(),
                     "). Name another --save-dir");
  }
}

std::filesystem::path ConfigWriter::draft() const { return folder_ / concat(".draft-", getpid()); }

void ConfigWriter::save(TileTable table, const TileTable& fallbacks, const Notify& say) const {
  const std::filesystem::path path = folder_ / name_.file_name();
  for (const TileTable& others : {find_tiles(name_, {folder_}, say).table, fallbacks}) {
    for (const TunedTiles& entry : others) {
      if (std::ranges::count(table, entry.tokens, &TunedTiles::tokens) == 0) table.push_back(entry);
    }
  }
  std::ranges::sort(table, {}, &TunedTiles::tokens);
  write_file(draft(), to_json(table));
  sync_to_disk(draft());
  std::filesystem::rename(draft(), path);
  say("Saved " + path.string());

  const FoundTiles found = find_tiles(name_, {folder_}, say);
  if (!found.is_from(path) || to_json(found.table) != to_json(table)) {
    throw RunError("The loader does not read ", path.string(), " back as it was written");
  }
  say(find_tiles(name_, config_folders(), say).is_from(path)
          ? "The loader finds it"
          : concat("The loader finds it, given ", kConfigFolderVariable, "=", folder_.string()));
}

}  // namespace samestep
