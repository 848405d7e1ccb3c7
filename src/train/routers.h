#pragma once

#include <optional>
#include <span>

#include "model/model.h"
#include "moe/balance.h"
#include "train/config.h"
#include "train/packing.h"

// The routers' part in a training pass. For a model without experts all of this does nothing.
namespace samestep {

// The trace that a micro-batch's forward pass starts from.
RoutingTrace new_trace(const Model& model, const MicroBatch& samples,
                       const ScoringOptions& options);

struct RouterTotals {
  ExpertLoad load;
  std::optional<double> balance_loss;  // The layers' mean, without its coefficient.
};

// Follows the micro-batches of one optimizer batch. Only samples that count in the loss count here.
class RouterLedger {
 public:
  // Runs a forward pass of its own over the samples, if the balance loss needs their counts first.
  RouterLedger(const Model& model, std::span<const SampleRef> samples, const TrainerConfig& config,
               const Heartbeat& heartbeat);

  // If so, every sample that counts has a gradient, whatever its advantage.
  bool has_loss() const { return loss_.has_value(); }
  // Between a micro-batch's forward pass and its backward pass.
  void enter(RoutingTrace& trace, const MicroBatch& samples, const Batch& batch);

  const RouterTotals& totals() const { return totals_; }

 private:
  std::optional<BalanceLoss> loss_;
  double weight_ = 0;
  RouterTotals totals_;
};

}  // namespace samestep
