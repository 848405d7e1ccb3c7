#include "run/rollouts.h"

#include <algorithm>
#include <numeric>

#include "rollout/service.h"
#include "run/rollout_metrics.h"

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

Play play_of(Prompt prompt, RandomKey key, RandomKey environment_key) {
  Play play{{}, key, environment_key};
  play.group.id = prompt.id;
  play.group.row = prompt.row;
  return play;
}

}  // namespace

Rollouts::Rollouts(Sampling& sampler, const ModelFolder& folder, const RunConfig& config,
                   const Edge& edge)
    : config_(config),
      edge_(edge),
      stop_(stop_rule(folder, config.generation, edge)),
      order_(order_of(config, edge)),
      sampler_(sampler),
      vocab_(folder.architecture()->vocab),
      player_(sampler, edge.service, edge.train,
              settings_for(config.rollout.num_generations_per_prompt, config.generation.filter)) {
  if (edge.service != nullptr)
    edge.service->open(folder, config.generation.limits.max_sequence_tokens);
}

EpisodeSettings Rollouts::settings_for(int64_t samples_per_prompt,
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

void Rollouts::check(const ModelFolder& folder, const RunConfig& config, const Edge& edge) {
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

DataOrder Rollouts::order_of(const RunConfig& config, const Edge& edge) {
  const RolloutConfig& rollout = config.rollout;
  return {edge.train.prompts->size(), rollout.prompts_per_batch(), rollout.max_num_epochs,
          rollout.shuffle, RandomKey(config.seed).child(kShuffling)};
}

int64_t Rollouts::steps_left(const Bookmark& bookmark) const {
  // Only in order does a step use up a whole batch, whose surplus it drops.
  const bool is_in_order = config_.async_grpo.sampler == SamplerKind::kInOrder;
  return bookmark.prompts_left(order_) /
         (is_in_order ? order_.batch_size() : config_.rollout.num_prompts_per_step);
}

void Rollouts::begin(const Admission& admission) {
  const auto& [prompt, rollout, attempt, index] = admission;
  const RandomKey key =
      RandomKey(config_.seed).child(kTraining).child(rollout).child(attempt).child(index);
  ++tallies_[prompt.id / order_.batch_size()].begun;
  player_.begin(play_of(prompt, key, key));
}

std::vector<Play> Rollouts::advance() {
  std::vector<Play> accepted;
  for (Play& play : player_.advance()) {
    if (accept(play)) accepted.push_back(std::move(play));
  }
  return accepted;
}

// False once its batch has failed. The rest of that is awaited, for the count, but never trained.
bool Rollouts::accept(Play& play) {
  const RolloutConfig& rollout = config_.rollout;
  assign_rewards(play.group, rollout.reward_scaling, rollout.reward_shaping);
  const int64_t batch = play.group.id / order_.batch_size();
  Tally& tally = tallies_.at(batch);
  tally.add(play);
  // A prompt that is sampled again counts again, so more than a batch may have begun.
  const int64_t samples = order_.batch_size() * rollout.num_generations_per_prompt;
  const bool failed = tally.turned_away = has_failed(tally, std::max(samples, tally.samples));
  if (tally.finished == tally.begun && (failed || tally.finished >= order_.batch_size()))
    report_unscored(tallies_.extract(batch).mapped());
  return !failed;
}

void Rollouts::abandon_all() {
  tallies_.clear();
  player_.abandon_all();
}

void Rollouts::Tally::add(const Play& play) {
  ++finished;
  samples += std::ssize(play.group.samples);
  unscored += std::ranges::count_if(play.group.samples, [](const Sample& s) { return !s.score; });
  if (first_error.empty()) first_error = play.first_error;
}

bool Rollouts::has_failed(const Tally& tally, int64_t samples) const {
  return tally.turned_away ||
         static_cast<double>(tally.unscored) >
             config_.rollout.max_unscored_fraction * static_cast<double>(samples);
}

void Rollouts::report_unscored(const Tally& tally) const {
  if (tally.unscored == 0) return;
  const std::string count = concat(tally.unscored, " of ", tally.samples, " samples went unscored");
  const std::string cause =
      tally.first_error.empty() ? "" : concat(". The first failure: ", tally.first_error);
  if (has_failed(tally, tally.samples)) {
    throw RunError(count, ", more than max_unscored_fraction (",
                   config_.rollout.max_unscored_fraction, ") allows", cause);
  }
  edge_.observer->on_notice(count + cause);
}

// As in NeMo RL, a limit above the batch size is rounded down to whole batches.
std::vector<int64_t> Rollouts::validation_rows(const Task& task) const {
  const ValidationConfig& config = config_.validation;
  const int64_t limit = config.max_val_samples.value_or(task.prompts->size());
  const int64_t batch = config.max_val_samples ? config.val_batch_size.value_or(1) : 1;
  std::vector<int64_t> rows(
      std::min(task.prompts->size(), limit < batch ? limit : limit / batch * batch));
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

std::vector<Play> Rollouts::try_out(const Task& task, std::span<const int64_t> rows, int64_t step,
                                    const Heartbeat& heartbeat) {
  const ValidationConfig& validation = config_.validation;
  const RandomKey key = RandomKey(config_.seed).child(kValidation);
  std::vector<Play> plays;
  for (const int64_t row : rows) {
    // The environment's key has no step, so that every validation poses the same problems.
    plays.push_back(play_of({row, row}, key.child(step).child(row), key.child(row)));
  }
  plays = Player(sampler_, edge_.service, task,
                 settings_for(validation.val_num_generations_per_prompt, validation.filter))
              .play_all(std::move(plays), heartbeat);
  Tally tally;
  for (const Play& play : plays) tally.add(play);
  report_unscored(tally);
  return plays;
}

Metrics Rollouts::validate(const Task& task, int64_t step, const Heartbeat& heartbeat) {
  const Stopwatch watch;
  Metrics metrics = validation_metrics(try_out(task, validation_rows(task), step, heartbeat));
  metrics["timing/validation/total_validation_time"] = watch.seconds();
  return metrics;
}

}  // namespace samestep
