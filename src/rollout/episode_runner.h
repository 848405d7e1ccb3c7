#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "rollout/multi_turn_episodes.h"
#include "rollout/task.h"

namespace samestep {

class Service;

// Plays groups of episodes, which may begin at any time and end in any order. A group of one turn
// is scored as soon as it is whole. The service, if there is one, is answered all the while.
//
// Players share the sampler and the environments, so only one may have groups in play.
class EpisodeRunner {
 public:
  EpisodeRunner(Generator& sampler, Service* service, const Task& task, EpisodeSettings settings,
                OnUnscored on_unscored = {});
  EpisodeRunner(const EpisodeRunner&) = delete;
  EpisodeRunner& operator=(const EpisodeRunner&) = delete;

  // No other group in play may have its id.
  void begin(PendingGroup pending);
  // Does a little work, or waits briefly. Returns the groups that have been scored.
  std::vector<PendingGroup> advance();
  // It must follow any call that throws, and any other change of plan.
  void abandon_all();

  // Plays these groups to the end, and returns them in the order of their ids.
  std::vector<PendingGroup> run_all(std::vector<PendingGroup> pending_groups,
                                    const Heartbeat& heartbeat);

  int64_t groups_in_flight() const;
  // Of those groups.
  int64_t finished_samples() const;

 private:
  struct OneTurn {
    PendingGroup pending;
    int64_t unsampled = 0;
  };

  int64_t unfinished_multi_turn() const { return multi_turn_ ? multi_turn_->unfinished() : 0; }
  bool sample();
  void accept(Completion completion);
  std::vector<PendingGroup> listen(bool may_wait);
  PendingGroup record(const GroupScores& verdict);

  Generator& sampler_;
  Service* service_;
  const Task& task_;
  const EpisodeSettings settings_;
  const OnUnscored on_unscored_;
  std::optional<MultiTurnEpisodes> multi_turn_;
  std::map<int64_t, OneTurn> one_turn_;  // By ticket.
  int64_t unsampled_ = 0;                // Of their samples.
  int64_t awaited_verdicts_ = 0;
  Stopwatch since_listening_;
};

// Fills in the samples of groups that have only their prompts.
void sample_groups(Generator& sampler, std::vector<Group>& groups, const EpisodeSettings& settings,
                   RandomKey key, const Heartbeat& heartbeat);

}  // namespace samestep
