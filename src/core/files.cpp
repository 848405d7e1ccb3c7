#include "core/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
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
// Of a file that is read whole, such as config.json or an index of shards.
constexpr int64_t kMaxTextBytes = 100'000'000;

// Takes errno first, since building the message may change it.
[[noreturn]] void fail_to_read(const fs::path& path) {
  const std::string reason = std::generic_category().message(errno);
  throw InputError("cannot read ", path.string(), ": ", reason);
}

[[noreturn]] void fail_to_write(const fs::path& path) {
  const std::string reason = std::generic_category().message(errno);
  throw RunError("cannot write ", path.string(), ": ", reason);
}

// By UTF-16's byte-order marks or zero bytes, or by gzip's signature.
bool is_another_encoding(std::string_view text) {
  const std::string_view start = text.substr(0, 2);
  return start == "\xff\xfe" || start == "\xfe\xff" || start == "\x1f\x8b" ||
         start.find('\0') != std::string_view::npos;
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
  if (file.size() > kMaxTextBytes) {
    throw InputError(path.string(), " has ", file.size(), " bytes, and the limit is ",
                     kMaxTextBytes, ". Is it the right file?");
  }
  return file.read_text(0, file.size());
}

void write_file(const fs::path& path, std::string_view text) {
  FileWriter file(path);
  file.write(text);
  file.close();
}

nlohmann::json parse_json(std::string_view text, const std::string& source) {
  if (is_another_encoding(text)) {
    throw InputError(
        source, " is not valid JSON: it is UTF-16, compressed or damaged. Save it as plain UTF-8");
  }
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

}  // namespace samestep
