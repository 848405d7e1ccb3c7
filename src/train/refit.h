#pragma once

#include <functional>
#include <span>

#include "model/model.h"
#include "parallel/redistribution.h"

namespace samestep {

// Copies the masters into a model's weights, between any two layouts, on the same ranks or others.
// Each value enters a domain once, and is gathered there.
class Refit {
 public:
  // By parameter, what each of the ranks owns of the masters, and its shares of the model.
  Refit(const RankGroup& ranks, const ParameterTable& table, Precision precision,
        std::span<const Placement> owned, std::span<const Placement> shares)
      : table_(table), precision_(precision), redistribution_(ranks, owned, shares) {}

  // Gives what the rank owns of a master: undefined if that is nothing, or is in the target
  // already.
  using Source = std::function<Tensor(ParameterId)>;

  // Every rank calls it. `target` is null on those without the model.
  void run(const Source& source, at::Device device, Model* target) const;

 private:
  const ParameterTable& table_;
  Precision precision_;
  Redistribution redistribution_;
};

}  // namespace samestep
