#pragma once

#include <mutex>

#include "bindings.h"
#include "core/blob_store.h"

namespace samestep {

// Wraps a samestep._data_plane store, or None. It lets one thread in at a time.
class PythonStore final : public BlobStore {
 public:
  explicit PythonStore(pybind11::object store) : store_(std::move(store)) {}

  bool exists() const { return !store_.is_none(); }

  void put(const Keys& keys, const std::vector<std::string>& values) override;
  std::vector<std::optional<std::string>> get(const Keys& keys) override;
  void remove(const Keys& keys) override;

 private:
  template <class Use>
  auto with_store(const Use& use);

  pybind11::object store_;
  std::mutex mutex_;
};

}  // namespace samestep
