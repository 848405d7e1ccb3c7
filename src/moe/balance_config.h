#pragma once

#include <cstdint>
#include <optional>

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
};

}  // namespace samestep
