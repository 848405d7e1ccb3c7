#pragma once

#include <optional>
#include <span>

#include "model/domain_shares.h"

namespace samestep {

class Model;

// Layout::shard_weights, as in FSDP within a domain. A rank keeps its share of each weight. One of
// Shard::units at a time is whole, while the next is on its way.
class ShardedWeights {
 public:
  explicit ShardedWeights(const Model& model);

  // By parameter. Undefined for one that is not shared.
  std::span<const Tensor> shares() const { return shares_; }

  // `next`, if there is one, must be the unit of the next call.
  void use(const Model& model, size_t unit, std::optional<size_t> next);
  void release(const Model& model);

 private:
  std::function<ParameterValues()> start_gather(const Model& model, size_t unit) const;

  std::vector<Tensor> shares_;
  std::vector<ParameterId> whole_;
  std::function<ParameterValues()> next_;
};

}  // namespace samestep
