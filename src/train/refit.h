#pragma once

#include <span>

#include "model/model.h"
#include "parallel/redistribution.h"

namespace samestep {

// Copies the masters into a model's weights, between any two layouts, on the same ranks or others.
class Refit {
 public:
  // By parameter, what each of the ranks owns of the masters, and holds of the model.
  Refit(const RankGroup& ranks, const ParameterTable& table, Precision precision,
        std::span<const Placement> owned, std::span<const Placement> held)
      : table_(table), precision_(precision), redistribution_(ranks, owned, held) {}

  // Every rank calls it. `states` is empty without masters, and `target` null without the model.
  void run(std::span<const AdamWState> states, Model* target) const;

 private:
  const ParameterTable& table_;
  Precision precision_;
  Redistribution redistribution_;
};

}  // namespace samestep
