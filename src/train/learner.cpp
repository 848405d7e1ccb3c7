#include "train/learner.h"

#include <algorithm>

#include "core/timer.h"
#include "rl/mismatch.h"
#include "train/trainer.h"

namespace samestep {

int64_t Learner::batch_size(int64_t samples) const {
  return config_.train_global_batch_size.value_or(samples);
}

// Otherwise the training pass supplies them, since it runs on the same weights.
bool Learner::needs_old_logprobs_first(int64_t samples) const {
  const LossConfig& loss = config_.trainer.loss;
  return batch_size(samples) < samples || config_.seq_logprob_error_threshold ||
         (loss.use_kl_in_reward && loss.needs_reference());
}

Metrics Learner::prepare(std::span<Group> groups, const Heartbeat& heartbeat) const {
  const TrainerConfig& trainer = config_.trainer;
  std::vector<SampleRef> samples = all_samples(groups);
  for (const auto& [group, sample] : samples) {
    if (config_.overlong_filtering && sample->finish == Finish::kLength) sample->masked = true;
  }
  Metrics metrics;
  {
    const ScopedTimer timer(metrics, "timing/train/policy_and_reference_logprobs");
    if (needs_old_logprobs_first(std::ssize(samples))) {
      compute_logprobs(policy_, samples, &Sample::old_logprobs, trainer.scoring,
                       trainer.logprob_mb_tokens, heartbeat);
      metrics.merge(mask_mismatched_sequences(groups, config_.seq_logprob_error_threshold));
    }
    if (trainer.loss.needs_reference()) {
      std::erase_if(samples, [](const SampleRef& ref) { return !ref.sample->counts_in_loss(); });
      ScoringOptions unfiltered = trainer.scoring;
      unfiltered.filter = {.temperature = trainer.scoring.filter.temperature};
      unfiltered.replay_routes = false;  // The reference is a policy of its own.
      compute_logprobs(*reference_, samples, &Sample::reference_logprobs, unfiltered,
                       trainer.logprob_mb_tokens, heartbeat);
    }
  }
  assign_advantages(groups, config_.advantages, trainer.loss);
  metrics.merge(advantage_metrics(groups));
  return metrics;
}

void Learner::update_selection_biases(const ExpertLoad& load) {
  const double rate = config_.trainer.balance.moe_router_bias_update_rate;
  if (rate == 0) return;
  for (const ExpertMixer* mixer : policy_.architecture().expert_mixers()) {
    if (!mixer->selection_bias) continue;
    optimizer_.add_to_master(*mixer->selection_bias,
                             load.shortfall_signs(mixer->routed_layer).mul(rate));
  }
}

Metrics Learner::train(std::span<Group> groups, int64_t rollout, const Heartbeat& heartbeat) {
  const Stopwatch watch;
  const LossConfig& loss = config_.trainer.loss;
  const std::vector<SampleRef> samples = all_samples(groups);
  const int64_t total = std::ssize(samples);
  std::vector<Metrics> updates;
  ExpertLoad load;
  for (int64_t first = 0; first < total; first += batch_size(total)) {
    optimizer_.refit();
    const auto [totals, routers] = accumulate_gradient(
        policy_, std::span(samples).subspan(first, std::min(batch_size(total), total - first)),
        config_.trainer, [&](int64_t done, int64_t) { heartbeat(first + done, total); });
    Metrics& update = updates.emplace_back(totals.metrics(loss));
    // Even a zero gradient would move the weights, through momentum and decay.
    update["train/grad_norm"] =
        totals.empty() ? 0 : optimizer_.step(totals.denominator(loss), rollout);
    if (!totals.empty()) update_selection_biases(routers.load);
    if (routers.balance_loss) update["moe/load_balancing_loss"] = *routers.balance_loss;
    load += routers.load;
  }
  Metrics metrics = combine_updates(updates);
  metrics.merge(load.metrics());
  if (!needs_old_logprobs_first(total))
    metrics.merge(mask_mismatched_sequences(groups, std::nullopt));
  metrics["train/lr"] = value_at(config_.optimizer.lr_schedule, rollout);
  metrics["timing/train/policy_training"] = watch.seconds();
  return metrics;
}

}  // namespace samestep
