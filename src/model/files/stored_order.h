#pragma once

#include "model/parameter_table.h"
#include "ops/weight.h"

// Between the engine's order of a stack's values and a checkpoint's. Both take [matrices, m, n].
namespace samestep {

inline Tensor to_stored_order(const StoredTensor& part, Tensor stack) {
  if (part.is_interleaved) stack = stack.unflatten(1, {2, -1}).transpose(1, 2).flatten(1, 2);
  return (part.is_transposed ? stack.mT() : stack).contiguous();
}

inline Tensor from_stored_order(const StoredTensor& part, Tensor stack) {
  if (part.is_transposed) stack = stack.mT();
  return part.is_interleaved ? stack.unflatten(1, {-1, 2}).transpose(1, 2).flatten(1, 2) : stack;
}

}  // namespace samestep
