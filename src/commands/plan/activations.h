// Adds up what the layers and the head say that they allocate in one pass.
#pragma once

#include <cstdint>
#include <vector>

#include "commands/plan/job.h"
#include "commands/plan/shares.h"

namespace samestep {

// In bytes, at the moment when a pass has most.
struct Working {
  int64_t activations = 0;
  int64_t logits = 0;
  int64_t messages = 0;

  int64_t total() const { return activations + logits + messages; }
};

// Of each of the rank's blocks, where its replica has so many rows.
std::vector<Cost> block_costs(const Job& job, const RankState& rank, int64_t rows, Spread spread);

// Without gradients. The logits of `logit_rows` exist at once.
Working forward_pass(const Job& job, const RankState& rank, const PassSize& whole,
                     int64_t logit_rows, Spread spread);
// Forward and backward, with the micro-batches that a pipeline stage has in flight.
Working training_pass(const Job& job, const RankState& rank, const PassSize& whole, Spread spread);

int64_t decode_graph_bytes(const Job& job, const RankState& rank);

}  // namespace samestep
