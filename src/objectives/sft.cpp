#include "objectives/sft.h"

#include <numeric>

namespace samestep {
namespace {

class Sft final : public Objective {
 public:
  LogprobPasses passes(bool /*has_several_updates*/) const override { return {}; }
  bool is_separable() const override { return true; }
  bool is_token_level() const override { return true; }

  std::vector<SampleLoss> loss(std::span<const ScoredSample> samples) const override {
    std::vector<SampleLoss> losses;
    for (const ScoredSample& sample : samples) {
      const std::span<const float> logprobs = sample.logprobs;
      losses.push_back({std::vector<float>(logprobs.size(), -1),
                        std::vector<float>(logprobs.size()),
                        {.samples = 1,
                         .tokens = std::ssize(logprobs),
                         .loss = -std::accumulate(logprobs.begin(), logprobs.end(), 0.0),
                         .statistics = {}}});
    }
    return losses;
  }

  Metrics update_metrics(const LossTotals& totals) const override {
    Metrics metrics = totals.metrics(is_token_level());
    metrics["train/num_unmasked_tokens"] = static_cast<double>(totals.tokens);
    return metrics;
  }

  Metrics validation_metrics(const LossTotals& totals) const override {
    return {{"validation/val_loss", totals.loss / totals.denominator(is_token_level())}};
  }
};

}  // namespace

std::unique_ptr<Objective> make_sft() { return std::make_unique<Sft>(); }

}  // namespace samestep
