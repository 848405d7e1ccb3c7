#include "model/files/safetensors.h"

#include <algorithm>
#include <initializer_list>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/types.h"

// A file is the length of its header in 8 bytes, the header in JSON, and then the tensors' bytes
// with no gaps between them.

namespace samestep {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr size_t kMaxNameBytes = 512;
constexpr size_t kMaxDimensions = 32;
constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kFetchAgain = " Download or copy it again.";

// 0 for a dtype that we do not know.
int64_t element_bytes(std::string_view dtype) {
  const auto is_one_of = [dtype](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, dtype) != names.end();
  };
  if (is_one_of({"BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"})) return 1;
  if (is_one_of({"U16", "I16", "F16", "BF16"})) return 2;
  if (is_one_of({"U32", "I32", "F32"})) return 4;
  return is_one_of({"U64", "I64", "F64"}) ? 8 : 0;
}

std::string single_name(const std::string& stem) { return stem + ".safetensors"; }
std::string index_name(const std::string& stem) { return stem + ".safetensors.index.json"; }

// ---- Reading ----

// True of a dangling link too, so that opening it can say what is wrong.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// As JSON in ASCII, so that cutting it cannot split a character.
std::string excerpt(const json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 80);
}

// Names are bounded and printable, because error messages and look-ups copy them.
bool is_name(const std::string& text) {
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  return text.size() <= kMaxNameBytes && std::ranges::none_of(text, is_control);
}

void check_name(const std::string& name, const std::string& place) {
  if (is_name(name)) return;
  throw InputError(place, excerpt(name), " is not a name: it has a control character or more than ",
                   kMaxNameBytes, " bytes");
}

// Judged by name alone: the hub cache's files are links that do lead elsewhere.
bool stays_in_folder(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && is_name(name) && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

std::string read_header(const FileReader& file) {
  const std::string path = file.path().string();
  if (file.read_text(0, std::min<int64_t>(file.size(), 64))
          .starts_with("version https://git-lfs")) {
    throw InputError(path, " is a Git LFS pointer, not the weights. Run `git lfs pull`.");
  }
  if (file.size() < kLengthBytes) {
    throw InputError(path, " is truncated: it has only ", file.size(), " bytes.", kFetchAgain);
  }
  uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    throw InputError(path, " is not a safetensors file: its header would be ", length,
                     " bytes long, and the limit is ", kMaxHeaderBytes);
  }
  if (std::cmp_greater(length, file.size() - kLengthBytes)) {
    throw InputError(path, " is truncated: it ends inside its header.", kFetchAgain);
  }
  return file.read_text(kLengthBytes, static_cast<int64_t>(length));
}

std::vector<int64_t> sizes_in(const json& description, const char* key, const std::string& name) {
  const auto is_size = [](const json& value) {
    return value.is_number_unsigned() && std::in_range<int64_t>(value.get<uint64_t>());
  };
  const auto list = description.find(key);
  if (list == description.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    throw InputError("tensor ", name, " needs a list of non-negative integers as its ", key);
  }
  if (list->size() > kMaxDimensions) {
    throw InputError("tensor ", name, " has more than ", kMaxDimensions, " numbers in its ", key);
  }
  return list->get<std::vector<int64_t>>();
}

// A tensor, and where it lies among the bytes after the header.
struct Extent {
  TensorInfo info;
  int64_t begin = 0;
  int64_t end = 0;
};

Extent parse_extent(const std::string& name, const json& description) {
  check_name(name, "tensor ");
  const auto dtype = description.find("dtype");
  if (dtype == description.end() || !dtype->is_string()) {
    throw InputError("tensor ", name, " has no dtype");
  }
  check_name(dtype->get<std::string>(), "the dtype ");
  TensorInfo info{name, dtype->get<std::string>(), sizes_in(description, "shape", name)};
  const std::vector<int64_t> offsets = sizes_in(description, "data_offsets", name);
  const int64_t bytes = info.byte_size();
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    throw InputError("tensor ", name, " needs ", bytes, " bytes, but its data_offsets are ",
                     excerpt(offsets));
  }
  return {std::move(info), offsets[0], offsets[1]};
}

// In the order in which they are stored.
std::vector<Extent> parse_extents(const json& header) {
  if (!header.is_object()) throw InputError("the header is not a JSON object");
  std::vector<Extent> extents;
  for (const auto& [name, description] : header.items()) {
    if (name != kMetadataKey) extents.push_back(parse_extent(name, description));
  }
  std::ranges::sort(extents, {}, [](const Extent& e) { return std::pair(e.begin, e.end); });
  int64_t end = 0;
  for (const Extent& extent : extents) {
    if (extent.begin != end) {
      throw InputError("tensor ", extent.info.name,
                       extent.begin < end ? " overlaps another" : " follows a gap");
    }
    end = extent.end;
  }
  return extents;
}

