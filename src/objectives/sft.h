#pragma once

#include <memory>

#include "objectives/objective.h"

namespace samestep {

// Supervised fine-tuning: the cross-entropy of the tokens in the samples' turns.
std::unique_ptr<Objective> make_sft();

}  // namespace samestep
