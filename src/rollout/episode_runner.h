#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "rollout/multi_turn_episodes.h"
#include "rollout/task.h"

namespace samestep {

class Service;

// Runs groups of episodes, which may begin at any time and end in any order. A single-turn group is
// scored as soon as its samples are complete. The service, if any, is answered meanwhile.
//
// Runners share the sampler and the environments, so only one at a time may have groups in flight.
class EpisodeRunner {
 public:
  EpisodeRunner(Generator& sampler, Service* service, const Task& task, EpisodeSettings settings,
                OnUnscored on_unscored = {});
  EpisodeRunner(const EpisodeRunner&) = delete;
  EpisodeRunner& operator=(const EpisodeRunner&) = delete;

  // The group's id must differ from those in flight.
  void begin(PendingGroup pending);
  // Does a little work, or waits briefly. Returns the groups that have been scored.
  std::vector<PendingGroup> advance();
  // Drops all work. Call it after any other method has thrown.
  void abandon_all();

  // Runs these groups to the end, and returns them in the order of their ids.
  std::vector<PendingGroup> run_all(std::vector<PendingGroup> pending_groups,
                                    const Heartbeat& heartbeat);

  int64_t groups_in_flight() const;
  // Counts only samples of the groups in flight.
  int64_t finished_samples() const;

 private:
  struct OneTurn {
    PendingGroup pending;
    int64_t unsampled = 0;
  };

  int64_t unfinished_multi_turn() const { return multi_turn_ ? multi_turn_->unfinished() : 0; }
  bool sample();
  void accept(Completion completion);
  std::vector<PendingGroup> poll(bool may_wait);
  PendingGroup record(const GroupScores& result);

  Generator& sampler_;
  Service* service_;
  const Task& task_;
  const EpisodeSettings settings_;
  const OnUnscored on_unscored_;
  std::optional<MultiTurnEpisodes> multi_turn_;
  std::map<int64_t, OneTurn> one_turn_;  // By scoring job id.
  int64_t unsampled_ = 0;                // Unfinished samples of those groups.
  int64_t awaited_scores_ = 0;
  Stopwatch since_poll_;
};

}  // namespace samestep
