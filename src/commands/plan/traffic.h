#pragma once

#include "commands/plan/job.h"
#include "commands/plan/memory.h"

namespace samestep {

// The bytes that all ranks send between domains in one step, at the longest lengths and under even
// routing. A domain is a host, or what HybridEP is told if that is larger.
Parts cross_domain_bytes(const Job& job, const ClusterState& state);

}  // namespace samestep
