#include "run/fitting.h"

#include <algorithm>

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

void warn_of_slow_adapters(const Architecture& model, const RunConfig& config,
                           const Notify& notify) {
  if (!config.lora || config.lora->dim % 8 == 0 || !config.device.starts_with("cuda")) return;
  const auto is_adapted = [&](const ExpertMixer* mixer) {
    const std::vector<Parameter>& parameters = model.table.parameters;
    return !parameters[mixer->up].adapters.empty() || !parameters[mixer->down].adapters.empty();
  };
  if (std::ranges::none_of(model.expert_mixers(), is_adapted)) return;
  notify(
      "On CUDA, experts whose LoRA dim is not a multiple of 8 run on the portable op, which is far "
      "slower");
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
  warn_of_slow_adapters(model, config, notify);
  const ParallelConfig& parallel = config.parallel;
  check_layout(model, {parallel.trainer, parallel.trainers(ranks).size}, "policy");
  check_layout(model, {parallel.sampler, parallel.samplers(ranks).size}, "policy.generation");
  check_length(model, config.generation.limits.max_sequence_tokens);
  return config;
}

}  // namespace samestep
