// The passes of one step at its longest, and what they compute and send.
#pragma once

#include "commands/plan/job.h"
#include "commands/plan/memory.h"
#include "parallel/messages.h"

namespace samestep {

constexpr double kFloatBytes = sizeof(float);

// `count` passes of one replica, by their mean size.
struct Passes {
  double count = 0;
  double rows = 0;
  double head_rows = 0;
  double keys = 0;  // That a row attends to.
};

struct StepPasses {
  StepPasses(const Job& job, const CachePlan& cache);

  double updates;
  Passes prefill;
  Passes decode;
  Passes logprobs;  // All that come before training.
  Passes training;
  double decode_keys = 0;  // Cached tokens that a decode pass reads. A prompt counts once.
};

// By purpose, as `cross_domain_bytes` names them.
using NamedMessages = std::map<std::string, Messages>;

// What a rank sends in all of these passes, in their forward direction or in both.
NamedMessages forward_messages(const Job& job, const RankState& rank, const Passes& passes);
NamedMessages training_messages(const Job& job, const RankState& rank, const StepPasses& step);
// To bring a rank's weights up to date once. It is counted on the side that receives.
Messages refit_messages(const Job& job, const RankState& rank, bool is_sampler);

// The bytes that all ranks send between domains in one step, under even routing.
Parts cross_domain_bytes(const Job& job, const ClusterState& state, const StepPasses& step);

}  // namespace samestep
