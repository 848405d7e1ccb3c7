#pragma once

#include <cstdint>
#include <span>

#include "run/group_buffer.h"

namespace samestep {

struct Usage;

// Rewards, lengths, timings and drops. `groups` are those taken from `slots`.
Metrics step_metrics(std::span<const Group> groups, std::span<const GroupBuffer::Slot> slots,
                     const RolloutConfig& config);

// How many steps old the samples are, when weights of this version train on them.
Metrics age_metrics(std::span<const Group> groups, int64_t version);

Metrics validation_metrics(std::span<const Group> groups);

// Derives performance/* from a step's token count and timings.
void add_throughput(Metrics& metrics, const RunConfig& config, int64_t ranks);

// Adds the largest memory of any rank, and the ranks' total traffic.
void add_usage(Metrics& metrics, std::span<const Usage> ranks);

}  // namespace samestep
