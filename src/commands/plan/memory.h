// A rank's memory through the phases of a run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "commands/plan/activations.h"
#include "commands/plan/holdings.h"
#include "commands/plan/job.h"

namespace samestep {

// A sampler's cache and its largest pass, as it would size them.
struct CachePlan {
  int64_t tokens = 0;
  int64_t kv_bytes = 0;
  int64_t state_bytes = 0;
  int64_t least_bytes = 0;  // With room for one sequence, below which it cannot go.
  PassSize pass;
};

struct PhaseMemory {
  std::string name;
  Parts parts;

  int64_t total() const;
};

struct RankMemory {
  std::vector<PhaseMemory> phases;
  int64_t least_bytes = 0;   // However short the samples are.
  int64_t needed_bytes = 0;  // The peak, less what a cache takes only because it is free.
  int64_t host_bytes = 0;    // Of what is offloaded.

  const PhaseMemory& peak() const;
};

struct ClusterMemory {
  std::vector<RankMemory> stages;     // The worst trainer rank of each. Colocated, it samples too.
  std::optional<RankMemory> sampler;  // The worst of those that only sample.
  CachePlan cache;

  const RankMemory& worst_trainer() const;
  const RankMemory& worst() const;
};

ClusterMemory predict_memory(const Job& job, const ClusterState& state, Spread spread);

}  // namespace samestep
