#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "core/blob_store.h"
#include "train/commands.h"

// With a data plane, whatever has a value for each token goes to the trainers through a store, as
// one column of a sample under each key. Their orders carry only the keys, digests and scalars.
namespace samestep {

// The controller's side. Two threads may call it at once.
class DataPlane {
 public:
  explicit DataPlane(BlobStore& store) : store_(store) {}

  // Stores a scored group. Its routes, which only trainers read, are then kept nowhere else.
  void deposit(Group& group);
  // Leaves digests in place of the orders' columns, after storing those that are new. A column
  // must not change once it has values.
  void replace_columns(std::span<PassCommand> commands);
  void forget(std::span<const int64_t> groups);

  // Those put since the last call.
  int64_t take_stored_bytes();

 private:
  struct Parcel {
    BlobStore::Keys keys;
    std::vector<std::string> values;
  };

  template <class Values>
  uint64_t digest_for(int64_t group, std::string key, const Values& values, Parcel& parcel);
  void send(const Parcel& parcel);
  bool holds(int64_t group);

  BlobStore& store_;
  std::mutex mutex_;
  std::map<int64_t, std::map<std::string, uint64_t>> digests_;  // By group and key.
  int64_t stored_bytes_ = 0;
};

// A trainer's side: puts the columns back. Throws a RunError if one is missing or has changed.
void fetch_columns(BlobStore& store, PassCommand& command);

}  // namespace samestep
