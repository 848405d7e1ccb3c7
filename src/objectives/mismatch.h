#pragma once

#include <optional>
#include <span>

#include "core/types.h"
#include "objectives/sample.h"
#include "objectives/summary.h"

namespace samestep {

// Compares the sampler's logprobs with the trainer's old ones, in the samples that have both.
class MismatchCheck {
 public:
  explicit MismatchCheck(std::optional<double> threshold) : threshold_(threshold) {}

  // Masks each sample whose mean of exp|sampler - old| is above the threshold.
  void judge(std::span<Group> groups);
  // That error before and after masking, and train/max_logprob_gap, which ignores masks.
  Metrics metrics() const;

 private:
  std::optional<double> threshold_;
  Summary gaps_;
  Summary before_;
  Summary after_;
  Summary masked_correct_;
};

}  // namespace samestep
