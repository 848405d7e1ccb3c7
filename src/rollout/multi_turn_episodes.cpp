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
    const int64_t ticket = first + sample;
    in_flight_.emplace(ticket, Episode{group, sample});
    environment_.begin({ticket, first, row, seed, settings_.filter, settings_.max_new_tokens});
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
  const int64_t ticket = request.tickets[completion.index];
  if (++request.answered == request.tickets.size()) requests_.erase(completion.request_id);
  Episode& episode = in_flight_.at(ticket);
  environment_.step(ticket, completion.sample.tokens);
  episode.phase = Phase::kStepping;
  add_turn(transcript(episode), episode.prompt, std::move(completion));
}

template <class Answer, class Act>
void MultiTurnEpisodes::act_on(Answer& answer, const Act& act) {
  const int64_t ticket = answer.ticket;
  const auto found = in_flight_.find(ticket);
  if (found == in_flight_.end() || found->second.phase == Phase::kSampling)
    return;  // Not asked for.
  try {
    if (!answer.error.empty()) throw InputError(answer.error);
    found->second.reward += answer.reward;
    if (!std::isfinite(found->second.reward)) throw InputError("the reward is not finite");
    act(found->second);
  } catch (const InputError& error) {
    pending_of(found->second).note_error(error.what());
    environment_.abandon(ticket);
    if (on_unscored_) on_unscored_(pending_of(found->second), 1);
    end(ticket, std::nullopt);
  }
}

std::vector<PendingGroup> MultiTurnEpisodes::listen(double wait_seconds) {
  EnvironmentEvents events =
      environment_.poll(openings_.empty() ? wait_seconds : std::min(wait_seconds, 0.01));
  for (Observation& observation : events.observations) {
    act_on(observation, [&](Episode& episode) { observe(episode, std::move(observation)); });
  }
  for (const Trajectory& trajectory : events.trajectories) {
    act_on(trajectory, [&](Episode& episode) { take_in(episode, trajectory); });
  }
  for (auto& [group, openings] : std::exchange(openings_, {})) {
    if (std::ssize(openings.tickets) == groups_.at(group).unfinished ||
        openings.age.seconds() > kOpeningPatienceSeconds) {
      open(openings.tickets);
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
    return end(observation.ticket, episode.reward);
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
    openings_[episode.group].tickets.push_back(observation.ticket);
  } else if (has_room && std::ssize(so_far.turns) < settings_.max_turns) {
    request_turn({observation.ticket});
  } else {
    if (std::ssize(so_far.turns) < settings_.max_turns) so_far.finish = Finish::kLength;
    episode.phase = Phase::kFinishing;
    environment_.finish(observation.ticket);
  }
}

void MultiTurnEpisodes::take_in(Episode& episode, const Trajectory& trajectory) {
  Sample whole = transcript_of(trajectory);
  check_ids(whole.tokens);
  if (std::ssize(whole.tokens) > settings_.max_tokens) {
    throw InputError("the episode has ", whole.tokens.size(),
                     " tokens, more than policy.max_total_sequence_length");
  }
  transcript(episode) = std::move(whole);
  end(trajectory.ticket, episode.reward);
}

void MultiTurnEpisodes::check_ids(std::span<const Token> ids) const {
  for (const Token id : ids) {
    if (id < 0 || id >= settings_.vocab)
      throw InputError("token id ", id, " is not in the model's vocabulary");
  }
}

void MultiTurnEpisodes::open(const std::vector<int64_t>& tickets) {
  std::map<std::pair<Tokens, std::vector<std::string>>, std::vector<int64_t>> alike;
  for (const int64_t ticket : tickets) {
    const Episode& episode = in_flight_.at(ticket);
    alike[{episode.prompt, episode.stop_strings}].push_back(ticket);
  }
  for (auto& [opening, those] : alike) request_turn(std::move(those));
}

// For episodes that have the same prompt.
void MultiTurnEpisodes::request_turn(std::vector<int64_t> tickets) {
  const Episode& first = in_flight_.at(tickets[0]);
  Request request{next_request_,    first.prompt,   {},  settings_.max_new_tokens,
                  settings_.filter, settings_.stop, true};
  std::ranges::copy(first.stop_strings, std::back_inserter(request.stop.strings));
  for (const int64_t ticket : tickets) {
    Episode& episode = in_flight_.at(ticket);
    episode.phase = Phase::kSampling;
    request.keys.push_back(
        pending_of(episode).key_of(episode.sample, std::ssize(transcript(episode).turns)));
  }
  next_request_ += 2;
  requests_[request.id] = {std::move(tickets)};
  sampler_.submit(std::move(request));
}

void MultiTurnEpisodes::end(int64_t ticket, std::optional<double> score) {
  const Episode episode = std::move(in_flight_.extract(ticket).mapped());
  transcript(episode).score = score;
  if (--groups_.at(episode.group).unfinished > 0) return;
  PendingGroup& pending =
      ended_.emplace_back(std::move(groups_.extract(episode.group).mapped().pending));
  share_prompt(pending.group);
  pending.sampled_at = pending.scored_at = seconds_now();
}

}  // namespace samestep
