#pragma once

#include <memory>

#include "core/recipe_keys.h"
#include "objectives/objective.h"

namespace samestep {

struct DpoConfig {
  double reference_policy_kl_penalty = 0.05;  // The paper's beta.
  double preference_loss_weight = 1;
  double sft_loss_weight = 0;
  bool preference_average_log_probs = false;
  bool sft_average_log_probs = false;

  SAMESTEP_RECIPE_KEYS(reference_policy_kl_penalty, preference_loss_weight, sft_loss_weight,
                       preference_average_log_probs, sft_average_log_probs)
};

// Direct preference optimisation, on groups of a chosen sample and then a rejected one.
std::unique_ptr<Objective> make_dpo(const DpoConfig& config);

}  // namespace samestep
