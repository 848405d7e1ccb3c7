#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "objectives/grpo.h"
#include "rollout/request.h"
#include "tiny_folder.h"
#include "train/optimizer.h"
#include "train/passes.h"
#include "train/trainer.h"

namespace samestep {

inline GrpoConfig without_kl() {
  GrpoConfig config;
  config.loss.reference_policy_kl_penalty = 0;
  return config;
}

// A trainable model from write_tiny_model.
struct TinyModel {
  static constexpr int64_t kVocab = kTinyVocab;
  static constexpr std::array kFamilies{
      "llama",   "qwen2", "qwen3",  "qwen3_moe", "granitemoe", "nemotron_h", "qwen3_5",
      "mistral", "olmo3", "gemma3", "gemma4",    "gpt_oss",    "deepseek_v3"};

  TinyModel(const std::string& family, const std::string& backend, Precision precision,
            const OptimizerConfig& config = {});

  BatchTotals accumulate(std::span<const SampleRef> samples, const TrainerConfig& config,
                         const GrpoConfig& grpo = without_kl()) const;
  // Each parameter's gradient, end to end. Zeroes them.
  Tensor take_gradient();

  std::unique_ptr<Model> model;
  std::unique_ptr<Optimizer> optimizer;
};

// Runs requests, whose ids are their places in the list, to the end.
std::vector<Group> sample_all(const Model& model, const std::vector<Request>& requests,
                              const SamplerLimits& limits, int64_t* preemptions = nullptr,
                              bool record_routes = false);

inline void ignore_progress(int64_t /*done*/, int64_t /*total*/) {}

}  // namespace samestep
