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

  void put(const Keys& keys, const std::vector<std::string>& values) override {
    with_store([&] {
      pybind11::list blobs;
      for (const std::string& value : values) blobs.append(pybind11::bytes(value));
      store_.attr("put")(keys, blobs);
    });
  }

  std::vector<std::optional<std::string>> get(const Keys& keys) override {
    std::vector<std::optional<std::string>> values;
    with_store([&] { values = store_.attr("get")(keys).cast<decltype(values)>(); });
    return values;
  }

  void remove(const Keys& keys) override {
    with_store([&] { store_.attr("remove")(keys); });
  }

 private:
  // A failure becomes a RunError, which ranks report to each other, so the run can still save.
  void with_store(const std::function<void()>& use) {
    const std::scoped_lock lock(mutex_);  // Before the GIL, which its holder may be waiting for.
    const pybind11::gil_scoped_acquire gil;
    try {
      use();
    } catch (const pybind11::error_already_set& error) {
      if (!error.matches(PyExc_Exception) || is_lost_contact(error)) throw;
      throw RunError(message_of(error));
    }
  }

  pybind11::object store_;
  std::mutex mutex_;
};

}  // namespace samestep
