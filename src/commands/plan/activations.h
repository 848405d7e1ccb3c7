// The tensors that a pass makes. Each figure here is a list of what an op in src/ops/ or a
// dispatcher in src/moe/ allocates, and has to change when that does.
#pragma once

#include <cstdint>

#include "commands/plan/job.h"
#include "commands/plan/shares.h"

namespace samestep {

// How a router spreads tokens over the ranks of an expert group.
enum class Spread : uint8_t {
  kEven,
  kSkewed,  // In every layer, every token takes as many of this rank's experts as it can.
};

// In bytes, at the moment when a pass has most.
struct Working {
  int64_t activations = 0;
  int64_t logits = 0;
  int64_t messages = 0;

  int64_t total() const { return activations + logits + messages; }
};

// Without gradients. The logits of `logit_rows` exist at once.
Working forward_pass(const Job& job, const RankState& rank, const PassSize& size,
                     int64_t logit_rows, Spread spread);
// Forward and backward, with the micro-batches that a pipeline stage has in flight.
Working training_pass(const Job& job, const RankState& rank, const PassSize& size, Spread spread);

// What HybridEP allocates once.
int64_t dispatcher_bytes(const Job& job, const Layout& layout);

// The chance that a token takes any expert of one of so many equal groups, under even routing.
double chance_of_visit(const ExpertShape& shape, int64_t groups);

}  // namespace samestep
