#pragma once

#include <gtest/gtest.h>

#include <map>
#include <mutex>

#include "core/blob_store.h"

namespace samestep {

// Fails the test if a key is put twice, or removed when it is not there.
struct MapStore final : BlobStore {
  void put(const Keys& keys, const std::vector<std::string>& values) override {
    const std::scoped_lock lock(mutex);
    for (size_t i = 0; i < keys.size(); ++i) EXPECT_TRUE(blobs.emplace(keys[i], values[i]).second);
  }
  std::vector<std::optional<std::string>> get(const Keys& keys) override {
    const std::scoped_lock lock(mutex);
    std::vector<std::optional<std::string>> found;
    for (const std::string& key : keys)
      found.push_back(blobs.contains(key) ? std::optional(blobs[key]) : std::nullopt);
    return found;
  }
  void remove(const Keys& keys) override {
    const std::scoped_lock lock(mutex);
    for (const std::string& key : keys) EXPECT_EQ(blobs.erase(key), 1);
  }

  std::mutex mutex;
  std::map<std::string, std::string> blobs;
};

}  // namespace samestep
