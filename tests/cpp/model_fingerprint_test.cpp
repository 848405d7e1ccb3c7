#include "checkpoint/model_fingerprint.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "model/files/safetensors.h"
#include "temp_folder.h"

namespace samestep {
namespace {

constexpr int64_t kLarge = 1 << 20;

struct SavedModel {
  nlohmann::json record(int64_t most_bytes = 8 * kLarge) const {
    nlohmann::json info;
    fingerprint(most_bytes).record_in(info);
    return info;
  }

  ModelFingerprint fingerprint(int64_t most_bytes = 8 * kLarge) const {
    const TempFolder folder;
    write_file(folder / "config.json", config);
    const std::vector<TensorInfo> infos{{"large", "F32", {kLarge / 4}}, {"small", "F32", {1}}};
    const auto bytes_of = [&](size_t index) { return std::as_bytes(std::span(tensors[index])); };
    write_tensor_files(folder.path(), kModelStem, infos, bytes_of, shard_bytes);
    return ModelFingerprint(folder.path(), kPolicyRole, most_bytes);
  }

  std::string config = R"({"rope_theta": 500, "transformers_version": "4"})";
  std::vector<std::string> tensors{std::string(kLarge, 'a'), "bbbb"};
  int64_t shard_bytes = kMaxShardBytes;
};

using Changes = std::vector<std::string>;
constexpr const char* kOtherWeights =
    "policy.model_name: its weights are not those that this run began from";

TEST(ModelFingerprint, SavingTheSameModelAgainInShardsIsNoChange) {
  SavedModel model;
  const nlohmann::json info = model.record();
  model.config = R"({"transformers_version": "5",   "rope_theta": 500})";
  model.shard_bytes = 100;
  EXPECT_EQ(model.fingerprint().describe_changes(info), Changes{});
  model.config = R"({"rope_theta": 501})";
  EXPECT_EQ(model.fingerprint().describe_changes(info),
            Changes{"policy.model_name: its config.json differs"});
}

TEST(ModelFingerprint, OneByteOfASmallModelIsAChange) {
  for (const int64_t place : {int64_t{0}, kLarge / 3, kLarge - 1}) {
    SavedModel model;
    const nlohmann::json info = model.record();
    model.tensors[0][place] = 'x';
    EXPECT_EQ(model.fingerprint().describe_changes(info), Changes{kOtherWeights}) << place;
  }
}

TEST(ModelFingerprint, OfALargeModelItReadsAllOverEveryTensor) {
  constexpr int64_t kMost = kLarge / 3;
  SavedModel late, small;
  const nlohmann::json info = late.record(kMost);
  late.tensors[0].replace(kLarge - kMost, kMost, kMost, 'x');
  small.tensors[1][3] = 'x';
  for (const SavedModel& model : {late, small})
    EXPECT_EQ(model.fingerprint(kMost).describe_changes(info), Changes{kOtherWeights});
}

}  // namespace
}  // namespace samestep
