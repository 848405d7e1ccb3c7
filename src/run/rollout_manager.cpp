#include "run/rollout_manager.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "rollout/service.h"

namespace samestep {
namespace {

// The seed's independent streams. Saved runs depend on these numbers.
enum Stream : uint8_t { kShuffling = 0, kTraining = 1, kValidation = 2 };

StopRule stop_rule(const ModelFolder& folder, const GenerationConfig& config, const Edge& edge) {
  if (config.ignore_eos) return {{}, {}, edge.detokenize};
  return {folder.stop_ids(config.stop_token_ids), config.stop_strings, edge.detokenize};
}

void check_prompts(const PromptSource& prompts, const std::string& name, const Architecture& model,
                   int64_t max_tokens) {
  for (int64_t row = 0; row < prompts.size(); ++row) {
    check_sequence(model, prompts.prompt(row), max_tokens - 1, concat(name, ": prompt ", row + 1));
  }
}

PendingGroup pending_of(Prompt prompt, RandomKey key, RandomKey environment_key) {
  PendingGroup pending{{}, key, environment_key};
  pending.group.id = prompt.id;
  pending.group.row = prompt.row;
  return pending;
}

std::string cause_of(const std::string& first_error) {
  return first_error.empty() ? "" : concat(". The first failure: ", first_error);
}

}  // namespace

RolloutManager::RolloutManager(Generator& sampler, const ModelFolder& folder,
                               const RunConfig& config, const Edge& edge)
    : config_(config),
      edge_(edge),
      stop_(stop_rule(folder, config.generation, edge)),
      order_(order_of(config, edge)),
      sampler_(sampler),
      vocab_(folder.architecture()->vocab),
      runner_(sampler, edge.service, edge.train,
              settings_for(config.rollout.num_generations_per_prompt, config.generation.filter),
              std::bind_front(&RolloutManager::count_unscored_in_training, this)) {
  if (edge.service != nullptr)
    edge.service->open(folder, config.generation.limits.max_sequence_tokens);
}

EpisodeSettings RolloutManager::settings_for(int64_t samples_per_prompt,
                                             const SamplingFilter& filter) const {
  const GenerationConfig& generation = config_.generation;
  return {samples_per_prompt,
          generation.max_new_tokens,
          filter,
          stop_,
          config_.rollout.max_rollout_turns,
          generation.limits.max_sequence_tokens,
          vocab_};
}

void RolloutManager::check(const ModelFolder& folder, const RunConfig& config, const Edge& edge) {
  if (!stop_rule(folder, config.generation, edge).strings.empty() && !edge.detokenize) {
    throw InputError("policy.generation.stop_strings needs a tokenizer");
  }
  const Architecture& architecture = *folder.architecture();
  const int64_t max_tokens = config.generation.limits.max_sequence_tokens;
  check_prompts(*edge.train.prompts, "data.train", architecture, max_tokens);
  if (edge.validation) {
    check_prompts(*edge.validation->prompts, "data.validation", architecture, max_tokens);
  }
}

DataOrder RolloutManager::order_of(const RunConfig& config, const Edge& edge) {
  const RolloutConfig& rollout = config.rollout;
  return {edge.train.prompts->size(), rollout.prompts_per_batch(), rollout.max_num_epochs,
          rollout.shuffle, RandomKey(config.seed).child(kShuffling)};
}

int64_t RolloutManager::steps_left(const DataCursor& cursor) const {
  // Only the in_order sampler uses up a whole batch in each step, and drops the surplus.
  const bool is_in_order = config_.async_grpo.sampler == SamplerKind::kInOrder;
  return cursor.prompts_left(order_) /
         (is_in_order ? order_.batch_size() : config_.rollout.num_prompts_per_step);
}

void RolloutManager::begin(const Admission& admission) {
  const auto& [prompt, rollout, attempt, index] = admission;
  const RandomKey key =
      RandomKey(config_.seed).child(kTraining).child(rollout).child(attempt).child(index);
  ++tallies_[prompt.id / order_.batch_size()].begun;
  runner_.begin(pending_of(prompt, key, key));
}

std::vector<PendingGroup> RolloutManager::advance() {
  const RolloutConfig& rollout = config_.rollout;
  std::vector<PendingGroup> pending_groups = runner_.advance();
  for (PendingGroup& pending : pending_groups) {
    assign_rewards(pending.group, rollout.reward_scaling, rollout.reward_shaping);
    const int64_t batch = pending.group.id / order_.batch_size();
    Tally& tally = tallies_.at(batch);
    if (++tally.finished < std::max(tally.begun, order_.batch_size())) continue;
    report_unscored(tally, tally.finished * rollout.num_generations_per_prompt);
    tallies_.erase(batch);
  }
  return pending_groups;
}

void RolloutManager::abandon_all() {
  tallies_.clear();
  runner_.abandon_all();
}

void RolloutManager::count_unscored_in_training(const PendingGroup& pending, int64_t samples) {
  Tally& tally = tallies_.at(pending.group.id / order_.batch_size());
  // A prompt that is sampled again counts again, so more than a batch may have begun.
  const int64_t groups = std::max(tally.begun, order_.batch_size());
  count_unscored(tally, groups * config_.rollout.num_generations_per_prompt, pending, samples);
}

void RolloutManager::count_unscored(Tally& tally, int64_t batch_samples,
                                    const PendingGroup& pending, int64_t samples) const {
  tally.unscored += samples;
  if (tally.first_error.empty()) tally.first_error = pending.first_error;
  const double allowed = config_.rollout.max_unscored_fraction;
  if (static_cast<double>(tally.unscored) <= allowed * static_cast<double>(batch_samples)) return;
  throw RunError(tally.unscored, " of ", batch_samples,
                 " samples went unscored, already more than max_unscored_fraction (", allowed,
                 ") allows", cause_of(tally.first_error));
}

void RolloutManager::report_unscored(const Tally& tally, int64_t batch_samples) const {
  if (tally.unscored == 0) return;
  edge_.observer->on_notice(concat(tally.unscored, " of ", batch_samples, " samples went unscored",
                                   cause_of(tally.first_error)));
}

std::vector<int64_t> RolloutManager::validation_rows(const Task& task) const {
  std::vector<int64_t> rows(config_.validation.prompts_of(task.prompts->size()));
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

std::vector<Group> RolloutManager::evaluate_rows(const Task& task, std::span<const int64_t> rows,
                                                 int64_t step, const Heartbeat& heartbeat) {
  const ValidationConfig& validation = config_.validation;
  const RandomKey key = RandomKey(config_.seed).child(kValidation);
  std::vector<PendingGroup> pending_groups;
  for (const int64_t row : rows) {
    // The environment's key has no step, so that every validation poses the same problems.
    pending_groups.push_back(pending_of({row, row}, key.child(step).child(row), key.child(row)));
  }
  const int64_t each = validation.val_num_generations_per_prompt;
  const int64_t samples = std::ssize(rows) * each;
  Tally tally;
  EpisodeRunner runner(sampler_, edge_.service, task, settings_for(each, validation.filter),
                       [&](const PendingGroup& pending, int64_t lost) {
                         count_unscored(tally, samples, pending, lost);
                       });
  std::vector<Group> groups;
  for (PendingGroup& pending : runner.run_all(std::move(pending_groups), heartbeat)) {
    assign_rewards(pending.group, /*scaling=*/{}, /*shaping=*/{});
    groups.push_back(std::move(pending.group));
  }
  report_unscored(tally, samples);
  return groups;
}

}  // namespace samestep
