#include "run/fitting.h"

#include "core/error.h"
#include "model/layout_rules.h"
#include "run/router_settings.h"
#include "train/learner.h"

namespace samestep {
namespace {

void settle_streaming(RunConfig& config, const Notify& notify) {
  std::optional<int64_t>& least = config.async_grpo.min_groups_for_streaming_train;
  if (least >= config.rollout.num_prompts_per_step) least.reset();
  if (!least || (!config.rollout.use_dynamic_sampling &&
                 can_learn_in_parts(config.learner, config.rollout.samples_per_step()))) {
    return;
  }
  least.reset();
  notify(
      "async_rl.min_groups_for_streaming_train has no effect: dynamic sampling, Reinforce++ and "
      "a balance loss each need the whole step first");
}

void check_length(const Architecture& model, int64_t max_tokens) {
  if (max_tokens <= model.max_positions) return;
  throw InputError("policy.max_total_sequence_length is ", max_tokens, ", but the model's ",
                   "max_position_embeddings is ", model.max_positions,
                   ". Lower the first, or raise the second in policy.hf_config_overrides");
}

}  // namespace

RunConfig fitted(RunConfig config, const ModelFolder& folder, int64_t ranks, const Notify& notify) {
  const Architecture& model = *folder.architecture();
  config.learner.trainer.scoring.filter = config.generation.filter;
  config = with_routers_of(model, std::move(config), notify);
  settle_streaming(config, notify);
  const ParallelConfig& parallel = config.parallel;
  check_layout(model, {parallel.trainer, parallel.trainers(ranks).size}, "policy");
  check_layout(model, {parallel.sampler, parallel.samplers(ranks).size}, "policy.generation");
  check_length(model, config.generation.limits.max_sequence_tokens);
  return config;
}

}  // namespace samestep
