#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "model/files/model_source.h"

namespace samestep {

// Tells whether a model's files still hold the model that a run began from, which a resumed
// run reads again as its KL reference or as the base of its adapters. How the tensors are split
// into files has no bearing on it.
class ModelFingerprint {
 public:
  // Of larger weights it reads about `most_bytes`, spread evenly over every tensor. Checkpoints
  // depend on the default.
  explicit ModelFingerprint(const ModelSource& source, int64_t most_bytes = int64_t{1} << 31);

  const std::string& weights() const { return weights_; }
  void record_in(nlohmann::json& info) const;
  // A line for each part that differs from a checkpoint's record. Early checkpoints have none.
  std::vector<std::string> describe_changes(const nlohmann::json& info) const;

 private:
  std::string config_;
  std::string weights_;
  std::string adapter_;  // Empty if it has none.
};

}  // namespace samestep
