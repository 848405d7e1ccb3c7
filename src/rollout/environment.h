#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/types.h"
#include "kernels/arguments.h"
#include "objectives/sample.h"

// Multi-turn environments. In a dialogue, the engine samples each turn and gets an observation. An
// agent instead runs the episode itself, through the Service, and returns a trajectory.
namespace samestep {

struct EpisodeStart {
  int64_t episode_id = 0;  // Never reused.
  int64_t group = 0;       // The id of its group's first episode.
  int64_t row = 0;
  int64_t seed = 0;  // The same for a group's episodes.
  SamplingFilter filter;
  int64_t max_new_tokens = 0;
};

// An error, here or in a Trajectory, leaves the episode unscored.
struct Observation {
  int64_t episode_id = 0;
  Tokens tokens = {};  // The whole first prompt, and after that only what is new.
  double reward = 0;   // The episode's score is the sum of these.
  bool done = false;
  std::string error = {};
  std::vector<std::string> stop_strings = {};       // Read only from the first observation.
  std::vector<FunctionScore> function_scores = {};  // Only in the last observation.
  Notes notes = {};                                 // Likewise, even with an error.
};

struct AgentTurn {
  Tokens prompt;  // It begins with all earlier turns' prompts and tokens.
  Tokens tokens;
  std::vector<float> logprobs;
  bool invalid_tool_call = false;
  bool malformed_thinking = false;
};

struct Trajectory {
  int64_t episode_id = 0;
  std::vector<AgentTurn> turns = {};
  double reward = 0;
  bool masked = false;
  bool truncated = false;
  std::string error = {};
};

struct EnvironmentEvents {
  std::vector<Observation> observations;
  std::vector<Trajectory> trajectories;
};

// Only `poll` may block. It returns one event for each begin, step and finish, in bounded time.
class Environment {
 public:
  virtual ~Environment() = default;
  // If not, the row has one turn, which the Scorer scores.
  virtual bool is_multi_turn(int64_t row) const = 0;

  virtual void begin(const EpisodeStart& start) = 0;
  // Gives a dialogue the policy's turn.
  virtual void step(int64_t episode_id, std::span<const Token> turn) = 0;
  // A limit has ended a dialogue. The answer may hold a last reward.
  virtual void finish(int64_t episode_id) = 0;
  // The engine no longer wants the episode, which may have ended already.
  virtual void abandon(int64_t episode_id) = 0;
  virtual void abandon_all() = 0;
  virtual EnvironmentEvents poll(double wait_seconds) = 0;
};

}  // namespace samestep
