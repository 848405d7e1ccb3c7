#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/batch_layout.h"
#include "objectives/sample.h"

namespace samestep {

struct SampleRef {
  const Group* group = nullptr;
  Sample* sample = nullptr;
};

std::vector<SampleRef> all_samples(std::span<Group> groups);

// Samples whose rows share a forward pass. Those of one group stand together, and share its prompt.
using MicroBatch = std::vector<SampleRef>;

enum class Groups : uint8_t { kMayBeSplit, kWhole };

// Fills micro-batches of at most `max_tokens` rows, longest first. A group that is too large is
// split if it may be, and what is still too large stands alone. The result depends on the lengths
// alone.
std::vector<MicroBatch> pack_micro_batches(std::span<const SampleRef> samples, int64_t max_tokens,
                                           Groups groups = Groups::kMayBeSplit);

// The number of rows in the micro-batch's forward pass.
int64_t rows_of(const MicroBatch& samples);

// Packs for ranks that run in lockstep: a multiple of `multiple` micro-batches, as even as can be
// found, largest first. Some are empty if there are too few samples.
std::vector<MicroBatch> pack_evenly(std::span<const SampleRef> samples, int64_t max_tokens,
                                    int64_t multiple, Groups groups = Groups::kMayBeSplit);

// The batch's head rows predict the policy's tokens, sample by sample. For recurrent layers, each
// sample is a branch from its prompt.
ScoringBatch lay_out(const MicroBatch& samples);

// The sampler's routes for those rows, with -1 where it recorded none.
RouteRecord recorded_routes(const MicroBatch& samples, int64_t ids_per_token);

}  // namespace samestep
