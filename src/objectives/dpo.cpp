#include "objectives/dpo.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>

namespace samestep {
namespace {

// Each is a mean over pairs.
enum PairStatistic : uint8_t {
  kPreferenceLoss,
  kSftLoss,
  kAccuracy,
  kChosenReward,
  kRejectedReward
};
constexpr std::array kPairMetrics{"preference_loss", "sft_loss", "accuracy", "rewards_chosen_mean",
                                  "rewards_rejected_mean"};

double sum_of(std::span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

// What each of a sample's logprobs counts for.
double share(const ScoredSample& sample, bool averages) {
  return averages ? 1 / static_cast<double>(sample.logprobs.size()) : 1;
}

// -log(sigmoid(x)), without overflow.
double logistic_loss(double x) { return std::max(-x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

// The loss is a mean over samples. So that it is also the mean over pairs, both samples of a pair
// carry the pair's loss, whose derivative therefore counts twice.
SampleLoss half_of_pair(const ScoredSample& sample, double loss, double derivative) {
  const size_t tokens = sample.logprobs.size();
  return {std::vector(tokens, static_cast<float>(2 * derivative)),
          std::vector<float>(tokens),
          {.samples = 1, .tokens = static_cast<int64_t>(tokens), .loss = loss, .statistics = {}}};
}

class Dpo final : public Objective {
 public:
  explicit Dpo(const DpoConfig& config) : config_(config) {}

  LogprobPasses passes(bool /*has_several_updates*/) const override { return {.reference = true}; }
  bool is_separable() const override { return true; }
  bool is_token_level() const override { return false; }
  bool needs_whole_groups() const override { return true; }

  void prepare(std::span<Group> groups) override {
    for (Group& group : groups) {
      for (Sample& sample : group.samples) {
        if (!sample.reference_total) sample.reference_total = sum_of(sample.reference_logprobs);
      }
    }
  }

  std::vector<SampleLoss> loss(std::span<const ScoredSample> samples) const override {
    std::vector<SampleLoss> losses;
    for (size_t i = 0; i + 1 < samples.size(); i += 2)
      std::ranges::move(pair_loss(samples[i], samples[i + 1]), std::back_inserter(losses));
    return losses;
  }

  Metrics update_metrics(const LossTotals& totals) const override {
    Metrics metrics = named("train/", totals);
    metrics.merge(totals.metrics(is_token_level()));
    return metrics;
  }

  Metrics validation_metrics(const LossTotals& totals) const override {
    return named("validation-default/", totals);
  }

 private:
  double reward(const ScoredSample& sample) const {
    return (sum_of(sample.logprobs) - sample.sample->reference_total.value()) *
           share(sample, config_.preference_average_log_probs);
  }

  std::array<SampleLoss, 2> pair_loss(const ScoredSample& chosen,
                                      const ScoredSample& rejected) const {
    const auto& [beta, preference_weight, sft_weight, averages, sft_averages] = config_;
    const double margin = beta * (reward(chosen) - reward(rejected));
    const double sft = sft_weight > 0 ? -sum_of(chosen.logprobs) * share(chosen, sft_averages) : 0;
    const double loss = preference_weight * logistic_loss(margin) + sft_weight * sft;
    const double pull = preference_weight * beta / (1 + std::exp(margin));
    std::array halves{
        half_of_pair(chosen, loss,
                     -pull * share(chosen, averages) - sft_weight * share(chosen, sft_averages)),
        half_of_pair(rejected, loss, pull * share(rejected, averages))};
    auto& statistics = halves[0].totals.statistics;
    statistics[kPreferenceLoss].add(logistic_loss(margin));
    statistics[kSftLoss].add(sft);
    statistics[kAccuracy].add(reward(chosen) > reward(rejected) ? 1 : 0);
    statistics[kChosenReward].add(reward(chosen));
    statistics[kRejectedReward].add(reward(rejected));
    return halves;
  }

  Metrics named(const std::string& prefix, const LossTotals& totals) const {
    Metrics metrics{{prefix + "loss", totals.loss / totals.denominator(is_token_level())},
                    {prefix + "num_valid_samples", static_cast<double>(totals.samples) / 2}};
    for (size_t i = 0; i < kPairMetrics.size(); ++i)
      metrics[prefix + kPairMetrics[i]] = totals.statistics[i].mean();
    return metrics;
  }

  DpoConfig config_;
};

}  // namespace

std::unique_ptr<Objective> make_dpo(const DpoConfig& config) {
  return std::make_unique<Dpo>(config);
}

}  // namespace samestep
