#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "core/blob_store.h"
#include "train/commands.h"

// With a data plane, per-token values reach the trainers through a store, with a key for each
// column of each sample. Their commands carry only digests and scalars.
namespace samestep {

// The controller's side. Two threads may call it at once.
class DataPlane {
 public:
  explicit DataPlane(BlobStore& store) : store_(store) {}

  // Stores a scored group. Its routes, which only trainers read, are then kept nowhere else.
  void deposit(Group& group);
  // Replaces the commands' columns by digests, after storing those that are new. A column must not
  // change once it has values.
  void replace_columns(std::span<PassCommand> commands);
  void forget(std::span<const int64_t> groups);

  // The bytes stored since the last call.
  int64_t take_stored_bytes();

 private:
  struct Upload {
    BlobStore::Keys keys;
    std::vector<std::string> values;
  };

  template <class Values>
  uint64_t digest_for(int64_t group, std::string key, const Values& values, Upload& upload);

  BlobStore& store_;
  std::mutex mutex_;
  std::map<int64_t, std::map<std::string, uint64_t>> digests_;  // By group and key.
  int64_t stored_bytes_ = 0;
};

// A trainer's side: puts the columns back. Throws a RunError if one is missing or has changed.
void fetch_columns(BlobStore& store, PassCommand& command);

}  // namespace samestep
