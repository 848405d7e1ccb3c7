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
#include "run/sample_source.h"

namespace samestep {

// Samples and scores groups from the prompts, in the background if the recipe allows. Groups that
// wait here are not saved: a resumed run samples their prompts again.
class RolloutSource final : public SampleSource {
 public:
  RolloutSource(Deployment& ranks, const ModelFolder& folder, const RunConfig& config,
                const Edge& edge);

  const DataOrder& order() const override { return rollouts_.order(); }
  int64_t steps_left(const DataCursor& cursor) const override {
    return rollouts_.steps_left(cursor);
  }

  void begin(int64_t step, const DataCursor& cursor) override;
  std::vector<Group> take(const Heartbeat& heartbeat) override;
  StepResult close_step(std::span<const Group> groups) override;
  Metrics refit(int64_t step, const Heartbeat& heartbeat) override;
  // It waits for the rollouts that are under way.
  Metrics validate(const Task& task, const Heartbeat& heartbeat) override;
  void abandon() override;

 private:
  bool is_concurrent() const;
  std::optional<std::string> warn_of_equal_rewards(std::span<const Group> groups);
  double gap_of(Group group, const Heartbeat& heartbeat);
  bool run_iteration(bool winding_down);
  void report_progress(const Heartbeat& heartbeat);
  void wait_for(const BackgroundLoop::Condition& is_enough, const Heartbeat& heartbeat);
  template <class Use>
  auto with_buffer(const Use& use) {
    const std::scoped_lock lock(mutex_);
    return use(*buffer_);
  }

  Deployment& ranks_;
  RolloutManager rollouts_;
  const RunConfig& config_;
  Observer& observer_;
  std::atomic<int64_t> version_ = 0;  // The step whose weights the samplers have.
  std::mutex mutex_;
  std::optional<GroupBuffer> buffer_;
  std::atomic<int64_t> finished_in_flight_ = 0;  // Samples.
  std::vector<int64_t> settled_;                 // Groups that the data plane may forget.
  double waited_seconds_ = 0;                    // In this step.
  std::exception_ptr lost_sampler_;              // Set if a sampler was lost in a refit.
  int64_t equal_steps_ = 0;                      // In which no group's rewards differed.
  int64_t next_warning_ = 1;
  BackgroundLoop loop_;
};

}  // namespace samestep
