#pragma once

#include <string>
#include <vector>

#include "cpp/temp_folder.h"
#include "ops/cuda/platform.h"
#include "run/run.h"

namespace samestep {

// The emulated card, whose graphs also record the collectives of ranks that are threads.
cuda::Platform platform_of_ranks();

// A small model with experts and random weights, in sizes that the CUDA kernels take.
class TinyRun final : public Observer {
 public:
  // `settings` are more of config.json, each followed by a comma.
  explicit TinyRun(const std::string& family = "qwen3_moe", const std::string& settings = "");

  // One row for each step.
  std::vector<Metrics> train(int64_t ranks = 1);

  TempFolder folder;
  RunConfig config;
  std::vector<Tokens> prompts{{1, 2, 3}, {4, 5}};
  std::vector<std::vector<Group>> rollouts;
  std::function<void(const std::string& phase)> at_progress = [](const std::string&) {};

 private:
  void on_step(int64_t /*step*/, const Metrics& metrics) override { steps_.push_back(metrics); }
  void on_rollouts(int64_t /*step*/, std::span<const Group> groups) override {
    rollouts.emplace_back(groups.begin(), groups.end());
  }
  void on_progress(const std::string& phase, int64_t, int64_t) override { at_progress(phase); }

  std::vector<Metrics> steps_;
};

}  // namespace samestep
