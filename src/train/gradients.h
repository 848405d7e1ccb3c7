#pragma once

#include <span>
#include <vector>

#include "model/model.h"
#include "parallel/redistribution.h"
#include "train/config.h"

namespace samestep {

bool has_gradient(const Parameter& parameter, const OptimizerConfig& config);
// Whether a gradient that several ranks hold is reduced in every micro-batch, or once an update.
bool is_reduced_each_batch(const Parameter& parameter, const OptimizerConfig& config,
                           bool spans_stages);

// Allocates a model's gradient buffers, and reduces them to the ranks that own the masters.
//
// If only its owner holds a weight, the gradient accumulates in place. Other gradients pass through
// one shared buffer, and are reduced unit by unit in every micro-batch. With defer_grad_sync they
// accumulate locally, and are reduced once an update.
class Gradients {
 public:
  Gradients(Model& model, const OptimizerConfig& config, std::span<const Placement> held,
            std::span<const Placement> owned);

  // Flat. Undefined if the parameter is frozen.
  const Tensor& owned(ParameterId id) const { return owned_[id]; }
  int64_t bytes() const;

  // Every rank of the pipeline stage calls this, after the backward pass of one of Shard::units.
  void reduce_unit(size_t unit) const;
  // Every rank calls this, after the last micro-batch.
  void reduce_deferred() const;

 private:
  void stream(std::span<const ParameterId> ids);
  Transfer transfer_of(ParameterId id) const;

  Model& model_;
  std::vector<Tensor> owned_;
  std::vector<Move> moves_;
  std::vector<Tensor> buffers_;
  std::vector<std::vector<Transfer>> by_unit_;
  std::vector<std::vector<Transfer>> deferred_;  // In buckets.
};

}  // namespace samestep
