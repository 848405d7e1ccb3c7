#include "train/learner.h"

#include <algorithm>

#include "core/timer.h"

namespace samestep {

bool can_learn_in_parts(const LearnerConfig& config, int64_t samples) {
  // Reinforce++ whitens over the rollout, and the balance loss is weighted by the whole batch.
  return config.train_global_batch_size.value_or(samples) >= samples &&
         config.advantages.estimator == Estimator::kGrpo && !config.trainer.balance.has_loss();
}

Learner::Learner(TrainerGroup trainers, const LearnerConfig& config, int64_t rollout,
                 int64_t samples)
    : trainers_(std::move(trainers)),
      config_(config),
      rollout_(rollout),
      samples_(samples),
      batch_size_(config.train_global_batch_size.value_or(samples)),
      mismatch_(config.seq_logprob_error_threshold) {}

// Otherwise the training pass supplies them, since it runs on the same weights.
bool Learner::needs_old_logprobs_first() const {
  const LossConfig& loss = config_.trainer.loss;
  return batch_size_ < samples_ || config_.seq_logprob_error_threshold ||
         (loss.use_kl_in_reward && loss.needs_reference());
}

void Learner::prepare(std::span<Group> groups, const Heartbeat& heartbeat) {
  const TrainerConfig& trainer = config_.trainer;
  std::vector<SampleRef> samples = all_samples(groups);
  for (const auto& [group, sample] : samples) {
    if (config_.overlong_filtering && sample->finish == Finish::kLength) sample->masked = true;
  }
  {
    const ScopedTimer timer(timings_, "timing/train/policy_and_reference_logprobs");
    if (needs_old_logprobs_first()) {
      compute_logprobs(trainers_, PassKind::kOldLogprobs, samples, trainer, heartbeat);
      mismatch_.judge(groups);
    }
    if (trainer.loss.needs_reference()) {
      std::erase_if(samples, [](const SampleRef& ref) { return !ref.sample->counts_in_loss(); });
      compute_logprobs(trainers_, PassKind::kReferenceLogprobs, samples, trainer, heartbeat);
    }
  }
  assign_advantages(groups, config_.advantages, trainer.loss);
}

void Learner::train(std::span<Group> groups, const Heartbeat& heartbeat) {
  const ScopedTimer timer(timings_, "timing/train/policy_training");
  const std::vector<SampleRef> samples = all_samples(groups);
  for (std::span rest(samples); !rest.empty();) {
    const int64_t count = std::min(std::ssize(rest), batch_size_ - trained_ % batch_size_);
    batch_ +=
        accumulate_gradient(trainers_, rest.first(count), config_.trainer,
                            [&](int64_t done, int64_t) { heartbeat(trained_ + done, samples_); });
    rest = rest.subspan(count);
    trained_ += count;
    if (trained_ % batch_size_ == 0 || trained_ == samples_) update();
  }
  if (!needs_old_logprobs_first()) mismatch_.judge(groups);
}

void Learner::update() {
  const LossConfig& loss = config_.trainer.loss;
  const BatchTotals batch = std::exchange(batch_, {});
  Metrics& update = updates_.emplace_back(batch.loss.metrics(loss));
  // Even a zero gradient would move the weights, through momentum and decay.
  update["train/grad_norm"] =
      batch.loss.empty() ? 0
                         : trainers_.update({batch.loss.denominator(loss), rollout_, batch.load});
  if (batch.balance_loss) update["moe/load_balancing_loss"] = *batch.balance_loss;
  load_ += batch.load;
}

Metrics Learner::metrics(std::span<const Group> groups) const {
  Metrics metrics = timings_;
  metrics.merge(combine_updates(updates_));
  metrics.merge(advantage_metrics(groups));
  metrics.merge(mismatch_.metrics());
  metrics.merge(load_.metrics());
  metrics["train/lr"] = value_at(config_.optimizer.lr_schedule, rollout_);
  return metrics;
}

}  // namespace samestep
