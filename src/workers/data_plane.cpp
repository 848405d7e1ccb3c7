#include "workers/data_plane.h"

#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/wire.h"

namespace samestep {
namespace {

constexpr uint64_t kNoValues = 0;

// All ranks run one build, so they agree on it.
uint64_t digest_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes) | 1; }

template <class Visit>
void for_each_column(Group& group, const Visit& visit) {
  const std::string of_group = std::to_string(group.id) + "/";
  visit(group.id, of_group + "prompt", group.prompt);
  visit(group.id, of_group + "prompt_routes", group.prompt_routes);
  for (Sample& sample : group.samples) {
    const std::string of_sample = of_group + std::to_string(sample.index) + "/";
    visit(group.id, of_sample + "tokens", sample.tokens);
    visit(group.id, of_sample + "routes", sample.routes);
    visit(group.id, of_sample + "sampler_logprobs", sample.sampler_logprobs);
    visit(group.id, of_sample + "old_logprobs", sample.old_logprobs);
    visit(group.id, of_sample + "reference_logprobs", sample.reference_logprobs);
    visit(group.id, of_sample + "advantages", sample.advantages);
  }
}

template <class Visit>
void for_each_column(PassCommand& command, const Visit& visit) {
  for (std::vector<Group>& batch : command.batches) {
    for (Group& group : batch) for_each_column(group, visit);
  }
}

// By key. A prompt may be in several micro-batches, and is fetched once.
std::map<std::string, std::string> fetch_checked(BlobStore& store,
                                                 const std::map<std::string, uint64_t>& digests) {
  BlobStore::Keys keys;
  for (const auto& [key, digest] : digests) keys.push_back(key);
  std::map<std::string, std::string> values;
  if (keys.empty()) return values;
  std::vector<std::optional<std::string>> found = store.get(keys);
  found.resize(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!found[i]) throw RunError("The data plane's store has lost ", keys[i]);
    if (digest_of(*found[i]) != digests.at(keys[i]))
      throw RunError("The data plane's store gave other bytes for ", keys[i], " than were put");
    values[keys[i]] = std::move(*found[i]);
  }
  return values;
}

}  // namespace

template <class Values>
uint64_t DataPlane::digest_for(int64_t group, std::string key, const Values& values,
                               Upload& upload) {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, uint64_t>& digests = digests_[group];
  if (const auto found = digests.find(key); found != digests.end()) return found->second;
  if (values.empty()) return kNoValues;
  const std::string& bytes = upload.values.emplace_back(to_wire(values));
  stored_bytes_ += std::ssize(bytes);
  upload.keys.push_back(key);
  return digests[std::move(key)] = digest_of(bytes);
}

void DataPlane::deposit(Group& group) {
  forget({&group.id, 1});  // In case the group grew too old, and was sampled again.
  for (int64_t index = 0; Sample& sample : group.samples) sample.index = index++;
  Upload upload;
  for_each_column(group, [&](int64_t id, std::string key, const auto& values) {
    digest_for(id, std::move(key), values, upload);
  });
  if (!upload.keys.empty()) store_.put(upload.keys, upload.values);
  group.prompt_routes = RouteRecord();
  for (Sample& sample : group.samples) sample.routes = RouteRecord();
}

void DataPlane::replace_columns(std::span<PassCommand> commands) {
  Upload upload;
  for (PassCommand& command : commands) {
    for_each_column(command, [&](int64_t id, std::string key, auto& values) {
      command.digests.push_back(digest_for(id, std::move(key), values, upload));
      values.clear();
    });
  }
  if (!upload.keys.empty()) store_.put(upload.keys, upload.values);
}

void DataPlane::forget(std::span<const int64_t> groups) {
  BlobStore::Keys keys;
  for (const std::scoped_lock lock(mutex_); const int64_t group : groups) {
    for (const auto& [key, digest] : digests_[group]) keys.push_back(key);
    digests_.erase(group);
  }
  if (!keys.empty()) store_.remove(keys);
}

int64_t DataPlane::take_stored_bytes() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(stored_bytes_, 0);
}

void fetch_columns(BlobStore& store, PassCommand& command) {
  std::map<std::string, uint64_t> wanted;
  auto digest = command.digests.begin();
  for_each_column(command, [&](int64_t, std::string key, const auto&) {
    if (const uint64_t own = *digest++; own != kNoValues) wanted[std::move(key)] = own;
  });
  const std::map<std::string, std::string> fetched = fetch_checked(store, wanted);
  for_each_column(command, [&](int64_t, const std::string& key, auto& values) {
    const auto found = fetched.find(key);
    if (found == fetched.end()) return;
    std::string_view bytes = found->second;
    read_value(bytes, values);
  });
  command.digests.clear();
}

}  // namespace samestep
