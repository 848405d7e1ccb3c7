#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <utility>

// Files through POSIX calls, because streams do not say why they failed. Every error names the
// file. Failing to read is an InputError, and failing to write a RunError.

namespace samestep {

// Owns a file descriptor, or holds -1.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// Reads a regular file at any offset, from any thread.
class FileReader {
 public:
  explicit FileReader(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }
  void read(int64_t offset, std::span<std::byte> into) const;
  std::string read_text(int64_t offset, int64_t length) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  int64_t size_ = 0;
};

// Creates or replaces a file, and writes it without a buffer.
class FileWriter {
 public:
  explicit FileWriter(std::filesystem::path path);

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  // Network file systems may report a full disk only here, and a destructor could not pass it on.
  void close();

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
};

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view text);

// A syntax error is reported with its line and column. `source` says where the text came from.
nlohmann::json parse_json(std::string_view text, const std::string& source);
nlohmann::json read_json(const std::filesystem::path& path);

// Returns once a file's contents, or a folder's list of names, would survive a power cut.
void sync_to_disk(const std::filesystem::path& path);

}  // namespace samestep
