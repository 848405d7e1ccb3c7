#include "rollout/transcript.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace samestep {
namespace {

template <class Values>
void append(Values& values, const Values& more) {
  values.insert(values.end(), more.begin(), more.end());
}

}  // namespace

void add_turn(Sample& transcript, std::span<const Token> prompt, Completion completion) {
  const Sample& sampled = completion.sample;
  Turn& turn = transcript.turns.emplace_back(sampled.turns[0]);
  turn.begin += std::ssize(prompt);
  turn.end += std::ssize(prompt);
  transcript.tokens.assign(prompt.begin(), prompt.end());
  append(transcript.tokens, sampled.tokens);
  append(transcript.sampler_logprobs, sampled.sampler_logprobs);
  transcript.routes = std::move(completion.prompt_routes);
  append(transcript.routes, sampled.routes);
  transcript.finish = sampled.finish;
}

Sample transcript_of(const Trajectory& trajectory) {
  Sample transcript;
  for (const AgentTurn& turn : trajectory.turns) {
    if (turn.tokens.empty()) continue;
    const std::string name = concat("turn ", transcript.turns.size() + 1);
    if (turn.prompt.empty() ||
        std::ranges::mismatch(transcript.tokens, turn.prompt).in1 != transcript.tokens.end()) {
      throw InputError("the prompt of ", name, " does not begin with the ids of the turns before");
    }
    if (turn.logprobs.size() != turn.tokens.size() ||
        !std::ranges::all_of(turn.logprobs, [](float value) { return std::isfinite(value); })) {
      throw InputError(name, " lacks a finite logprob for each of its ", turn.tokens.size(),
                       " tokens");
    }
    Completion completion;
    completion.sample.tokens = turn.tokens;
    completion.sample.sampler_logprobs = turn.logprobs;
    completion.sample.turns = {{0, std::ssize(turn.tokens), kUnknownVersion, turn.invalid_tool_call,
                                turn.malformed_thinking}};
    add_turn(transcript, turn.prompt, std::move(completion));
  }
  if (transcript.turns.empty()) throw InputError("the policy wrote nothing");
  transcript.masked = trajectory.masked;
  transcript.finish = trajectory.truncated ? Finish::kLength : Finish::kStop;
  return transcript;
}

void share_prompt(Group& group) {
  std::optional<std::span<const Token>> shared;
  for (const Sample& transcript : group.samples) {
    if (transcript.turns.empty()) continue;
    const std::span<const Token> opening(transcript.tokens.data(), transcript.turns[0].begin);
    if (!shared) shared = opening;
    shared = std::span(shared->begin(), std::ranges::mismatch(*shared, opening).in1);
  }
  if (!shared) return;
  group.prompt.clear();
  extend_prompt(group, std::ssize(*shared));
}

}  // namespace samestep
