#pragma once

#include <optional>
#include <string>
#include <vector>

namespace samestep {

// A key-value store that every rank can reach. Two threads may call it at once. A call that fails
// throws a RunError, and never hangs.
class BlobStore {
 public:
  using Keys = std::vector<std::string>;

  virtual ~BlobStore() = default;
  // Callers never overwrite a key, and never store an empty value.
  virtual void put(const Keys& keys, const std::vector<std::string>& values) = 0;
  virtual std::vector<std::optional<std::string>> get(const Keys& keys) = 0;
  virtual void remove(const Keys& keys) = 0;
};

}  // namespace samestep
