#include "rollout/episode_runner.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/error.h"
#include "rollout/service.h"

namespace samestep {
namespace {

constexpr double kLongWaitSeconds = 0.1;
// Used when several sources have to be polled, and as the interval between polls while sampling.
constexpr double kShortWaitSeconds = 0.005;

// Ids are never reused, so an abandoned group's late scores cannot be taken for another's.
std::atomic<int64_t> next_job_id = 0;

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
  const int64_t job_id = next_job_id++;
  // Multi-turn episodes have the odd request ids.
  sampler_.submit({2 * job_id, group.prompt, sample_keys(pending.key, settings_.samples_per_prompt),
                   settings_.max_new_tokens, settings_.filter, settings_.stop});
  one_turn_.emplace(job_id, OneTurn{std::move(pending), settings_.samples_per_prompt});
  unsampled_ += settings_.samples_per_prompt;
}

std::vector<PendingGroup> EpisodeRunner::advance() {
  if (service_ != nullptr) service_->feed(sampler_, settings_.stop.detokenize, 0);
  const bool was_idle = sampler_.idle();
  const bool awaits_environment = !was_idle && sample();
  if (was_idle || awaits_environment || since_poll_.seconds() > kShortWaitSeconds)
    return poll(was_idle);
  return {};
}

// Runs one sampler step. Returns true if that sent a turn to the environment.
bool EpisodeRunner::sample() {
  bool awaits_environment = false;
  for (Completion& completion : sampler_.step()) {
    if (Service::owns(completion)) {
      service_->deliver(std::move(completion));
    } else if (MultiTurnEpisodes::owns(completion)) {
      multi_turn_->accept(std::move(completion));
      awaits_environment = true;
    } else {
      accept(std::move(completion));
    }
  }
  return awaits_environment;
}

void EpisodeRunner::accept(Completion completion) {
  const int64_t job_id = completion.request_id / 2;
  auto& [pending, unsampled] = one_turn_.at(job_id);
  pending.group.samples[completion.index] = std::move(completion.sample);
  pending.group.prompt_routes = std::move(completion.prompt_routes);
  --unsampled_;
  if (--unsampled > 0) return;
  pending.sampled_at = seconds_now();
  ++awaited_scores_;
  task_.scorer->submit(job_id, pending.group);
}

std::vector<PendingGroup> EpisodeRunner::poll(bool may_wait) {
  const bool has_one_source =
      service_ == nullptr && (unfinished_multi_turn() == 0 || one_turn_.empty());
  double wait = !may_wait ? 0 : has_one_source ? kLongWaitSeconds : kShortWaitSeconds;
  std::vector<PendingGroup> scored;
  if (unfinished_multi_turn() > 0) scored = multi_turn_->poll(std::exchange(wait, 0));
  if (awaited_scores_ > 0) {
    for (const GroupScores& result : task_.scorer->collect(wait)) {
      if (one_turn_.contains(result.job_id)) scored.push_back(record(result));
    }
  }
  since_poll_ = {};
  return scored;
}

PendingGroup EpisodeRunner::record(const GroupScores& result) {
  PendingGroup pending = std::move(one_turn_.at(result.job_id).pending);
  std::vector<Sample>& samples = pending.group.samples;
  if (result.scores.size() != samples.size()) {
    throw RunError("The environment gave ", result.scores.size(), " scores for ", samples.size(),
                   " samples");
  }
  for (size_t i = 0; i < samples.size(); ++i) {
    if (!result.notes.empty()) samples[i].notes = result.notes.at(i);
    if (!std::isfinite(result.scores[i].value_or(NAN))) continue;
    samples[i].score = result.scores[i];
    if (!result.function_scores.empty()) samples[i].function_scores = result.function_scores.at(i);
  }
  pending.note_error(result.error);
  pending.scored_at = seconds_now();
  one_turn_.erase(result.job_id);
  --awaited_scores_;
  const int64_t unscored = std::ranges::count_if(samples, [](const Sample& s) { return !s.score; });
  if (unscored > 0 && on_unscored_) on_unscored_(pending, unscored);
  return pending;
}

void EpisodeRunner::abandon_all() {
  sampler_.abandon_all();
  if (service_ != nullptr) service_->fail_all("The run is stopping");
  if (awaited_scores_ > 0) task_.scorer->abandon_all();
  one_turn_.clear();
  unsampled_ = awaited_scores_ = 0;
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

}  // namespace samestep
