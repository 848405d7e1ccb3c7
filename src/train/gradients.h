#pragma once

#include <span>
#include <vector>

#include "model/model.h"
#include "parallel/redistribution.h"
#include "train/config.h"

namespace samestep {

bool has_gradient(const Parameter& parameter, const OptimizerConfig& config);
// For a gradient that several ranks hold: whether it goes to its owners in every micro-batch, or
// else once an update.
bool is_reduced_each_batch(const Parameter& parameter, const OptimizerConfig& config,
                           bool spans_stages);

// Gives a model's weights their gradient buffers, and brings what backward leaves in them to the
// ranks that own the masters.
//
// A weight that only its owner holds accumulates in place. The others pass through one buffer that
// all units share, and go to their owners unit by unit in every micro-batch. With defer_grad_sync
// they accumulate where they are, and go once.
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
