#pragma once

#include <cstdint>
#include <functional>

#include "parallel/rank_group.h"

namespace samestep {

// One stage's work on a series of micro-batches. The first stage gets no input and the last no
// gradient. The first's input gradient and the last's output are discarded.
struct StageWork {
  Counts sizes;  // Of each micro-batch's inputs and outputs, which are flat.
  std::function<Tensor(int64_t batch, const Tensor& input)> forward;
  std::function<Tensor(int64_t batch, const Tensor& gradient)> backward = {};  // May be empty.
  at::Device device = at::kCPU;
};

// The micro-batches whose activations a stage keeps, besides the one that it is running.
inline int64_t batches_awaiting_backward(int64_t later_stages) { return 2 * later_stages; }

// In each tick a stage runs one forward pass and one backward pass, then all stages exchange at
// once, so no order of messages can deadlock. Stages idle as long as under 1F1B. The first holds
// the activations of 2 * stages - 1 micro-batches, and the last those of one.
void run_pipeline(const RankGroup& stages, const StageWork& work);

}  // namespace samestep
