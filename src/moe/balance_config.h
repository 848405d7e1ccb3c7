#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "core/recipe_keys.h"
#include "moe/expert_load.h"

namespace samestep {

// The tokens over which the auxiliary loss wants the experts to be used evenly.
enum class BalanceScope : uint8_t {
  kNone,
  kBatch,     // The whole optimizer batch.
  kSequence,  // Each sample with its prompt.
};

// Named after the recipe's keys.
struct BalanceConfig {
  BalanceScope moe_router_load_balancing_type = BalanceScope::kNone;
  std::optional<double> moe_aux_loss_coeff;  // A run fills it in from the model's config.
  double moe_router_bias_update_rate = 0;

  bool has_loss() const {
    return moe_router_load_balancing_type != BalanceScope::kNone && moe_aux_loss_coeff > 0;
  }
  // A loss over the whole batch needs the routers' choices before any backward pass.
  bool needs_own_pass() const {
    return has_loss() && moe_router_load_balancing_type == BalanceScope::kBatch;
  }

  SAMESTEP_RECIPE_KEYS(moe_aux_loss_coeff, moe_router_bias_update_rate)
};

// What the balance loss must know of the whole optimizer batch.
struct BalanceTerms {
  BalanceScope scope = BalanceScope::kNone;
  int64_t samples = 0;
  double weight = 0;               // Of the sum of the layers' losses, in the gradient.
  ExpertLoad router_choices = {};  // For kBatch: the routers' own choices.
};

inline auto fields(BalanceTerms& terms) {
  return std::tie(terms.scope, terms.samples, terms.weight, terms.router_choices);
}

}  // namespace samestep
