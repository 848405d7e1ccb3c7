#include "train/learner.h"

#include <algorithm>
#include <array>

#include "core/timer.h"

namespace samestep {

bool can_learn_in_parts(const LearnerConfig& config, const Objective& objective, int64_t samples) {
  // The balance loss is weighted by the whole batch.
  return !config.has_several_updates(samples) && objective.is_separable() &&
         !config.trainer.balance.has_loss();
}

int64_t extra_passes(const LearnerConfig& config, const Objective& objective, int64_t samples) {
  const LogprobPasses passes = objective.passes(config.has_several_updates(samples));
  return std::ranges::count(
      std::array{passes.old, passes.reference, config.trainer.balance.needs_own_pass()}, true);
}

Learner::Learner(TrainerGroup trainers, const LearnerConfig& config,
                 std::unique_ptr<Objective> objective, int64_t rollout, int64_t samples,
                 TrainerGroup teachers)
    : trainers_(std::move(trainers)),
      teachers_(std::move(teachers)),
      config_(config),
      objective_(std::move(objective)),
      rollout_(rollout),
      samples_(samples),
      batch_size_(config.batch_size(samples)) {}

void Learner::prepare(std::span<Group> groups, const Heartbeat& heartbeat) {
  const LogprobPasses passes = objective_->passes(config_.has_several_updates(samples_));
  std::vector<SampleRef> samples = all_samples(groups);
  {
    const ScopedTimer timer(timings_, "timing/train/policy_and_reference_logprobs");
    if (passes.old)
      compute_logprobs(trainers_, PassKind::kOldLogprobs, samples, config_.trainer, heartbeat);
    objective_->mask(groups);
    std::erase_if(samples, [](const SampleRef& ref) { return !ref.sample->counts_in_loss(); });
    if (passes.teacher)
      compute_logprobs(teachers_, PassKind::kTeacherLogprobs, samples, config_.trainer, heartbeat);
    std::erase_if(samples,
                  [](const SampleRef& ref) { return ref.sample->reference_total.has_value(); });
    if (passes.reference)
      compute_logprobs(trainers_, PassKind::kReferenceLogprobs, samples, config_.trainer,
                       heartbeat);
  }
  objective_->prepare(groups);
}

void Learner::train(std::span<Group> groups, const Heartbeat& heartbeat) {
  const ScopedTimer timer(timings_, "timing/train/policy_training");
  const std::vector<SampleRef> samples = all_samples(groups);
  for (int64_t pass = 0; pass < config_.passes_per_rollout; ++pass) train_once(samples, heartbeat);
}

void Learner::train_once(std::span<const SampleRef> samples, const Heartbeat& heartbeat) {
  const int64_t total = samples_ * config_.passes_per_rollout;
  for (std::span rest = samples; !rest.empty();) {
    const int64_t place = trained_ % samples_;
    const int64_t count = std::min(std::ssize(rest), batch_size_ - place % batch_size_);
    const bool ends_update = (place + count) % batch_size_ == 0 || place + count == samples_;
    batch_ += accumulate_gradient(
        trainers_, rest.first(count), config_.trainer, *objective_,
        [&](int64_t done, int64_t) { heartbeat(trained_ + done, total); }, ends_update);
    rest = rest.subspan(count);
    trained_ += count;
    if (ends_update) update();
  }
}

void Learner::validate(std::span<Group> groups, const Heartbeat& heartbeat) {
  prepare(groups, heartbeat);
  batch_.loss += measure_loss(trainers_, all_samples(groups), config_.trainer, heartbeat);
}

void Learner::update() {
  const BatchTotals batch = std::exchange(batch_, {});
  Metrics& update = updates_.emplace_back(objective_->update_metrics(batch.loss));
  const double denominator = batch.loss.denominator(objective_->is_token_level());
  // Even a zero gradient would move the weights, through momentum and decay.
  update["train/grad_norm"] =
      batch.loss.empty() ? 0 : trainers_.update({denominator, rollout_, batch.load});
  if (batch.balance_loss) update["moe/load_balancing_loss"] = *batch.balance_loss;
  load_ += batch.load;
}

Metrics Learner::metrics(std::span<Group> groups) {
  Metrics metrics = timings_;
  metrics.merge(combine_updates(updates_));
  metrics.merge(objective_->step_metrics(groups));
  metrics.merge(load_.metrics());
  metrics["train/lr"] = value_at(config_.optimizer.lr_schedule, rollout_);
  return metrics;
}

}  // namespace samestep
