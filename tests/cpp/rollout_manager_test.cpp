#include "run/rollout_manager.h"

#include <gtest/gtest.h>

#include "ops/backends.h"
#include "rollout/sampler.h"
#include "temp_folder.h"
#include "throws_saying.h"
#include "tiny_model.h"

namespace samestep {
namespace {

RunConfig two_prompts_of_two_samples() {
  RunConfig config;
  config.rollout.num_prompts_per_step = 2;
  config.rollout.num_generations_per_prompt = 2;
  config.generation.max_new_tokens = 2;
  config.generation.ignore_eos = true;
  config.generation.limits = {16, 32, 1024, 2048, 16};
  return config;
}

void finish_all(RolloutManager& rollouts) {
  while (!rollouts.is_idle()) rollouts.advance();
}

TEST(RolloutManager, ABatchFailsAsSoonAsTooMuchOfItIsUnscored) {
  const TempFolder files;
  write_tiny_model(files.path(), "llama");
  const TinyModel tiny("llama", backend_names().front(), Precision::kFloat32);
  RunConfig config = two_prompts_of_two_samples();
  config.rollout.max_unscored_fraction = 0.4;
  Sampler sampler(*tiny.model, config.generation.limits, {});
  const PromptList prompts({{1}, {2}});
  FunctionScorer fails_row_0([](const Group& group, const Sample& /*sample*/) {
    return group.row == 0 ? std::nullopt : std::optional(1.0);
  });
  Observer observer;
  Edge edge;
  edge.train = {&prompts, &fails_row_0};
  edge.observer = &observer;
  RolloutManager rollouts(sampler, ModelFolder(files.path()), config, edge);

  rollouts.begin({.prompt = {0, 0}});  // The batch's other prompt has not even begun.
  EXPECT_TRUE(throws_saying<RunError>({"2 of 4 samples"}, [&] { finish_all(rollouts); }));
}

}  // namespace
}  // namespace samestep
