#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "rollout/environment.h"
#include "rollout/episode_settings.h"

namespace samestep {

// Runs multi-turn episodes. Each moves on as soon as the environment answers it, and a failure
// leaves only that episode unscored.
class MultiTurnEpisodes {
 public:
  MultiTurnEpisodes(Generator& sampler, Environment& environment, const EpisodeSettings& settings,
                    const OnUnscored& on_unscored)
      : sampler_(sampler),
        environment_(environment),
        settings_(settings),
        on_unscored_(on_unscored) {}

  // Its requests have the odd ids.
  static bool owns(const Completion& completion) { return completion.request_id % 2 == 1; }

  void begin(PendingGroup pending);
  int64_t groups() const { return std::ssize(groups_); }
  int64_t unfinished() const { return std::ssize(in_flight_); }

  void accept(Completion completion);
  // Returns the groups whose last episode has ended.
  std::vector<PendingGroup> poll(double wait_seconds);
  void abandon_all();

 private:
  enum class Phase : uint8_t { kOpening, kSampling, kStepping, kFinishing };

  struct Episode {
    int64_t group;
    int64_t sample;
    Phase phase = Phase::kOpening;
    Tokens prompt = {};  // Of the turn to come.
    std::vector<std::string> stop_strings = {};
    double reward = 0;
  };

  // The first prompts of a group wait briefly for each other, so that equal ones are computed once.
  struct Openings {
    Stopwatch age;
    std::vector<int64_t> episode_ids;
  };

  struct OpenGroup {
    PendingGroup pending;
    int64_t unfinished;
  };

  struct OpenRequest {
    std::vector<int64_t> episode_ids;  // Of each of its samples.
    size_t answered = 0;
  };

  PendingGroup& pending_of(const Episode& episode) { return groups_.at(episode.group).pending; }
  Sample& transcript(const Episode& episode) {
    return pending_of(episode).group.samples[episode.sample];
  }
  void observe(Episode& episode, Observation observation);
  void accept_trajectory(Episode& episode, const Trajectory& trajectory);
  void check_ids(std::span<const Token> ids) const;
  void open(const std::vector<int64_t>& episode_ids);
  void request_turn(std::vector<int64_t> episode_ids);
  void end(int64_t episode_id, std::optional<double> score);
  template <class Answer, class Act>
  void handle(Answer& answer, const Act& act);

  Generator& sampler_;
  Environment& environment_;
  const EpisodeSettings& settings_;
  const OnUnscored& on_unscored_;
  std::map<int64_t, OpenGroup> groups_;      // By id.
  std::map<int64_t, Episode> in_flight_;     // By episode id.
  std::map<int64_t, Openings> openings_;     // By group.
  std::map<int64_t, OpenRequest> requests_;  // By id.
  std::vector<PendingGroup> ended_;
  int64_t next_request_ = 1;
};

}  // namespace samestep
