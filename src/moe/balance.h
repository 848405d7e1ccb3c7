#pragma once

#include <cstdint>

#include "core/types.h"
#include "moe/balance_config.h"
#include "moe/router.h"

// How evenly the routers spread tokens, and the two ways of pressing them to. docs/experts.md has
// the formulas. Throughout, `members` is [samples, rows], with a 1 where a sample reads a row: a
// shared prompt then counts once for each of its samples, and a row of no sample not at all.
namespace samestep {

// How many tokens each expert of each layer has taken.
class ExpertLoad {
 public:
  void add(const RoutingTrace& trace, const Tensor& members);
  ExpertLoad& operator+=(const ExpertLoad& other);

  // Nothing if no token was counted.
  Metrics metrics() const;
  // For each of a layer's experts, 1 if it took fewer tokens than the mean, and -1 if more.
  Tensor shortfall_signs(int64_t layer) const;

 private:
  Tensor counts_;  // [layers, experts], FP64.
};

// The auxiliary loss of one optimizer batch. However that is split, its gradient is the same.
class BalanceLoss {
 public:
  BalanceLoss(const Backend& ops, const Routing& routing, BalanceScope scope, int64_t samples)
      : ops_(ops), routing_(routing), scope_(scope), samples_(samples) {}

  // If so, every micro-batch must be counted before the first is differentiated.
  bool needs_counts() const { return scope_ == BalanceScope::kBatch; }
  void count(const RoutingTrace& trace, const Tensor& members);

  // Leaves in the trace the gradient of `weight` times the sum of the layers' losses. Returns this
  // micro-batch's part of their mean.
  double differentiate(RoutingTrace& trace, const Tensor& members, double weight) const;

 private:
  Tensor choices(const Tensor& logits) const;
  Tensor prices(int64_t layer, const Tensor& logits, const Tensor& members) const;

  const Backend& ops_;
  Routing routing_;
  BalanceScope scope_;
  int64_t samples_;
  Tensor counts_;  // [layers, experts], FP64.
};

}  // namespace samestep
