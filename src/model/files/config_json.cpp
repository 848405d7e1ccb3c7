#include "model/files/config_json.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string_view>

#include "core/error.h"
#include "core/files.h"

namespace samestep {
namespace {

constexpr std::array<std::string_view, 3> kWords{"Infinity", "-Infinity", "NaN"};
constexpr std::string_view kMark = "__bare__";

std::string marked(std::string_view word) { return concat('"', kMark, word, '"'); }

std::string mark_words(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    const auto* word =
        std::ranges::find_if(kWords, [&](auto each) { return text.starts_with(each); });
    const bool bare = !in_string && word != kWords.end();
    const size_t size =
        bare ? word->size() : std::min<size_t>(text[0] == '\\' ? 2 : 1, text.size());
    result += bare ? marked(*word) : std::string(text.substr(0, size));
    in_string = in_string != (text[0] == '"');
    text.remove_prefix(size);
  }
  return result;
}

}  // namespace

nlohmann::json read_config_json(const std::filesystem::path& path) {
  return parse_json(mark_words(read_file(path)), path);
}

std::string dump_config_json(const nlohmann::json& config) {
  std::string text = config.dump(2) + "\n";
  for (const std::string_view word : kWords) {
    const std::string from = marked(word);
    for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at)) {
      text.replace(at, from.size(), word);
    }
  }
  return text;
}

std::optional<double> as_float(const nlohmann::json& value) {
  if (value.is_number()) return value.get<double>();
  for (const std::string_view word : kWords) {
    if (value == concat(kMark, word) || value == nlohmann::json{{"__float__", word}}) {
      return std::strtod(std::string(word).c_str(), nullptr);
    }
  }
  return std::nullopt;
}

}  // namespace samestep
