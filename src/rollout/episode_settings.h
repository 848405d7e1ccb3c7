#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "core/timer.h"
#include "rollout/request.h"

namespace samestep {

struct EpisodeSettings {
  int64_t samples_per_prompt = 1;
  int64_t max_new_tokens = 1;  // In each turn.
  SamplingFilter filter;
  StopRule stop;
  int64_t max_turns = 1;   // Of a dialogue.
  int64_t max_tokens = 0;  // Of an episode of several turns, with its prompt.
  int64_t vocab = 0;
};

// One row's group of episodes, from its admission until it is scored.
struct PendingGroup {
  Group group;  // To begin with, only its id and its row.
  RandomKey key;
  RandomKey environment_key;     // For the seed that its episodes share.
  std::string first_error = {};  // Of the environment.
  double begun_at = 0;           // These three are from seconds_now.
  double sampled_at = 0;
  double scored_at = 0;

  RandomKey key_of(int64_t sample, int64_t turn) const { return key.child(sample).child(turn); }
  void note_error(const std::string& error) {
    if (first_error.empty()) first_error = error;
  }
};

// Called as soon as some of a group's samples are known to have no score. It may throw.
using OnUnscored = std::function<void(const PendingGroup& pending, int64_t samples)>;

}  // namespace samestep
