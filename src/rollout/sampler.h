#pragma once

#include <vector>

#include "model/model.h"
#include "rollout/decoder.h"
#include "rollout/scheduler.h"

namespace samestep {

// Runs the scheduler's plans on a model. A sample depends on its request and the weights alone.
// Tensor ranks are given the same requests, and make the same plans.
class Sampler final : public Generator {
 public:
  Sampler(const Model& model, const SamplerLimits& limits, const SamplerOptions& options = {});

  // Names the weights from now on, in place of the model's own count. It must change with them.
  void set_version(int64_t version) { version_ = version; }

  void submit(Request request) override;
  bool idle() const override { return scheduler_.idle(); }
  // One forward pass, even when idle: other ranks' tokens may need this one's experts.
  std::vector<Completion> step() override;
  void cancel(int64_t request_id) override { scheduler_.cancel(request_id); }
  void abandon_all() override { scheduler_.abandon_all(); }

  // Gives the cache's memory back until the next step, on a device that has memory of its own.
  void release_cache();
  const SchedulerCounts& counts() const { return scheduler_.counts(); }

 private:
  void reclaim_cache();
  Sampled run(const Work& work);

  const Model& model_;
  std::function<void()> before_step_;
  int64_t max_prompt_tokens_;
  Scheduler scheduler_;
  Decoder decoder_;
  Cache cache_;
  bool holds_cache_ = true;
  std::optional<int64_t> version_;
};

}  // namespace samestep
