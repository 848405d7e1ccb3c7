#include "objectives/distillation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "objectives/mismatch.h"

namespace samestep {
namespace {

constexpr double kLogprobOutsideTop = -100;  // The teacher's, as NeMo RL takes it.

std::vector<double> renormalised(std::span<const float> logprobs) {
  const double most = std::ranges::max(logprobs);
  double total = 0;
  for (const double logprob : logprobs) total += std::exp(logprob - most);
  std::vector<double> values(logprobs.begin(), logprobs.end());
  for (double& value : values) value -= most + std::log(total);
  return values;
}

// One position's divergence. `student` and `gradient` are laid out as a row of ScoredSample::top.
double divergence(std::span<const float> teacher, std::span<const float> student,
                  const DistillationConfig& config, std::span<float> gradient) {
  const size_t k = teacher.size();
  const double forward = config.forward_weight;
  const double reverse = 1 - forward;
  const double outside = config.zero_outside_topk ? reverse : 0;
  const std::vector<double> p = renormalised(teacher);
  const std::vector<double> q = config.zero_outside_topk
                                    ? std::vector<double>(student.begin(), student.end() - 1)
                                    : renormalised(student.first(k));
  // The reverse KL of the whole vocabulary as if all of it lay outside, less what lies inside.
  double loss = outside * (student[k] - kLogprobOutsideTop);
  std::vector<double> derivatives(k);
  for (size_t i = 0; i < k; ++i) {
    const double ratio = reverse * (q[i] - p[i]) - outside * (q[i] - kLogprobOutsideTop);
    loss += forward * std::exp(p[i]) * (p[i] - q[i]) + std::exp(q[i]) * ratio;
    derivatives[i] = std::exp(q[i]) * (ratio + reverse - outside) - forward * std::exp(p[i]);
  }
  const double through_total =
      config.zero_outside_topk ? 0 : std::accumulate(derivatives.begin(), derivatives.end(), 0.0);
  for (size_t i = 0; i < k; ++i)
    gradient[i] = static_cast<float>(derivatives[i] - std::exp(q[i]) * through_total);
  gradient[k] = static_cast<float>(outside);
  return loss;
}

class Distillation final : public Objective {
 public:
  explicit Distillation(const DistillationConfig& config) : config_(config) {}

  // Without old logprobs, a later update's samples would show as a gap.
  LogprobPasses passes(bool has_several_updates) const override {
    return {.old = has_several_updates, .teacher = true};
  }
  bool is_separable() const override { return true; }
  bool is_token_level() const override { return true; }
  int64_t teacher_top_k() const override { return config_.topk_logits_k; }

  std::vector<SampleLoss> loss(std::span<const ScoredSample> samples) const override {
    std::vector<SampleLoss> losses;
    for (const ScoredSample& sample : samples) losses.push_back(sample_loss(sample));
    return losses;
  }

  Metrics update_metrics(const LossTotals& totals) const override {
    return totals.metrics(is_token_level());
  }

  Metrics step_metrics(std::span<Group> groups) override {
    MismatchCheck check(std::nullopt);
    check.judge(groups);
    return check.metrics();
  }

  Metrics validation_metrics(const LossTotals& totals) const override {
    return {{"validation/loss", totals.loss / totals.denominator(is_token_level())}};
  }

 private:
  SampleLoss sample_loss(const ScoredSample& scored) const {
    const size_t tokens = scored.logprobs.size();
    SampleLoss loss{std::vector<float>(tokens),
                    std::vector<float>(tokens),
                    {},
                    std::vector<float>(scored.top.size())};
    if (!scored.sample->counts_in_loss() || tokens == 0) return loss;
    const auto k = static_cast<size_t>(config_.topk_logits_k);
    const std::span<const float> teacher = scored.sample->teacher_top.logprobs;
    for (size_t i = 0; i < tokens; ++i) {
      loss.totals.loss +=
          divergence(teacher.subspan(i * k, k), scored.top.subspan(i * (k + 1), k + 1), config_,
                     std::span(loss.top_gradient).subspan(i * (k + 1), k + 1));
    }
    loss.totals.samples = 1;
    loss.totals.tokens = static_cast<int64_t>(tokens);
    return loss;
  }

  DistillationConfig config_;
};

}  // namespace

std::unique_ptr<Objective> make_distillation(const DistillationConfig& config) {
  return std::make_unique<Distillation>(config);
}

}  // namespace samestep
