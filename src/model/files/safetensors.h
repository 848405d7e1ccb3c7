#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/files.h"

namespace samestep {

// The stem of a Hugging Face folder's weight files.
constexpr const char* kModelStem = "model";
// That of the FP32 masters in saved training state.
constexpr const char* kMasterStem = "master";

struct TensorInfo {
  std::string name;
  std::string dtype;  // As safetensors spells it: "BF16", "F32", "F8_E4M3".
  std::vector<int64_t> shape;

  int64_t byte_size() const;
  bool is_float() const { return dtype == "F32" || dtype == "BF16" || dtype == "F16"; }
};

// The tensors of <folder>/<stem>.safetensors, or of the shards that <stem>.safetensors.index.json
// lists. Opening checks everything but the values, and each fault is an InputError naming the file.
class TensorFiles {
 public:
  TensorFiles(const std::filesystem::path& folder, const std::string& stem);

  // Whether all the files are there. A download that was cut short has an index and some shards.
  static bool are_in(const std::filesystem::path& folder, const std::string& stem);

  // Null if there is no such tensor.
  const TensorInfo* find(const std::string& name) const;
  // Sorted.
  std::vector<std::string> names() const;
  const std::filesystem::path& file_of(const std::string& name) const;
  // "<file>: tensor <name>", to begin a message.
  std::string place_of(const std::string& name) const;
  // `into` has the tensor's byte size. The file is read, not mapped, so that its pages never count
  // as resident memory. Threads may read at once.
  void read(const std::string& name, std::span<std::byte> into) const;
  // Some of its bytes.
  void read(const std::string& name, int64_t first_byte, std::span<std::byte> into) const;

 private:
  struct Entry {
    TensorInfo info;
    size_t file = 0;
    int64_t offset = 0;
  };

  std::vector<Entry> open_file(const std::filesystem::path& path);
  void open_shards();
  const Entry& entry(const std::string& name) const;

  std::filesystem::path source_;  // The single file or the index.
  std::vector<FileReader> files_;
  std::map<std::string, Entry> entries_;
};

// The bytes of tensor `index`, which need to stay valid only until the next call.
using TensorBytes = std::function<std::span<const std::byte>(size_t index)>;

constexpr int64_t kMaxShardBytes = 5'000'000'000;

// Processes that write one set of files together. No file has two writers, since network file
// systems do not promise to merge them.
struct Writers {
  std::span<const int64_t> by_tensor;  // Ascending from 0. Empty: there is one writer.
  int64_t self = 0;

  int64_t of(size_t tensor) const { return tensor < by_tensor.size() ? by_tensor[tensor] : 0; }
};

// Writes what TensorFiles and transformers read into an existing folder: one file, or shards with
// an index. It asks for each of its tensors once, in order, so only one has to be in memory at a
// time.
void write_tensor_files(const std::filesystem::path& folder, const std::string& stem,
                        std::span<const TensorInfo> tensors, const TensorBytes& bytes_of,
                        int64_t max_shard_bytes = kMaxShardBytes, const Writers& writers = {});

}  // namespace samestep
