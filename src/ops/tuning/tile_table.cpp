#include "ops/tuning/tile_table.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/files.h"
#include "core/types.h"

namespace samestep {
namespace {

constexpr int64_t kMaxFileBytes = 1 << 20;
// Keeping keys in order takes quadratic time. Every batch size up to 4096 needs 28,672.
constexpr int64_t kMaxKeys = 32768;
// Inspecting prints a column for each field, as wide as its name.
constexpr size_t kMaxFields = 64;
constexpr size_t kMaxKeyBytes = 64;

struct Field {
  const char* name;
  int64_t ExpertTiles::* member;
  int64_t limit;  // Far above any useful value. It bounds a thread's scratch memory.
  bool required;
};

constexpr std::array kFields{Field{"BLOCK_SIZE_M", &ExpertTiles::rows, 1024, true},
                             Field{"BLOCK_SIZE_N", &ExpertTiles::columns, 16384, true},
                             Field{"BLOCK_SIZE_K", &ExpertTiles::depth, 16384, true},
                             Field{"GROUP_SIZE_M", &ExpertTiles::group, 16384, true},
                             Field{"num_stages", &ExpertTiles::stages, 16, false}};

// In ASCII, so that cutting it cannot split a character.
std::string quoted(const std::string& key) {
  return nlohmann::json(key).dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 60);
}

bool is_name(const std::string& key) {
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  return key.size() <= kMaxKeyBytes && std::ranges::none_of(key, is_control);
}

ConfigEntry parse_entry(const std::string& key, const nlohmann::ordered_json& fields,
                        const std::string& source) {
  ConfigEntry entry;
  const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), entry.tokens);
  if (error != std::errc() || end != key.data() + key.size() || entry.tokens < 0 || !is_name(key)) {
    throw InputError(source, ": the key ", quoted(key), " is not a number of tokens");
  }
  if (!fields.is_object()) throw InputError(source, ": batch size ", key, " must hold an object");
  for (const auto& [name, value] : fields.items()) {
    if (!is_name(name)) {
      throw InputError(source, ": the field ", quoted(name),
                       " has a control character or more than ", kMaxKeyBytes, " bytes");
    }
    if (!value.is_number_integer()) {
      throw InputError(source, ": ", quoted(name), " of batch size ", key,
                       " is not a whole number");
    }
    if (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())) {
      throw InputError(source, ": ", name, " of batch size ", key, " must be below 2^63");
    }
    entry.fields.emplace_back(name, value.get<int64_t>());
  }
  return entry;
}

size_t count_fields(const std::vector<ConfigEntry>& entries) {
  std::set<std::string_view> names;
  for (const ConfigEntry& entry : entries) {
    for (const auto& field : entry.fields) names.insert(field.first);
  }
  return names.size();
}

ExpertTiles to_tiles(const ConfigEntry& entry, const std::string& source) {
  ExpertTiles tiles;
  for (const auto& [name, member, limit, required] : kFields) {
    const auto found =
        std::ranges::find(entry.fields, name, &std::pair<std::string, int64_t>::first);
    const std::string place = concat(source, ": ", name, " of batch size ", entry.tokens);
    if (found == entry.fields.end()) {
      if (required) throw InputError(place, " is missing");
      continue;
    }
    if (found->second < 1 || found->second > limit) {
      throw InputError(place, " must be from 1 to ", limit, ", not ", found->second);
    }
    tiles.*member = found->second;
  }
  return tiles;
}

}  // namespace

std::vector<ConfigEntry> parse_config_entries(std::string_view text, const std::string& source) {
  if (!parse_json(text, source).is_object()) {
    throw InputError(source, " must hold an object whose keys are batch sizes");
  }
  if (std::ranges::count(text, ':') > kMaxKeys) {
    throw InputError(source, " has more than ", kMaxKeys, " keys");
  }
  const auto in_order = nlohmann::ordered_json::parse(text);  // The order breaks ties.
  std::vector<ConfigEntry> entries;
  for (const auto& [key, fields] : in_order.items()) {
    if (key != "triton_version") entries.push_back(parse_entry(key, fields, source));
  }
  if (entries.empty()) throw InputError(source, " holds no batch size");
  if (count_fields(entries) > kMaxFields) {
    throw InputError(source, " has more than ", kMaxFields, " different fields");
  }
  return entries;
}

std::vector<ConfigEntry> read_config_entries(const std::filesystem::path& path) {
  const FileReader file(path);
  if (file.size() > kMaxFileBytes) {
    throw InputError(path.string(), " has ", file.size(), " bytes. A tuned config may have ",
                     kMaxFileBytes);
  }
  return parse_config_entries(file.read_text(0, file.size()), path);
}

TileTable to_tile_table(const std::vector<ConfigEntry>& entries, const std::string& source) {
  TileTable table;
  for (const ConfigEntry& entry : entries) table.push_back({entry.tokens, to_tiles(entry, source)});
  return table;
}

std::string to_json(const TileTable& table) {
  nlohmann::ordered_json json;
  for (const auto& [tokens, tiles] : table) {
    nlohmann::ordered_json& entry = json[std::to_string(tokens)];
    for (const Field& field : kFields) entry[field.name] = tiles.*field.member;
    entry["num_warps"] = 4;  // Part of the format, with no meaning on a CPU.
  }
  return json.dump(4) + "\n";
}

// An expert with few rows is bound by memory, and its weights stream best over their whole depth.
// With many, a pass's packed rows must stay in L2. Twice the mean leaves room for skew.
ExpertTiles default_tiles(const ExpertShape& shape, int64_t tokens) {
  constexpr int64_t kPackedValues = 32768;
  ExpertTiles tiles;
  const int64_t mean_rows = ceil_div(tokens * shape.routing.top_k, shape.experts);
  const int64_t rows = std::clamp<int64_t>(2 * mean_rows, 8, tiles.rows);
  tiles.depth = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(kPackedValues / rows)));
  return tiles;
}

ExpertTiles tiles_for(const TileTable& table, const ExpertShape& shape, int64_t tokens) {
  if (table.empty()) return default_tiles(shape, tokens);
  const auto distance = [&](const TunedTiles& entry) { return std::abs(entry.tokens - tokens); };
  return std::ranges::min_element(table, {}, distance)->tiles;
}

}  // namespace samestep
