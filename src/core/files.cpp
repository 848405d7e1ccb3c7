#include "core/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <system_error>
#include <vector>

#include "core/error.h"

namespace samestep {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "our file formats are little-endian");

// macOS refuses a transfer of 2 GiB or more.
constexpr size_t kMaxTransfer = size_t{1} << 30;
// Copying or printing JSON recurses, so deep nesting would overflow the stack.
constexpr int kMaxJsonDepth = 128;

// Takes errno first, since building the message may change it.
[[noreturn]] void fail_to_read(const fs::path& path) {
  const std::string reason = last_system_error();
  throw InputError("cannot read ", path.string(), ": ", reason);
}

[[noreturn]] void fail_to_write(const fs::path& path) {
  const std::string reason = last_system_error();
  throw RunError("cannot write ", path.string(), ": ", reason);
}

// nlohmann's parser callback could count too, but takes quadratic time over a large header.
bool nests_too_deeply(std::string_view json) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < json.size() && depth <= kMaxJsonDepth; ++i) {
    const char c = json[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      ++depth;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return depth > kMaxJsonDepth;
}

// XXH64 with seed 0, from its specification.
class Xxh64 {
 public:
  static constexpr size_t kStripe = 32;

  // Takes the whole stripes of `bytes`, and returns the rest.
  std::span<const std::byte> absorb(std::span<const std::byte> bytes) {
    while (bytes.size() >= kStripe) {
      for (uint64_t& lane : lanes_) lane = round(lane, take<uint64_t>(bytes));
      absorbed_ += kStripe;
    }
    return bytes;
  }

  uint64_t finish(std::span<const std::byte> rest) const {
    uint64_t hash = (absorbed_ > 0 ? merged_lanes() : kP5) + absorbed_ + rest.size();
    while (rest.size() >= 8)
      hash = std::rotl(hash ^ round(0, take<uint64_t>(rest)), 27) * kP1 + kP4;
    if (rest.size() >= 4) hash = std::rotl(hash ^ (take<uint32_t>(rest) * kP1), 23) * kP2 + kP3;
    while (!rest.empty()) hash = std::rotl(hash ^ (take<uint8_t>(rest) * kP5), 11) * kP1;
    hash = (hash ^ (hash >> 33)) * kP2;
    hash = (hash ^ (hash >> 29)) * kP3;
    return hash ^ (hash >> 32);
  }

 private:
  static constexpr uint64_t kP1 = 0x9E3779B185EBCA87;
  static constexpr uint64_t kP2 = 0xC2B2AE3D27D4EB4F;
  static constexpr uint64_t kP3 = 0x165667B19E3779F9;
  static constexpr uint64_t kP4 = 0x85EBCA77C2B2AE63;
  static constexpr uint64_t kP5 = 0x27D4EB2F165667C5;

  template <class Word>
  static uint64_t take(std::span<const std::byte>& bytes) {
    Word word = 0;
    std::memcpy(&word, bytes.data(), sizeof word);
    bytes = bytes.subspan(sizeof word);
    return word;
  }

  static uint64_t round(uint64_t lane, uint64_t word) {
    return std::rotl(lane + word * kP2, 31) * kP1;
  }

  uint64_t merged_lanes() const {
    uint64_t hash = std::rotl(lanes_[0], 1) + std::rotl(lanes_[1], 7) + std::rotl(lanes_[2], 12) +
                    std::rotl(lanes_[3], 18);
    for (const uint64_t lane : lanes_) hash = (hash ^ round(0, lane)) * kP1 + kP4;
    return hash;
  }

  std::array<uint64_t, 4> lanes_{kP1 + kP2, kP2, 0, 0 - kP1};
  uint64_t absorbed_ = 0;
};

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

// Without O_NONBLOCK, opening a pipe would wait for a writer instead of being refused.
FileReader::FileReader(fs::path path)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (descriptor_.get() < 0 || ::fstat(descriptor_.get(), &status) != 0) fail_to_read(path_);
  if (!S_ISREG(status.st_mode)) throw InputError("cannot read ", path_.string(), ": not a file");
  size_ = status.st_size;
}

void FileReader::read(int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count =
        ::pread(descriptor_.get(), into.data(), std::min(into.size(), kMaxTransfer), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_read(path_);
    if (count == 0) throw InputError("cannot read ", path_.string(), ": it ends at byte ", offset);
    into = into.subspan(static_cast<size_t>(count));
    offset += count;
  }
}

std::string FileReader::read_text(int64_t offset, int64_t length) const {
  std::string text(static_cast<size_t>(length), '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

FileWriter::FileWriter(fs::path path)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_.get() < 0) fail_to_write(path_);
}

void FileWriter::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        ::write(descriptor_.get(), bytes.data(), std::min(bytes.size(), kMaxTransfer));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_write(path_);
    bytes = bytes.subspan(static_cast<size_t>(count));
  }
}

void FileWriter::close() {
  if (::close(descriptor_.release()) != 0 && errno != EINTR) fail_to_write(path_);
}

std::string read_file(const fs::path& path) {
  const FileReader file(path);
  return file.read_text(0, file.size());
}

void write_file(const fs::path& path, std::string_view text) {
  FileWriter file(path);
  file.write(text);
  file.close();
}

nlohmann::json parse_json(std::string_view text, const std::string& source) {
  if (nests_too_deeply(text)) {
    throw InputError(source, " nests more than ", kMaxJsonDepth, " levels deep");
  }
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    // Drop the library's code for the error, and its echo of input that may be huge or not text.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    reason = reason.substr(0, std::min<size_t>(reason.find("; last read"), 200));
    throw InputError(source, " is not valid JSON: ", reason);
  }
}

nlohmann::json read_json(const fs::path& path) {
  return parse_json(read_file(path), path.string());
}

void sync_to_disk(const fs::path& path) {
  const Descriptor descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (descriptor.get() < 0) fail_to_write(path);
#ifdef F_FULLFSYNC
  // On macOS, fsync stops at the drive's cache.
  if (::fcntl(descriptor.get(), F_FULLFSYNC) == 0) return;
#endif
  while (::fsync(descriptor.get()) != 0) {
    if (errno == EINVAL || errno == ENOTSUP) return;  // This file system has nothing to offer.
    if (errno != EINTR) fail_to_write(path);
  }
}

uint64_t file_checksum(const fs::path& path) {
  constexpr int64_t kPiece = int64_t{1} << 18;  // Whole stripes, and small enough to stay in cache.
  const FileReader file(path);
  std::vector<std::byte> piece;
  std::span<const std::byte> rest;
  Xxh64 hash;
  for (int64_t offset = 0; offset < file.size(); offset += kPiece) {
    piece.resize(static_cast<size_t>(std::min(kPiece, file.size() - offset)));
    file.read(offset, piece);
    rest = hash.absorb(piece);
  }
  return hash.finish(rest);
}

std::string last_system_error() { return std::generic_category().message(errno); }

}  // namespace samestep
