#include "commands/evaluate.h"

#include <algorithm>

#include "config/model_rules.h"
#include "run/deployment.h"
#include "run/rollout_manager.h"
#include "workers/stop_signals.h"

namespace samestep {
namespace {

struct Signalled : std::exception {};

// Makes validation use training's group size and sampling settings. Greedy replies are alike.
RunConfig with_training_groups(RunConfig config, const Edge& edge) {
  ValidationConfig& validation = config.validation;
  validation.filter = config.generation.filter;
  validation.val_num_generations_per_prompt =
      validation.filter.greedy() ? 1 : config.rollout.num_generations_per_prompt;
  if (edge.validation) {
    config.rollout.num_prompts_per_step = 1;  // So that few training rows are no obstacle.
  } else {
    config.rollout.num_prompts_per_step = validation.prompts_of(edge.train.prompts->size());
  }
  config.rollout.batch_multiplier = 1;
  return config;
}

std::vector<Group> sample_and_score(RolloutManager& rollouts, const Edge& edge) {
  const Heartbeat heartbeat = [&](int64_t done, int64_t total) {
    if (StopSignals::received() != 0) throw Signalled();
    edge.observer->on_progress("sampling", done, total);
  };
  if (edge.validation) {
    const std::vector<int64_t> rows = rollouts.validation_rows(*edge.validation);
    return rollouts.evaluate_rows(*edge.validation, rows, /*step=*/0, heartbeat);
  }
  DataOrder order = rollouts.order();
  DataPosition start;
  return rollouts.evaluate_rows(edge.train, order.next_batch(start), /*step=*/0, heartbeat);
}

}  // namespace

EvaluationOutcome evaluate(RunConfig config, const Edge& edge,
                           const std::optional<std::string>& success) {
  const ModelFolder folder = open_model(config);
  config = fitted(with_training_groups(std::move(config), edge), folder, edge.cluster.ranks,
                  [&](const std::string& text) { edge.observer->on_notice(text); });
  RolloutManager::check(folder, config, edge);
  Deployment ranks(config, folder, edge);
  RolloutManager rollouts(ranks.sampling(), folder, config, edge);
  ranks.refit(/*step=*/0);  // With no trainer, the samplers read the model's folder.

  const StopSignals signals;
  std::vector<Group> groups;
  try {
    groups = sample_and_score(rollouts, edge);
  } catch (const Signalled&) {
    return {{}, {}, StopSignals::received()};
  }
  // Samples get the rewards and masks that training would give them.
  const RolloutConfig& rollout = config.rollout;
  for (Group& group : groups) {
    assign_rewards(group, rollout.reward_scaling, rollout.reward_shaping);
    if (!rollout.use_dynamic_sampling || has_signal(group, rollout.reward_scaling)) continue;
    for (Sample& sample : group.samples) sample.masked = true;
  }
  config.objective()->mask(groups);
  return {evaluate_groups(groups, success), std::move(groups), 0};
}

}  // namespace samestep
