#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "model/files/model_source.h"

namespace samestep {

struct ModelRole {
  const char* record;  // Its fingerprint's key in a checkpoint.
  const char* recipe_key;
};
inline constexpr ModelRole kPolicyRole{"model_fingerprint", "policy.model_name"};
inline constexpr ModelRole kTeacherRole{"teacher_fingerprint", "teacher.model_name"};

// Tells whether a model's files still hold the model that a run began from, which a resumed
// run reads again as its KL reference, the base of its adapters or its teacher. How the tensors
// are split into files has no bearing on it.
class ModelFingerprint {
 public:
  // Of larger weights it reads about `most_bytes`, spread evenly over every tensor. Checkpoints
  // depend on the default.
  explicit ModelFingerprint(const ModelSource& source, ModelRole role = kPolicyRole,
                            int64_t most_bytes = int64_t{1} << 31);

  const std::string& weights() const { return weights_; }
  void record_in(nlohmann::json& info) const;
  // A line for each part that differs from a checkpoint's record. Early checkpoints have none.
  std::vector<std::string> describe_changes(const nlohmann::json& info) const;

 private:
  ModelRole role_;
  std::string config_;
  std::string weights_;
  std::string adapter_;  // Empty if it has none.
};

}  // namespace samestep
