#include "objectives/grpo.h"

#include "objectives/mismatch.h"

namespace samestep {
namespace {

class Grpo final : public Objective {
 public:
  explicit Grpo(const GrpoConfig& config)
      : config_(config), mismatch_(config.seq_logprob_error_threshold) {}

  // The training pass gives the same old logprobs, if nothing needs them before the first update.
  LogprobPasses passes(bool has_several_updates) const override {
    const bool has_kl = config_.loss.needs_reference();
    const bool distils = config_.advantages.estimator == Estimator::kOpd;
    return {.old = has_several_updates || masks_by_mismatch() || distils ||
                   (has_kl && config_.loss.use_kl_in_reward),
            .reference = has_kl,
            .teacher = distils};
  }

  bool is_separable() const override { return !config_.advantages.whitens(); }
  bool is_token_level() const override { return config_.loss.is_token_level(); }
  bool reads_entropy() const override { return config_.loss.needs_entropy(); }

  void mask(std::span<Group> groups) override {
    for (Group& group : groups) {
      for (Sample& sample : group.samples)
        sample.masked |= config_.overlong_filtering && sample.finish == Finish::kLength;
    }
    if (masks_by_mismatch()) mismatch_.judge(groups);
  }

  void prepare(std::span<Group> groups) override {
    assign_advantages(groups, config_.advantages, config_.loss);
  }

  bool needs_backward(const Sample& sample) const override {
    return samestep::needs_backward(sample, config_.loss);
  }

  std::vector<SampleLoss> loss(std::span<const ScoredSample> samples) const override {
    if (config_.loss.custom) return custom_losses(samples, config_.loss);
    std::vector<SampleLoss> losses;
    for (const ScoredSample& scored : samples) losses.push_back(sample_loss(scored, config_.loss));
    return losses;
  }

  Metrics update_metrics(const LossTotals& totals) const override {
    return loss_metrics(totals, config_.loss);
  }

  Metrics step_metrics(std::span<Group> groups) override {
    if (!masks_by_mismatch()) mismatch_.judge(groups);
    Metrics metrics = advantage_metrics(groups);
    metrics.merge(mismatch_.metrics());
    return metrics;
  }

 private:
  bool masks_by_mismatch() const { return config_.seq_logprob_error_threshold.has_value(); }

  GrpoConfig config_;
  MismatchCheck mismatch_;
};

}  // namespace

std::unique_ptr<Objective> make_grpo(const GrpoConfig& config) {
  return std::make_unique<Grpo>(config);
}

}  // namespace samestep
