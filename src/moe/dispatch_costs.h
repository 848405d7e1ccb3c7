#pragma once

#include <cstdint>

#include "moe/dispatch_config.h"
#include "ops/costs.h"
#include "parallel/messages.h"

// What the dispatchers allocate and send, for `samestep plan`.
namespace samestep {

// How a router spreads tokens over the ranks of an expert group.
enum class Spread : uint8_t {
  kEven,
  kSkewed,  // In every layer, every token takes as many of this rank's experts as it can.
};

// One layer of experts in one pass.
struct ExpertLayerLoad {
  ExpertShape whole;
  ExpertShape held;  // By this rank.
  Layout layout;
  double rows;
  Spread spread;

  double own_rows() const { return rows / layout.token_parts(); }
};

// The memory to run this rank's experts, and to dispatch tokens and combine outputs if it must.
Cost experts_cost(const OpCosts& ops, const DispatchConfig& config, const ExpertLayerLoad& load);

// What a rank sends in one layer for a batch of so many rows, there and back, under even routing.
Messages dispatch_messages(const DispatchConfig& config, const ExpertShape& shape,
                           const Layout& layout, double rows, double value_bytes);

}  // namespace samestep
