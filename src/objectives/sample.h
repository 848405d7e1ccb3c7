#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "core/types.h"

namespace samestep {

enum class Finish : uint8_t { kStop, kLength };

constexpr int64_t kUnknownVersion = -1;

// A stretch of Sample::tokens that the policy wrote. What lies between turns is the environment's.
struct Turn {
  int64_t begin = 0;
  int64_t end = 0;
  // The number of steps that the weights which sampled its first token had been trained for.
  int64_t weight_version = 0;
  bool invalid_tool_call = false;  // The environment sets these two flags.
  bool malformed_thinking = false;
};

// What one reward function gave a sample, before its weight.
struct FunctionScore {
  std::string name;
  double value = 0;
  double weight = 1;
};

struct Measurement {
  std::string name;
  double value = 0;
};

// What an environment has to say about a sample, for the logs alone.
struct Notes {
  std::vector<Measurement> measurements;  // Their means over a step become metrics.
  std::string extras;                     // The engine only carries it.
};

// A teacher's k likeliest tokens at each of some positions, with their logprobs.
struct TopTokens {
  Tokens ids;
  std::vector<float> logprobs;
};

// One continuation of a prompt. The float vectors hold one entry for each token of `turns`. It has
// no token at all if its environment failed before the first turn.
struct Sample {
  Tokens tokens;
  std::vector<Turn> turns;
  Finish finish = Finish::kStop;
  std::vector<float> sampler_logprobs;
  RouteRecord routes;  // For router replay: of every token but the last, which nothing reads.

  std::optional<double> score;  // From the environment; empty if that failed.
  double reward = 0;            // The score after scaling and shaping.
  bool masked = false;          // Left out of the loss, yet part of its group's statistics.

  std::vector<float> old_logprobs;        // The trainer's, before the rollout's first update.
  std::vector<float> reference_logprobs;  // The frozen model's, without top-k or top-p.
  std::vector<float> advantages;

  int64_t index = 0;  // In its group. Set only by the data plane, for its keys.
  std::vector<FunctionScore> function_scores = {};  // Of those that make up `score`, if any do.
  std::optional<double> reference_total = {};       // Stands in for reference_logprobs, in DPO.
  std::vector<float> teacher_logprobs = {};
  TopTokens teacher_top = {};
  Notes notes = {};

  // A token, its three logprobs and its advantage.
  static constexpr int64_t kBytesPerToken = sizeof(Token) + 4 * sizeof(float);

  int64_t policy_tokens() const {
    int64_t count = 0;
    for (const Turn& turn : turns) count += turn.end - turn.begin;
    return count;
  }
  bool counts_in_loss() const { return score.has_value() && !masked; }
};

// The samples drawn for one row of the dataset. They are compared with each other alone.
struct Group {
  int64_t row = 0;
  Tokens prompt;  // Episodes may begin differently: then it is what they have in common, if any.
  std::vector<Sample> samples;
  RouteRecord prompt_routes = {};  // Empty unless routes are recorded.
  int64_t id = 0;                  // A run numbers its groups as it draws them.
};

// Whether a logprob marks a token that top-k or top-p removed. Off-policy, the trainer may remove a
// token that the sampler drew. NaN is not such a mark: it has to reach the loss and be noticed.
inline bool outside_filter(float logprob) { return std::isinf(logprob) && logprob < 0; }

// Moves the first tokens, which no turn covers and all samples share, to the end of the prompt.
void extend_prompt(Group& group, int64_t tokens);

// For core/wire.h. They fail to compile if a member is added and not listed.
inline auto fields(FunctionScore& score) {
  auto& [name, value, weight] = score;
  return std::tie(name, value, weight);
}

inline auto fields(Measurement& measurement) {
  auto& [name, value] = measurement;
  return std::tie(name, value);
}

inline auto fields(Notes& notes) {
  auto& [measurements, extras] = notes;
  return std::tie(measurements, extras);
}

inline auto fields(TopTokens& top) {
  auto& [ids, logprobs] = top;
  return std::tie(ids, logprobs);
}

inline auto fields(Sample& sample) {
  auto& [tokens, turns, finish, sampled, routes, score, reward, masked, old, reference, advantages,
         index, function_scores, reference_total, teacher, top, notes] = sample;
  return std::tie(tokens, turns, finish, sampled, routes, score, reward, masked, old, reference,
                  advantages, index, function_scores, reference_total, teacher, top, notes);
}

inline auto fields(Group& group) {
  auto& [row, prompt, samples, prompt_routes, id] = group;
  return std::tie(row, prompt, samples, prompt_routes, id);
}

}  // namespace samestep
