#include "rollout/episode_runner.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/error.h"
#include "rollout/service.h"

namespace samestep {
namespace {

constexpr double kLongWaitSeconds = 0.1;
// For when news may come from elsewhere too. Between passes it is also how often the edge is
// asked for late answers.
constexpr double kShortWaitSeconds = 0.005;

// Never used again, so that a late verdict on an abandoned group is not taken for another's.
std::atomic<int64_t> next_ticket = 0;

Request request_for(const PendingGroup& pending, int64_t id, const EpisodeSettings& settings) {
  Request request{id,           pending.group.prompt, {}, settings.max_new_tokens, settings.filter,
                  settings.stop};
  for (int64_t sample = 0; sample < settings.samples_per_prompt; ++sample)
    request.keys.push_back(pending.key_of(sample, /*turn=*/0));
  return request;
}

void place(Completion completion, Group& group) {
  group.samples[completion.index] = std::move(completion.sample);
  group.prompt_routes = std::move(completion.prompt_routes);
}

}  // namespace

EpisodeRunner::EpisodeRunner(Generator& sampler, Service* service, const Task& task,
                             EpisodeSettings settings, OnUnscored on_unscored)
    : sampler_(sampler),
      service_(service),
      task_(task),
      settings_(std::move(settings)),
      on_unscored_(std::move(on_unscored)) {
  if (task.environment != nullptr)
    multi_turn_.emplace(sampler, *task.environment, settings_, on_unscored_);
}

void EpisodeRunner::begin(PendingGroup pending) {
  Group& group = pending.group;
  const std::span<const Token> prompt = task_.prompts->prompt(group.row);
  group.prompt.assign(prompt.begin(), prompt.end());
  group.samples.resize(settings_.samples_per_prompt);
  pending.begun_at = seconds_now();
  if (multi_turn_ && task_.environment->is_multi_turn(group.row))
    return multi_turn_->begin(std::move(pending));
  const int64_t ticket = next_ticket++;
  sampler_.submit(request_for(pending, 2 * ticket, settings_));  // Conversations have the odd ids.
  one_turn_.emplace(ticket, OneTurn{std::move(pending), settings_.samples_per_prompt});
  unsampled_ += settings_.samples_per_prompt;
}

std::vector<PendingGroup> EpisodeRunner::advance() {
  if (service_ != nullptr) service_->feed(sampler_, settings_.stop.detokenize, 0);
  const bool was_idle = sampler_.idle();
  const bool has_asked = !was_idle && sample();
  if (was_idle || has_asked || since_listening_.seconds() > kShortWaitSeconds)
    return listen(was_idle);
  return {};
}

// True if it has given the counterpart a turn to answer.
bool EpisodeRunner::sample() {
  bool has_asked = false;
  for (Completion& completion : sampler_.step()) {
    if (Service::owns(completion)) {
      service_->deliver(std::move(completion));
    } else if (MultiTurnEpisodes::owns(completion)) {
      multi_turn_->accept(std::move(completion));
      has_asked = true;
    } else {
      accept(std::move(completion));
    }
  }
  return has_asked;
}

void EpisodeRunner::accept(Completion completion) {
  const int64_t ticket = completion.request_id / 2;
  auto& [pending, unsampled] = one_turn_.at(ticket);
  place(std::move(completion), pending.group);
  --unsampled_;
  if (--unsampled > 0) return;
  pending.sampled_at = seconds_now();
  ++awaited_verdicts_;
  task_.scorer->submit(ticket, pending.group);
}

std::vector<PendingGroup> EpisodeRunner::listen(bool may_wait) {
  const bool has_one_source =
      service_ == nullptr && (unfinished_multi_turn() == 0 || one_turn_.empty());
  double wait = !may_wait ? 0 : has_one_source ? kLongWaitSeconds : kShortWaitSeconds;
  std::vector<PendingGroup> scored;
  if (unfinished_multi_turn() > 0) scored = multi_turn_->listen(std::exchange(wait, 0));
  if (awaited_verdicts_ > 0) {
    for (const GroupScores& verdict : task_.scorer->collect(wait)) {
      if (one_turn_.contains(verdict.ticket)) scored.push_back(record(verdict));
    }
  }
  since_listening_ = {};
  return scored;
}

PendingGroup EpisodeRunner::record(const GroupScores& verdict) {
  PendingGroup pending = std::move(one_turn_.at(verdict.ticket).pending);
  std::vector<Sample>& samples = pending.group.samples;
  if (verdict.scores.size() != samples.size()) {
    throw RunError("The environment gave ", verdict.scores.size(), " scores for ", samples.size(),
                   " samples");
  }
  for (size_t i = 0; i < samples.size(); ++i) {
    if (!std::isfinite(verdict.scores[i].value_or(NAN))) continue;
    samples[i].score = verdict.scores[i];
    if (!verdict.function_scores.empty())
      samples[i].function_scores = verdict.function_scores.at(i);
  }
  pending.note_error(verdict.error);
  pending.scored_at = seconds_now();
  one_turn_.erase(verdict.ticket);
  --awaited_verdicts_;
  const int64_t unscored = std::ranges::count_if(samples, [](const Sample& s) { return !s.score; });
  if (unscored > 0 && on_unscored_) on_unscored_(pending, unscored);
  return pending;
}

void EpisodeRunner::abandon_all() {
  sampler_.abandon_all();
  if (service_ != nullptr) service_->fail_all("The run is stopping");
  if (awaited_verdicts_ > 0) task_.scorer->abandon_all();
  one_turn_.clear();
  unsampled_ = awaited_verdicts_ = 0;
  if (multi_turn_) multi_turn_->abandon_all();
}

std::vector<PendingGroup> EpisodeRunner::run_all(std::vector<PendingGroup> pending_groups,
                                                 const Heartbeat& heartbeat) {
  const int64_t each = settings_.samples_per_prompt;
  std::vector<PendingGroup> scored;
  try {
    for (PendingGroup& pending : pending_groups) begin(std::move(pending));
    while (groups_in_flight() > 0) {
      heartbeat(std::ssize(scored) * each + finished_samples(), std::ssize(pending_groups) * each);
      std::ranges::move(advance(), std::back_inserter(scored));
    }
  } catch (...) {
    abandon_all();
    throw;
  }
  std::ranges::sort(scored, {}, [](const PendingGroup& pending) { return pending.group.id; });
  return scored;
}

int64_t EpisodeRunner::groups_in_flight() const {
  return std::ssize(one_turn_) + (multi_turn_ ? multi_turn_->groups() : 0);
}

int64_t EpisodeRunner::finished_samples() const {
  return groups_in_flight() * settings_.samples_per_prompt - unsampled_ - unfinished_multi_turn();
}

void sample_groups(Generator& sampler, std::vector<Group>& groups, const EpisodeSettings& settings,
                   RandomKey key, const Heartbeat& heartbeat) {
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    sampler.submit(request_for({groups[index], key.child(index), {}}, index, settings));
    groups[index].samples.resize(settings.samples_per_prompt);
  }
  for (int64_t done = 0; !sampler.idle();) {
    heartbeat(done, std::ssize(groups) * settings.samples_per_prompt);
    for (Completion& completion : sampler.step()) {
      Group& group = groups[completion.request_id];
      place(std::move(completion), group);
      ++done;
    }
  }
}

}  // namespace samestep
