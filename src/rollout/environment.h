#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/types.h"
#include "kernels/arguments.h"
#include "objectives/sample.h"

// What the edge supplies for episodes of several turns. In a dialogue, the engine takes turns with
// it, and hears observations. As an agent it plays the whole episode itself, through the service,
// and hands in a trajectory.
namespace samestep {

struct EpisodeStart {
  int64_t ticket = 0;  // Never used again.
  int64_t group = 0;   // The ticket of its group's first episode.
  int64_t row = 0;
  int64_t seed = 0;  // The same for a group's episodes.
  SamplingFilter filter;
  int64_t max_new_tokens = 0;
};

// In this and a Trajectory, an error leaves the episode unscored.
struct Observation {
  int64_t ticket = 0;
  Tokens tokens = {};  // The whole first prompt, and after that only what is new.
  double reward = 0;   // An episode's add up.
  bool done = false;
  std::string error = {};
  std::vector<std::string> stop_strings = {};       // Those of the first hold for the episode.
  std::vector<FunctionScore> function_scores = {};  // In the last, if functions gave the reward.
};

struct AgentTurn {
  Tokens prompt;  // It begins with all earlier turns' prompts and tokens.
  Tokens tokens;
  std::vector<float> logprobs;
  bool invalid_tool_call = false;
  bool malformed_thinking = false;
};

struct Trajectory {
  int64_t ticket = 0;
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

// Only `poll` may wait. It answers each call of begin, step and finish once, in bounded time.
class Environment {
 public:
  virtual ~Environment() = default;
  // If not, the row has one turn, which an Environment scores.
  virtual bool is_multi_turn(int64_t row) const = 0;

  virtual void begin(const EpisodeStart& start) = 0;
  // Gives a dialogue the policy's turn.
  virtual void step(int64_t ticket, std::span<const Token> turn) = 0;
  // A limit has ended a dialogue. The answer may hold a last reward.
  virtual void finish(int64_t ticket) = 0;
  // The engine has given the episode up. It may have ended already.
  virtual void abandon(int64_t ticket) = 0;
  virtual void abandon_all() = 0;
  virtual EnvironmentEvents poll(double wait_seconds) = 0;
};

}  // namespace samestep
