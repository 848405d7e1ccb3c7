#pragma once

#include <cstdint>

#include "moe/dispatch_config.h"
#include "ops/costs.h"
#include "parallel/layout.h"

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

  // Tensor ranks that do not split the experts split the tokens.
  double own_rows() const { return rows * layout.expert_tensor / layout.tensor; }
};

// The memory to dispatch tokens, run this rank's experts and combine their outputs.
Cost dispatch_cost(const OpCosts& ops, DispatcherKind kind, const ExpertLayerLoad& load);

// What the dispatcher allocates once.
int64_t dispatcher_bytes(const DispatchConfig& config, const ExpertShape& shape,
                         const Layout& layout);

// The bytes that cross between domains for one token in one layer, under even routing. `there` and
// `back` are the bytes of a value each way.
double cross_domain_bytes_per_token(DispatcherKind kind, const ExpertShape& shape,
                                    const Layout& layout, double there, double back);

}  // namespace samestep
