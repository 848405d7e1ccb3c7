#pragma once

#include <vector>

#include "model/model.h"
#include "rollout/scheduler.h"

namespace samestep {

// Runs the scheduler's plans on a model. A sample depends on its request and the weights alone.
class Sampler {
 public:
  Sampler(const Model& model, const SamplerLimits& limits, bool record_routes = false);

  void submit(Request request);
  bool idle() const { return scheduler_.idle(); }
  // One forward pass. Returns the samples that it finished. If it throws, every request is dropped.
  std::vector<Completion> step();
  void abandon_all() { scheduler_.abandon_all(); }

  const SchedulerCounts& counts() const { return scheduler_.counts(); }

 private:
  const Model& model_;
  int64_t max_prompt_tokens_;
  Scheduler scheduler_;
  Cache cache_;
};

}  // namespace samestep
