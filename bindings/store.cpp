#include "store.h"

#include "bindings.h"
#include "core/error.h"

namespace py = pybind11;

namespace samestep {

// Ranks report a RunError to each other, which lets the run save before it ends.
template <class Use>
auto PythonStore::with_store(const Use& use) {
  const std::scoped_lock lock(mutex_);  // Before the GIL, which its holder may be waiting for.
  const py::gil_scoped_acquire gil;
  try {
    return use();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) || is_lost_contact(error)) throw;
    throw RunError(message_of(error));
  }
}

void PythonStore::put(const Keys& keys, const std::vector<std::string>& values) {
  with_store([&] {
    py::list blobs;
    for (const std::string& value : values) blobs.append(py::bytes(value));
    store_.attr("put")(keys, blobs);
  });
}

std::vector<std::optional<std::string>> PythonStore::get(const Keys& keys) {
  return with_store(
      [&] { return store_.attr("get")(keys).cast<std::vector<std::optional<std::string>>>(); });
}

void PythonStore::remove(const Keys& keys) {
  with_store([&] { store_.attr("remove")(keys); });
}

}  // namespace samestep
