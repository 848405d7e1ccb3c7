#pragma once

#include <cstdint>

#include "moe/balance_config.h"
#include "moe/expert_load.h"
#include "moe/router.h"
#include "parallel/rank_group.h"

// Measures the experts' load, and computes the load-balancing loss. src/moe/README.md has the
// formulas. Throughout, `members` is [samples, rows], with a 1 where a sample reads a row: a shared
// prompt then counts once for each of its samples, and a row of no sample not at all. Layers that
// ran on another pipeline stage count as 0.
namespace samestep {

ExpertLoad load_of(const RoutingTrace& trace, const Tensor& members, int64_t experts);

// The auxiliary loss of one optimizer batch. Its gradient does not depend on the micro-batching.
class BalanceLoss {
 public:
  // The ranks of `context` each have some of the rows, and make every call together.
  BalanceLoss(const Backend& ops, const ExpertShape& shape, const BalanceTerms& terms,
              RankGroup context = {})
      : ops_(ops), shape_(shape), terms_(terms), context_(std::move(context)) {}

  // A micro-batch's part of BalanceTerms::router_choices.
  ExpertLoad router_choices(const RoutingTrace& trace, const Tensor& members) const;

  // Leaves the loss's gradient in the trace. Returns this micro-batch's part of the layers' mean.
  double differentiate(RoutingTrace& trace, const Tensor& members) const;

 private:
  Tensor choices(const Tensor& logits) const;
  Tensor coefficients(int64_t layer, const Tensor& logits, const Tensor& members) const;

  const Backend& ops_;
  const ExpertShape& shape_;
  const BalanceTerms& terms_;
  RankGroup context_;
};

}  // namespace samestep