std::vector<Extent> checked_extents(const std::string& path, const std::string& header,
                                    int64_t data_bytes) {
  const json parsed = parse_json(header, "the header of " + path);
  std::vector<Extent> extents;
  try {
    extents = parse_extents(parsed);
  } catch (const InputError& error) {
    throw InputError(path, ": ", error.what());
  }
  const int64_t needed = extents.empty() ? 0 : extents.back().end;
  if (needed != data_bytes) {
    throw InputError(path, needed > data_bytes ? " is truncated" : " is too long",
                     ": its tensors take ", needed, " bytes, and it has ", data_bytes, ".",
                     kFetchAgain);
  }
  return extents;
}

// The shard of each tensor.
std::map<std::string, std::string> read_weight_map(const fs::path& path) {
  const json index = read_json(path);
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object()) {
    throw InputError(path.string(), " has no weight_map");
  }
  std::map<std::string, std::string> shard_of;
  for (const auto& [name, shard] : weight_map->items()) {
    check_name(name, path.string() + ": tensor ");
    if (!shard.is_string() || !stays_in_folder(shard.get<std::string>())) {
      throw InputError(path.string(), " puts tensor ", name, " in ", excerpt(shard),
                       ", which is not a file name inside its folder");
    }
    shard_of[name] = shard.get<std::string>();
  }
  return shard_of;
}

// ---- Writing ----

// A run of tensors that share a file.
struct FileShard {
  size_t begin = 0;
  size_t end = 0;
  int64_t bytes = 0;
};

// A tensor larger than the limit gets a shard to itself.
std::vector<FileShard> plan_shards(std::span<const TensorInfo> tensors, int64_t max_bytes,
                                   const Writers& writers) {
  std::vector<FileShard> shards(1);
  std::set<std::string_view> names{kMetadataKey};
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!names.insert(tensors[i].name).second) {
      throw RunError("cannot save two tensors as ", tensors[i].name);
    }
    const int64_t bytes = tensors[i].byte_size();
    const bool too_large = shards.back().bytes > 0 && shards.back().bytes + bytes > max_bytes;
    if (too_large || writers.of(i) != writers.of(shards.back().begin)) {
      shards.push_back({.begin = i});
    }
    shards.back().end = i + 1;
    shards.back().bytes += bytes;
  }
  return shards;
}

std::string header_for(std::span<const TensorInfo> tensors) {
  json header;
  header[kMetadataKey]["format"] = "pt";
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    const int64_t end = offset + tensor.byte_size();
    header[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize(static_cast<size_t>(round_up(std::ssize(text), 8)), ' ');  // Aligns the data.
  return text;
}

void write_shard(const fs::path& path, std::span<const TensorInfo> tensors, const FileShard& shard,
                 const TensorBytes& bytes_of) {
  const std::string header = header_for(tensors.subspan(shard.begin, shard.end - shard.begin));
  const uint64_t length = header.size();
  FileWriter file(path);
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(header);
  for (size_t i = shard.begin; i < shard.end; ++i) {
    const std::span<const std::byte> bytes = bytes_of(i);
    if (std::ssize(bytes) != tensors[i].byte_size()) {
      throw RunError("cannot write ", path.string(), ": tensor ", tensors[i].name, " has ",
                     bytes.size(), " bytes instead of ", tensors[i].byte_size());
    }
    file.write(bytes);
  }
  file.close();
  sync_to_disk(path);  // No other host could do it for this one.
}

std::string shard_name(const std::string& stem, size_t number, size_t count) {
  return concat(stem, '-', std::setfill('0'), std::setw(5), number, "-of-", std::setw(5), count,
                ".safetensors");
}

}  // namespace

int64_t TensorInfo::byte_size() const {
  int64_t bytes = element_bytes(dtype);
  if (bytes == 0) throw InputError("tensor ", name, " has the unsupported dtype ", dtype);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      throw InputError("tensor ", name, " has the impossible shape ", excerpt(shape));
    }
  }
  return bytes;
}

TensorFiles::TensorFiles(const fs::path& folder, const std::string& stem) {
  if (source_ = folder / single_name(stem); is_listed(source_)) {
    for (const Entry& entry : open_file(source_)) entries_.emplace(entry.info.name, entry);
  } else if (source_ = folder / index_name(stem); is_listed(source_)) {
    open_shards();
  } else {
    throw InputError(folder.string(), " has neither ", single_name(stem), " nor ", index_name(stem),
                     ". Weights in other formats must be converted to safetensors.");
  }
}

