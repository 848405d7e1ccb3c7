#include "config/model_rules.h"

#include <algorithm>

#include "config/layouts.h"
#include "config/run_config.h"
#include "core/error.h"
#include "model/layout_rules.h"
#include "train/learner.h"

namespace samestep {
namespace {

void fit_expert_bias(const Architecture& model, RunConfig& config, const Notify& notify) {
  const bool has_bias = std::ranges::any_of(
      model.routed, [](const RoutedLayer& layer) { return layer.selection_bias.has_value(); });
  if (has_bias && config.moe_router_enable_expert_bias == false) {
    throw InputError("policy.megatron_cfg.moe_router_enable_expert_bias is false, but this model ",
                     "routes with a bias, and would be another model without it. To keep the bias ",
                     "as it is, set moe_router_bias_update_rate to 0");
  }
  if (!has_bias && config.moe_router_enable_expert_bias == true) {
    notify("moe_router_enable_expert_bias has no effect, as this model has no expert bias");
  }
  const double rate = config.learner.trainer.balance.moe_router_bias_update_rate;
  if (has_bias || rate == 0) return;
  notify("moe_router_bias_update_rate has no effect, as this model has no expert bias");
  // A key without effect must not block a resume.
  std::erase_if(config.checkpointing.identity, [](const auto& entry) {
    return entry.first.ends_with(".moe_router_bias_update_rate");
  });
}

void fit_balance_loss(const Architecture& model, BalanceConfig& config, const Notify& notify) {
  if (config.moe_router_load_balancing_type == BalanceScope::kNone) return;
  if (model.routed_layers() == 0) {
    notify("moe_router_load_balancing_type has no effect, as this model has no experts");
    config.moe_router_load_balancing_type = BalanceScope::kNone;
    return;
  }
  if (config.moe_aux_loss_coeff) return;
  if (!(model.aux_loss_coeff > 0)) {
    throw InputError("moe_router_load_balancing_type needs policy.moe_aux_loss_coeff, as the ",
                     "model's config has no positive router_aux_loss_coef");
  }
  config.moe_aux_loss_coeff = model.aux_loss_coeff;
  notify(concat("moe_aux_loss_coeff is the model's router_aux_loss_coef, ", *model.aux_loss_coeff));
}

void settle_streaming(RunConfig& config, const Notify& notify) {
  std::optional<int64_t>& least = config.async_grpo.min_groups_for_streaming_train;
  if (least >= config.rollout.num_prompts_per_step) least.reset();
  if (!least || (!config.rollout.use_dynamic_sampling &&
                 can_learn_in_parts(config.learner, *config.objective(),
                                    config.rollout.samples_per_step()))) {
    return;
  }
  least.reset();
  notify(
      "async_rl.min_groups_for_streaming_train has no effect: dynamic sampling, Reinforce++, GDPO "
      "and a balance loss each need the whole step first");
}

void warn_of_slow_adapters(const Architecture& model, const RunConfig& config,
                           const Notify& notify) {
  if (!config.device.starts_with("cuda")) return;
  const std::vector<Parameter>& parameters = model.table.parameters;
  const auto is_slow = [&](const Parameter& parameter) {
    return parameter.stack > 0 && !parameter.adapters.empty() &&
           parameters[parameter.adapters[0].b].columns % 8 != 0;
  };
  if (std::ranges::none_of(parameters, is_slow)) return;
  notify(
      "On CUDA, experts whose LoRA dim is not a multiple of 8 run on the portable op, which is far "
      "slower");
}

void say_what_is_trained(const ModelFolder& folder, const RunConfig& config, const Notify& notify) {
  if (folder.named_adapters().empty() || config.samples_only) return;
  notify(config.lora ? "LoRA goes on training the model's adapter, with its rank, alpha and modules"
                     : "The model's adapter is merged, and every weight is trained. To go on "
                       "training the adapter alone, enable LoRA");
}

// transformers takes an adapter's configs from its base model.
void warn_of_settings_beside_adapter(const ModelFolder& folder, const RunConfig& config,
                                     const Notify& notify) {
  const Tokens declared = folder.stop_ids({});
  const auto is_new = [&](Token id) { return std::ranges::count(declared, id) == 0; };
  const bool has_new_stops = std::ranges::any_of(config.generation.stop_token_ids, is_new);
  if (!config.lora || (config.hf_config_overrides == "{}" && !has_new_stops)) return;
  notify(concat("transformers loads an adapter without ",
                has_new_stops ? "the run's own stop tokens" : "policy.hf_config_overrides",
                ". To use the trained model there, merge it with `samestep export`"));
}

void check_length(const Architecture& model, int64_t max_tokens) {
  if (max_tokens <= model.max_positions) return;
  throw InputError("policy.max_total_sequence_length is ", max_tokens, ", but the model's ",
                   "max_position_embeddings is ", model.max_positions,
                   ". Lower the first, or raise the second in policy.hf_config_overrides");
}

void check_teacher(const Architecture& student, const RunConfig& config, int64_t ranks) {
  const ModelFolder folder = open_teacher(*config.teacher);
  const Architecture& teacher = *folder.architecture();
  check_layout(teacher, {config.teacher->layout, config.parallel.trainers(ranks).size}, "teacher");
  const int64_t length = config.generation.limits.max_sequence_tokens;
  if (length > teacher.max_positions) {
    throw InputError("policy.max_total_sequence_length is ", length, ", but the teacher's ",
                     "max_position_embeddings is ", teacher.max_positions, ". Lower the first");
  }
  if (teacher.vocab < student.vocab) {
    throw InputError("The teacher's vocab_size is ", teacher.vocab, ", and the policy's ",
                     student.vocab, ", so the policy could sample an id that the teacher lacks");
  }
  if (config.objective()->teacher_top_k() > student.vocab)
    throw InputError("distillation.topk_logits_k is above the policy's vocab_size, ",
                     student.vocab);
}

}  // namespace

ModelFolder open_teacher(const TeacherConfig& config) {
  return ModelFolder(config.model, config.hf_config_overrides);
}

ModelFolder open_model(const RunConfig& config) {
  const bool trains_all = !config.lora && !config.samples_only;
  return ModelFolder({config.model_folder, config.model_additions}, config.hf_config_overrides,
                     config.lora, trains_all ? Loading::kMerged : Loading::kAsSampled);
}

RunConfig fitted(RunConfig config, const ModelFolder& folder, int64_t ranks, const Notify& notify) {
  const Architecture& model = *folder.architecture();
  config.learner.trainer.scoring.filter = config.generation.filter;
  config.learner.trainer.keeps_groups_whole = config.objective()->needs_whole_groups();
  fit_expert_bias(model, config, notify);
  fit_balance_loss(model, config.learner.trainer.balance, notify);
  settle_streaming(config, notify);
  warn_of_slow_adapters(model, config, notify);
  say_what_is_trained(folder, config, notify);
  warn_of_settings_beside_adapter(folder, config, notify);
  config.parallel = settle_layouts(model, config, ranks, notify);
  check_length(model, config.generation.limits.max_sequence_tokens);
  if (config.teacher) check_teacher(model, config, ranks);
  return config;
}

}  // namespace samestep
