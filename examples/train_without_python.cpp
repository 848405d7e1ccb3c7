// Trains a model on token ids, with no Python in the process. It learns to write low ids.
//
//   make example
//   build/train_without_python MODEL_FOLDER [CHECKPOINT_FOLDER]
//
// The C++ interface is internal, and may change between releases.

#include <algorithm>
#include <iostream>

#include "run/run.h"

namespace {

using namespace samestep;

class PrintReward final : public Observer {
 public:
  void on_step(int64_t step, const Metrics& metrics) override {
    std::cout << "step " << step << " reward " << metrics.at("train/reward") << " gap "
              << metrics.at("train/max_logprob_gap") << '\n';
  }
};

double share_of_low_ids(const Group& /*group*/, const Sample& sample) {
  const auto low = std::ranges::count_if(sample.tokens, [](Token id) { return id < 100; });
  return static_cast<double>(low) / static_cast<double>(sample.tokens.size());
}

void train(const char* model_folder, const char* checkpoint_folder) {
  RunConfig config;
  config.model_folder = model_folder;
  if (checkpoint_folder != nullptr) config.checkpointing.checkpoint_dir = checkpoint_folder;
  config.rollout.num_prompts_per_step = 4;
  config.rollout.num_generations_per_prompt = 8;
  config.rollout.max_num_epochs = 30;
  config.generation.max_new_tokens = 8;
  config.generation.limits.max_sequence_tokens = 32;
  config.learner.optimizer.lr_schedule = {
      {.from = 3e-3}};  // For a tiny model. Lower it for a real one.

  const PromptList prompts({{1, 2, 3}, {4, 5}, {6, 7, 8, 9}, {10}});
  FunctionScorer environment(share_of_low_ids);
  PrintReward observer;
  Edge edge;
  edge.train = {&prompts, &environment};
  edge.observer = &observer;
  Run(config, edge).train();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: train_without_python MODEL_FOLDER [CHECKPOINT_FOLDER]\n";
    return 2;
  }
  try {
    train(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