bool TensorFiles::are_in(const fs::path& folder, const std::string& stem) {
  if (is_listed(folder / single_name(stem))) return true;
  const fs::path index = folder / index_name(stem);
  const auto is_there = [&](const auto& entry) { return is_listed(folder / entry.second); };
  return is_listed(index) && std::ranges::all_of(read_weight_map(index), is_there);
}

std::vector<TensorFiles::Entry> TensorFiles::open_file(const fs::path& path) {
  const FileReader& file = files_.emplace_back(path);
  const std::string header = read_header(file);
  const int64_t data = kLengthBytes + std::ssize(header);
  std::vector<Entry> entries;
  for (Extent& extent : checked_extents(path.string(), header, file.size() - data)) {
    entries.push_back({std::move(extent.info), files_.size() - 1, data + extent.begin});
  }
  return entries;
}

void TensorFiles::open_shards() {
  const std::map<std::string, std::string> shard_of = read_weight_map(source_);
  std::set<std::string> shards;
  for (const auto& [name, shard] : shard_of) shards.insert(shard);

  for (const std::string& shard : shards) {
    const fs::path path = source_.parent_path() / shard;
    if (!is_listed(path)) {
      throw InputError(path.string(), " is missing, though ", source_.filename().string(),
                       " lists it.", kFetchAgain);
    }
    // As in transformers, a tensor that the index omits still counts.
    for (const Entry& entry : open_file(path)) {
      const auto listed = shard_of.find(entry.info.name);
      if (listed != shard_of.end() && listed->second != shard) continue;
      if (!entries_.emplace(entry.info.name, entry).second) {
        throw InputError(path.string(), " repeats tensor ", entry.info.name, " of another shard");
      }
    }
  }
  for (const auto& [name, shard] : shard_of) {
    if (entries_.contains(name)) continue;
    throw InputError((source_.parent_path() / shard).string(), " lacks tensor ", name, ", though ",
                     source_.filename().string(), " puts it there");
  }
}

const TensorFiles::Entry& TensorFiles::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw InputError(source_.string(), " has no tensor ", name);
  return found->second;
}

const TensorInfo* TensorFiles::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second.info;
}

std::vector<std::string> TensorFiles::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

const fs::path& TensorFiles::file_of(const std::string& name) const {
  return files_[entry(name).file].path();
}

std::string TensorFiles::place_of(const std::string& name) const {
  return concat(file_of(name).string(), ": tensor ", name);
}

void TensorFiles::read(const std::string& name, std::span<std::byte> into) const {
  const auto& [info, file, offset] = entry(name);
  if (std::ssize(into) != info.byte_size()) {
    throw InputError(place_of(name), " has ", info.byte_size(), " bytes where ", into.size(),
                     " are expected");
  }
  files_[file].read(offset, into);
}

void TensorFiles::read(const std::string& name, int64_t first_byte,
                       std::span<std::byte> into) const {
  const auto& [info, file, offset] = entry(name);
  if (!into.empty() && (first_byte < 0 || first_byte > info.byte_size() - std::ssize(into))) {
    throw InputError(place_of(name), " has ", info.byte_size(), " bytes, too few for ", into.size(),
                     " from byte ", first_byte);
  }
  files_[file].read(offset + first_byte, into);
}

void write_tensor_files(const fs::path& folder, const std::string& stem,
                        std::span<const TensorInfo> tensors, const TensorBytes& bytes_of,
                        int64_t max_shard_bytes, const Writers& writers) {
  const std::vector<FileShard> shards = plan_shards(tensors, max_shard_bytes, writers);
  if (writers.self == 0) {  // What an earlier save left under either name could hide this one.
    std::error_code ignored;
    fs::remove(folder / single_name(stem), ignored);
    fs::remove(folder / index_name(stem), ignored);
  }
  json index;
  int64_t total_bytes = 0;
  size_t number = 0;
  for (const FileShard& shard : shards) {
    const std::string name =
        shards.size() == 1 ? single_name(stem) : shard_name(stem, ++number, shards.size());
    if (writers.of(shard.begin) == writers.self)
      write_shard(folder / name, tensors, shard, bytes_of);
    for (size_t i = shard.begin; i < shard.end; ++i) index["weight_map"][tensors[i].name] = name;
    total_bytes += shard.bytes;
  }
  if (shards.size() == 1 || writers.self != 0) return;
  index["metadata"]["total_size"] = total_bytes;
  write_file(folder / index_name(stem), index.dump(2) + '\n');
}

}  // namespace samestep
