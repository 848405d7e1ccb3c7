#include "rollout/multi_turn_episodes.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/error.h"
#include "rollout/transcript.h"

namespace samestep {
namespace {

constexpr double kOpeningPatienceSeconds = 0.1;

std::atomic<int64_t> next_episode = 0;

}  // namespace

void MultiTurnEpisodes::begin(PendingGroup pending) {
  const int64_t group = pending.group.id;
  const int64_t row = pending.group.row;
  const auto seed = static_cast<int64_t>(pending.environment_key.child(-1).uniform() * 0x1p31);
  groups_.emplace(group, OpenGroup{std::move(pending), settings_.samples_per_prompt});
  const int64_t first = next_episode.fetch_add(settings_.samples_per_prompt);
  for (int64_t sample = 0; sample < settings_.samples_per_prompt; ++sample) {
    const int64_t episode_id = first + sample;
    in_flight_.emplace(episode_id, Episode{group, sample});
    environment_.begin({episode_id, first, row, seed, settings_.filter, settings_.max_new_tokens});
  }
}

void MultiTurnEpisodes::abandon_all() {
  groups_.clear();
  in_flight_.clear();
  openings_.clear();
  requests_.clear();
  ended_.clear();
  environment_.abandon_all();
}

void MultiTurnEpisodes::accept(Completion completion) {
  OpenRequest& request = requests_.at(completion.request_id);
  const int64_t episode_id = request.episode_ids[completion.index];
  if (++request.answered == request.episode_ids.size()) requests_.erase(completion.request_id);
  Episode& episode = in_flight_.at(episode_id);
  environment_.step(episode_id, completion.sample.tokens);
  episode.phase = Phase::kStepping;
  add_turn(transcript(episode), episode.prompt, std::move(completion));
}

template <class Answer, class Act>
void MultiTurnEpisodes::handle(Answer& answer, const Act& act) {
  const int64_t episode_id = answer.episode_id;
  const auto found = in_flight_.find(episode_id);
  if (found == in_flight_.end() || found->second.phase == Phase::kSampling)
    return;  // The episode has ended, or expects no answer.
  if constexpr (requires { answer.notes; }) transcript(found->second).notes = answer.notes;
  try {
    if (!answer.error.empty()) throw InputError(answer.error);
    found->second.reward += answer.reward;
    if (!std::isfinite(found->second.reward)) throw InputError("the reward is not finite");
    act(found->second);
  } catch (const InputError& error) {
    pending_of(found->second).note_error(error.what());
    environment_.abandon(episode_id);
    if (on_unscored_) on_unscored_(pending_of(found->second), 1);
    end(episode_id, std::nullopt);
  }
}

std::vector<PendingGroup> MultiTurnEpisodes::poll(double wait_seconds) {
  EnvironmentEvents events =
      environment_.poll(openings_.empty() ? wait_seconds : std::min(wait_seconds, 0.01));
  for (Observation& observation : events.observations) {
    handle(observation, [&](Episode& episode) { observe(episode, std::move(observation)); });
  }
  for (const Trajectory& trajectory : events.trajectories) {
    handle(trajectory, [&](Episode& episode) { accept_trajectory(episode, trajectory); });
  }
  for (auto& [group, openings] : std::exchange(openings_, {})) {
    if (std::ssize(openings.episode_ids) == groups_.at(group).unfinished ||
        openings.age.seconds() > kOpeningPatienceSeconds) {
      open(openings.episode_ids);
    } else {
      openings_.emplace(group, std::move(openings));
    }
  }
  return std::exchange(ended_, {});
}

void MultiTurnEpisodes::observe(Episode& episode, Observation observation) {
  Sample& so_far = transcript(episode);
  const bool is_opening = episode.phase == Phase::kOpening;
  if (!is_opening && (observation.done || episode.phase == Phase::kFinishing)) {
    so_far.function_scores = std::move(observation.function_scores);
    return end(observation.episode_id, episode.reward);
  }
  check_ids(observation.tokens);
  episode.prompt = so_far.tokens;
  episode.prompt.insert(episode.prompt.end(), observation.tokens.begin(), observation.tokens.end());
  const bool has_room = std::ssize(episode.prompt) < settings_.max_tokens;
  if (is_opening) {
    if (!has_room || episode.prompt.empty()) {
      throw InputError("the first prompt has ", episode.prompt.size(),
                       " tokens, and needs from 1 to ", settings_.max_tokens - 1,
                       ". See policy.max_total_sequence_length");
    }
    episode.stop_strings = std::move(observation.stop_strings);
    episode.phase = Phase::kSampling;
    openings_[episode.group].episode_ids.push_back(observation.episode_id);
  } else if (has_room && std::ssize(so_far.turns) < settings_.max_turns) {
    request_turn({observation.episode_id});
  } else {
    if (std::ssize(so_far.turns) < settings_.max_turns) so_far.finish = Finish::kLength;
    episode.phase = Phase::kFinishing;
    environment_.finish(observation.episode_id);
  }
}

void MultiTurnEpisodes::accept_trajectory(Episode& episode, const Trajectory& trajectory) {
  Sample whole = transcript_of(trajectory);
  check_ids(whole.tokens);
  if (std::ssize(whole.tokens) > settings_.max_tokens) {
    throw InputError("the episode has ", whole.tokens.size(),
                     " tokens, more than policy.max_total_sequence_length");
  }
  transcript(episode) = std::move(whole);
  end(trajectory.episode_id, episode.reward);
}

void MultiTurnEpisodes::check_ids(std::span<const Token> ids) const {
  for (const Token id : ids) {
    if (id < 0 || id >= settings_.vocab)
      throw InputError("token id ", id, " is not in the model's vocabulary");
  }
}

void MultiTurnEpisodes::open(const std::vector<int64_t>& episode_ids) {
  std::map<std::pair<Tokens, std::vector<std::string>>, std::vector<int64_t>> alike;
  for (const int64_t episode_id : episode_ids) {
    const Episode& episode = in_flight_.at(episode_id);
    alike[{episode.prompt, episode.stop_strings}].push_back(episode_id);
  }
  for (auto& [opening, ids] : alike) request_turn(std::move(ids));
}

// Requests the next turn of episodes that have the same prompt.
void MultiTurnEpisodes::request_turn(std::vector<int64_t> episode_ids) {
  const Episode& first = in_flight_.at(episode_ids[0]);
  Request request{next_request_,    first.prompt,   {},  settings_.max_new_tokens,
                  settings_.filter, settings_.stop, true};
  std::ranges::copy(first.stop_strings, std::back_inserter(request.stop.strings));
  for (const int64_t episode_id : episode_ids) {
    Episode& episode = in_flight_.at(episode_id);
    episode.phase = Phase::kSampling;
    request.keys.push_back(
        pending_of(episode).key_of(episode.sample, std::ssize(transcript(episode).turns)));
  }
  next_request_ += 2;
  requests_[request.id] = {std::move(episode_ids)};
  sampler_.submit(std::move(request));
}

void MultiTurnEpisodes::end(int64_t episode_id, std::optional<double> score) {
  const Episode episode = std::move(in_flight_.extract(episode_id).mapped());
  transcript(episode).score = score;
  if (--groups_.at(episode.group).unfinished > 0) return;
  PendingGroup& pending =
      ended_.emplace_back(std::move(groups_.extract(episode.group).mapped().pending));
  share_prompt(pending.group);
  pending.sampled_at = pending.scored_at = seconds_now();
}

}  // namespace samestep
