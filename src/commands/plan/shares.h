// What a rank keeps of the parameters, and the buffers that they pass through.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "commands/plan/job.h"
#include "model/shard.h"

namespace samestep {

// One parameter on one rank, in values.
struct ParameterShare {
  int64_t held = 0;
  int64_t share = 0;    // Of its domain's.
  int64_t owned = 0;    // Of the master, as share_out would give the last of its holders.
  int64_t sharers = 1;  // The ranks of its domain that have the same slice.
  int64_t holders = 1;  // The ranks that hold the same values: the most, over its boxes.

  bool is_shared() const { return sharers > 1; }
  bool leaves_domain() const { return holders > sharers; }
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

bool has_gradient(const Job& job, ParameterId id);
// Of a value of its weight, on the wire and in an export.
int64_t value_bytes(const Job& job, ParameterId id);

// The most that the gradients of any of Shard::units take on their way to their owners.
int64_t reduce_unit_bytes(const Job& job, const RankState& trainer);
// The most that sharded weights take beyond their shares: one unit whole, and the next arriving.
int64_t gather_unit_bytes(const Job& job, const RankState& trainer);
// What NCCL keeps for the groups of a rank that has these places.
int64_t communicator_bytes(const Job& job, std::span<const Place> places);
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
