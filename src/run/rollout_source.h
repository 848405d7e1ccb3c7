#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "run/background_loop.h"
#include "run/deployment.h"
#include "run/group_buffer.h"
#include "run/rollout_manager.h"

namespace samestep {

// What became of the prompts on the way to a step.
struct StepResult {
  Metrics metrics;
  DataCursor cursor;
  std::vector<Dropped> dropped;
};

// Groups on their way from the samplers to the trainer. None is saved: a resumed run samples their
// prompts again.
class RolloutSource {
 public:
  RolloutSource(Deployment& ranks, RolloutManager& rollouts, const RunConfig& config);

  // Where the run stands. It comes first.
  void begin(int64_t step, const DataCursor& cursor);
  // Some or all of the groups that the step after the last refit lacks. None if the data ran out.
  std::vector<Group> take(const Heartbeat& heartbeat);
  // Once that step has all its groups.
  StepResult close_step(std::span<const Group> groups);
  // Publishes the weights of the step that has been trained. Returns its timings. What the
  // heartbeat throws is held back, as is the loss of a sampler, so that the step can be finished.
  Metrics refit(int64_t step, const Heartbeat& heartbeat);
  // With those weights, after the rollouts that are under way.
  Metrics validate(const Task& task, const Heartbeat& heartbeat);
  void abandon();

 private:
  bool is_concurrent() const;
  bool run_iteration(bool winding_down);
  void begin_admitted(bool winding_down);
  void report_progress(const Heartbeat& heartbeat);
  void wait_for(const BackgroundLoop::Condition& is_enough, const Heartbeat& heartbeat);
  template <class Use>
  auto with_buffer(const Use& use) {
    const std::scoped_lock lock(mutex_);
    return use(*buffer_);
  }

  Deployment& ranks_;
  RolloutManager& rollouts_;
  const RunConfig& config_;
  std::atomic<int64_t> version_ = 0;  // The step whose weights the samplers have.
  std::mutex mutex_;
  std::optional<GroupBuffer> buffer_;
  std::atomic<int64_t> finished_in_flight_ = 0;  // Samples.
  std::vector<int64_t> settled_;                 // Groups that the data plane may forget.
  double waited_seconds_ = 0;                    // In this step.
  std::exception_ptr lost_sampler_;              // During a refit.
  BackgroundLoop loop_;
};

}  // namespace samestep
