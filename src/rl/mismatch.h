#pragma once

#include <optional>
#include <span>

#include "core/types.h"
#include "rl/sample.h"

namespace samestep {

// Compares the sampler's logprobs with the trainer's old ones, in the samples that have both.
// Masks each sample whose mean of exp|sampler - old| is above the threshold. Reports that error
// before and after masking, and train/max_logprob_gap, which no mask narrows.
Metrics mask_mismatched_sequences(std::span<Group> groups, std::optional<double> threshold);

}  // namespace samestep
