// What a rank keeps of the parameters, and the buffers that they pass through.
#pragma once

#include <cstdint>
#include <vector>

#include "commands/plan/job.h"
#include "model/shard.h"

namespace samestep {

// One parameter on one rank, in values.
struct ParameterShare {
  int64_t held = 0;
  int64_t owned = 0;    // Of the master, as share_out would give the last of its holders.
  int64_t holders = 1;  // The ranks that hold the same values: the most, over its boxes.

  int64_t leaving() const { return held - owned; }
  int64_t arriving() const { return owned * (holders - 1); }
};

// Replicas repeat each other, so this takes no longer for more of them.
struct RankState {
  RankState(const Architecture& model, const Place& place);

  Place place;
  Shard shard;
  std::vector<ParameterShare> parameters;
};

// Of the worst rank of the sampler, and of each of the trainer's pipeline stages.
struct ClusterState {
  explicit ClusterState(const Job& job);

  RankState sampler;
  std::vector<RankState> stages;
};

// All of these return bytes. Sampling weights may be quantised.
int64_t training_weight_bytes(const Job& job, const RankState& trainer);
int64_t sampling_weight_bytes(const Job& job, const RankState& sampler);
int64_t master_bytes(const Job& job, const RankState& trainer);
int64_t moment_bytes(const Job& job, const RankState& trainer);
// Includes the buffers for gradients that other ranks own.
int64_t gradient_bytes(const Job& job, const RankState& trainer);

// Whether the gradient goes to its owners in every micro-batch, rather than once an update.
bool is_streamed(const Job& job, const RankState& trainer, ParameterId id);
bool has_gradient(const Job& job, ParameterId id);

// The messages that take one of Shard::units' gradients to their owners.
int64_t reduce_unit_bytes(const Job& job, const RankState& trainer, size_t unit);
// The most that an update's messages take at once. This rank may have either role, or both.
int64_t refit_buffer_bytes(const Job& job, const RankState& trainer, const RankState& sampler,
                           bool trains, bool samples);
// Beyond what the rank holds once it has loaded.
int64_t load_buffer_bytes(const Job& job, const RankState& rank);

struct SaveBuffers {
  int64_t messages;
  int64_t outside_pool;  // On the host.
};
SaveBuffers save_buffer_bytes(const Job& job, const RankState& trainer);

// All its files.
int64_t checkpoint_bytes(const Job& job);

}  // namespace samestep
