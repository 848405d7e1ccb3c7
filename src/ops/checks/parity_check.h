#pragma once

#include <string>

#include "ops/checks/self_check.h"

namespace samestep {

// Checks the parity contract for one op: that a row has the same bits in batches of several sizes,
// and in decode and prefill as in training. Returns a line for each case that differs, or nothing.
// Ops that are outside the contract have no cases.
std::string compare_batches(const Backend& backend, CheckedOp op, const CheckSizes& sizes);

}  // namespace samestep
