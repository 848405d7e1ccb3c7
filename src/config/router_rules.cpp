#include "config/router_rules.h"

#include <algorithm>

namespace samestep {
namespace {

void fit_bias(bool has_bias, RunConfig& config, const Notify& notify) {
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
  // A key without effect does not set one run apart from another.
  std::erase_if(config.checkpointing.identity, [](const auto& entry) {
    return entry.first.ends_with(".moe_router_bias_update_rate");
  });
}

void fit_loss(const Architecture& model, BalanceConfig& config, const Notify& notify) {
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

}  // namespace

RunConfig with_routers_of(const Architecture& model, RunConfig config, const Notify& notify) {
  const auto biased = [](const RoutedLayer& layer) { return layer.selection_bias.has_value(); };
  fit_bias(std::ranges::any_of(model.routed, biased), config, notify);
  fit_loss(model, config.learner.trainer.balance, notify);
  return config;
}

}  // namespace samestep
