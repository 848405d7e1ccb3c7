#include "objectives/policy_loss.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"

namespace samestep {
namespace {

// A value with its derivative with respect to one logprob, so that the loss reads as its formula.
// Where there is no derivative these choose as PyTorch does. NaN in the first argument is kept.
struct Dual {
  double value = 0;
  double slope = 0;
};

Dual operator*(double a, Dual b) { return {a * b.value, a * b.slope}; }

Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}

Dual max(Dual a, Dual b) {
  if (a.value == b.value) return {a.value, (a.slope + b.slope) / 2};
  return a.value < b.value ? b : a;
}

Dual min(Dual a, Dual b) { return -1 * max(-1 * a, -1 * b); }

// Flat on the bounds too.
Dual clamp(Dual x, double low, double high) {
  if (x.value <= low) return {low, 0};
  return x.value >= high ? Dual{high, 0} : x;
}

// Indices into LossTotals::statistics. Each gets a value for every valid token. The last two get
// one for every sample instead, where the importance weight is per sample.
enum Statistic : uint8_t {
  kKlPenalty,
  kRatio,
  kClampedRatio,
  kMultProbError,
  kGenKlError,
  kPolicyKlError,
  kJsDivergenceError,
  kApproximateEntropy,
  kEntropy,
  kImportanceWeight,
  kOutOfBounds
};

void require_length(std::span<const float> values, const Sample& sample, const char* name) {
  if (values.size() == sample.sampler_logprobs.size()) return;
  throw RunError("a sample of ", sample.sampler_logprobs.size(), " generated tokens has ",
                 values.size(), " ", name);
}

std::vector<ValidToken> valid_tokens(const Sample& sample, std::span<const float> current,
                                     const LossConfig& config) {
  require_length(current, sample, "current logprobs");
  require_length(sample.old_logprobs, sample, "old logprobs");
  require_length(sample.advantages, sample, "advantages");
  std::vector<ValidToken> tokens;
  tokens.reserve(current.size());
  for (size_t i = 0; i < current.size(); ++i) {
    const float old = config.force_on_policy_ratio ? current[i] : sample.old_logprobs[i];
    if (outside_filter(current[i]) || outside_filter(old)) continue;
    tokens.push_back({.index = i,
                      .sampler = sample.sampler_logprobs[i],
                      .old = old,
                      .current = current[i],
                      .advantage = sample.advantages[i]});
  }
  return tokens;
}

// A weight that is not finite becomes 0. That is judged in FP32, which the gradient has to fit.
double weight_from(double log_weight) {
  const double weight = std::exp(log_weight);
  return weight <= std::numeric_limits<float>::max() ? weight : 0;
}

void truncate_weights(std::span<ValidToken> tokens, double geometric_mean, const LossConfig& config,
                      Summary& out_of_bounds) {
  const auto type = config.truncated_importance_sampling_type;
  if (!type) return;
  const double low = config.truncated_importance_sampling_ratio_min.value_or(0);
  const double high = config.truncated_importance_sampling_ratio.value_or(HUGE_VAL);
  const auto keeps = [&](double weight) {
    const bool inside = low <= weight && weight <= high;
    out_of_bounds.add(inside ? 0 : 1);
    return inside;
  };

  if (type == Truncation::kSeqMaskTis) {
    if (keeps(geometric_mean)) return;
    for (ValidToken& token : tokens) token.weight = 0;
    return;
  }
  for (ValidToken& token : tokens) {
    if (keeps(token.weight)) continue;
    token.weight = type == Truncation::kTis ? std::clamp(token.weight, low, high) : 0;
  }
}

void assign_weights(std::span<ValidToken> tokens, double scale, const LossConfig& config,
                    LossTotals& totals) {
  Summary log_weights;
  for (const ValidToken& token : tokens) log_weights.add(token.old - token.sampler);
  const bool shared = config.sequence_level_importance_ratios;
  for (ValidToken& token : tokens) {
    token.weight = weight_from(shared ? log_weights.sum() : token.old - token.sampler);
  }
  truncate_weights(tokens, std::exp(log_weights.mean()), config, totals.statistics[kOutOfBounds]);
  for (const ValidToken& token : shared ? tokens.first(1) : tokens) {
    totals.statistics[kImportanceWeight].add(token.weight);
  }
  for (ValidToken& token : tokens)
    token.weight = scale * (config.has_importance_weights() ? token.weight : 1);
}

// One token's policy loss. The slope is with respect to `log_ratio`.
Dual surrogate(const ValidToken& token, double log_ratio, const LossConfig& config,
               LossTotals& totals) {
  const Dual logprob{token.current, 1};
  Dual ratio{std::exp(log_ratio), std::exp(log_ratio)};
  Dual clamped = clamp(ratio, 1 - config.ratio_clip_min, 1 + config.ratio_clip_max);
  if (config.force_on_policy_ratio) {
    clamped = ratio;
  } else if (config.disable_ppo_ratio) {
    ratio = clamped = logprob;
  }
  totals.statistics[kRatio].add(ratio.value);
  totals.statistics[kClampedRatio].add(clamped.value);

  const double advantage = token.advantage;
  if (config.use_cispo) return -advantage * clamped.value * logprob;
  const Dual loss = max(-advantage * ratio, -advantage * clamped);
  if (config.ratio_clip_c && advantage < 0)
    return min(loss, {-advantage * *config.ratio_clip_c, 0});
  return loss;
}

void add_policy_term(std::span<const ValidToken> tokens, const LossConfig& config,
                     SampleLoss& result) {
  // GSPO's tokens share the mean log ratio, so they share the mean slope too.
  const bool shared = config.sequence_level_importance_ratios && !config.force_on_policy_ratio &&
                      !config.disable_ppo_ratio;
  Summary log_ratios, slopes;
  for (const ValidToken& token : tokens) log_ratios.add(token.current - token.old);

  for (const ValidToken& token : tokens) {
    const double log_ratio = shared ? log_ratios.mean() : token.current - token.old;
    const Dual loss = token.weight * surrogate(token, log_ratio, config, result.totals);
    result.totals.loss += loss.value;
    result.gradient[token.index] = static_cast<float>(loss.slope);
    slopes.add(loss.slope);
  }
  if (!shared) return;
  for (const ValidToken& token : tokens) {
    result.gradient[token.index] = static_cast<float>(slopes.mean());
  }
}

Dual clamp_within(Dual x, std::optional<double> bound) {
  return bound ? clamp(x, -*bound, *bound) : x;
}

// One token's KL penalty. The slope is with respect to `current`, which is unfiltered here.
Dual kl_penalty(double current, double reference, double sampler, const LossConfig& config) {
  const Dual unclamped{reference - current, -1};
  const Dual d = clamp_within(unclamped, config.kl_input_clamp_value);
  const KlType type = config.reference_policy_kl_type;
  const Dual estimate{kl_estimate(type, d.value), kl_slope(type, d.value) * d.slope};

  // Even a weight of 1 has a slope: the token was drawn from the policy being differentiated.
  const double u = config.use_on_policy_kl_approximation ? weight_from(current - sampler) : 1;
  const Dual weight{u, d.value == unclamped.value ? u : 0};
  return clamp_within(weight * estimate, config.kl_output_clamp_value);
}

void add_kl_term(std::span<const ValidToken> tokens, double scale, const Sample& sample,
                 std::span<const float> current, const LossConfig& config, SampleLoss& result) {
  const double beta = config.kl_loss_weight();
  if (beta == 0 && !config.takes_over(&CustomLoss::reads_reference)) return;
  require_length(current, sample, "unfiltered logprobs");
  require_length(sample.reference_logprobs, sample, "reference logprobs");
  for (const ValidToken& token : tokens) {
    const size_t i = token.index;
    const Dual kl =
        scale * kl_penalty(current[i], sample.reference_logprobs[i], token.sampler, config);
    result.totals.statistics[kKlPenalty].add(kl.value);
    result.totals.loss += beta * kl.value;
    result.unfiltered_gradient[i] = static_cast<float>(beta * kl.slope);
  }
}

// Where only the entropy is asked for, a row of ScoredSample::top is minus the entropy.
void add_entropy_term(std::span<const ValidToken> tokens, double scale, const ScoredSample& scored,
                      const LossConfig& config, SampleLoss& result) {
  if (!config.needs_entropy()) return;
  require_length(scored.top, *scored.sample, "entropies");
  const double weight =
      config.takes_over(&CustomLoss::reads_entropy) ? 0 : scale * config.entropy_bonus;
  for (const ValidToken& token : tokens) {
    result.totals.statistics[kEntropy].add(-scored.top[token.index]);
    result.totals.loss += weight * scored.top[token.index];
    result.top_gradient[token.index] = static_cast<float>(weight);
  }
}

// Only the gap between the two logprobs matters, and working from it cannot underflow.
double js_divergence(double gap) {
  const double larger = -std::log1p(std::expm1(-std::abs(gap)) / 2);  // Over the mixture's.
  const double smaller = larger - std::abs(gap);
  return (kl_estimate(KlType::kK3, larger) + kl_estimate(KlType::kK3, smaller)) / 2;
}

void add_diagnostics(std::span<const ValidToken> tokens, const LossConfig& config,
                     LossTotals& totals) {
  const KlType type = config.reference_policy_kl_type;
  for (const ValidToken& token : tokens) {
    if (config.custom) totals.statistics[kRatio].add(std::exp(token.current - token.old));
    const double gap = token.old - token.sampler;
    totals.statistics[kMultProbError].add(std::exp(std::abs(gap)));
    totals.statistics[kGenKlError].add(kl_estimate(type, gap));
    totals.statistics[kPolicyKlError].add(kl_estimate(type, -gap));
    totals.statistics[kJsDivergenceError].add(js_divergence(gap));
    totals.statistics[kApproximateEntropy].add(-std::exp(token.current - token.sampler) *
                                               token.current);
  }
}

}  // namespace

PartialLoss without_policy_term(const ScoredSample& scored, const LossConfig& config) {
  const Sample& sample = *scored.sample;
  PartialLoss partial;
  auto& [result, tokens] = partial;
  result.gradient.resize(scored.logprobs.size());
  result.unfiltered_gradient.resize(scored.logprobs.size());
  result.top_gradient.resize(scored.top.size());
  if (!sample.counts_in_loss()) return partial;

  tokens = valid_tokens(sample, scored.logprobs, config);
  result.totals.tokens = std::ssize(tokens);
  result.totals.tokens_outside_filter = std::ssize(scored.logprobs) - std::ssize(tokens);
  if (tokens.empty()) return partial;
  result.totals.samples = 1;

  const int64_t length = config.constant_length.value_or(std::ssize(tokens));
  const double scale = config.is_token_level() ? 1 : 1 / static_cast<double>(length);
  assign_weights(tokens, scale, config, result.totals);
  add_kl_term(tokens, scale, sample, scored.unfiltered_logprobs, config, result);
  add_entropy_term(tokens, scale, scored, config, result);
  add_diagnostics(tokens, config, result.totals);
  return partial;
}

SampleLoss sample_loss(const ScoredSample& scored, const LossConfig& config) {
  PartialLoss partial = without_policy_term(scored, config);
  add_policy_term(partial.tokens, config, partial.loss);
  return std::move(partial.loss);
}

bool needs_backward(const Sample& sample, const LossConfig& config) {
  if (!sample.counts_in_loss()) return false;
  return config.kl_loss_weight() != 0 || config.takes_over(&CustomLoss::reads_reference) ||
         config.needs_entropy() ||
         std::ranges::any_of(sample.advantages, [](float advantage) { return advantage != 0; });
}

Metrics loss_metrics(const LossTotals& totals, const LossConfig& config) {
  const auto& of = totals.statistics;
  Metrics metrics = totals.metrics(config.is_token_level());
  metrics.insert({
      {"train/kl_penalty", of[kKlPenalty].sum() / totals.denominator(config.is_token_level())},
      {"train/probs_ratio", of[kRatio].mean()},
      {"train/probs_ratio_min", of[kRatio].min()},
      {"train/probs_ratio_max", of[kRatio].max()},
      {"train/token_mult_prob_error", of[kMultProbError].mean()},
      {"train/gen_kl_error", of[kGenKlError].mean()},
      {"train/policy_kl_error", of[kPolicyKlError].mean()},
      {"train/js_divergence_error", of[kJsDivergenceError].mean()},
      {"train/sampling_importance_ratio", of[kImportanceWeight].mean()},
      {"train/approx_entropy", of[kApproximateEntropy].mean()},
  });
  if (!config.custom) {
    metrics.insert({{"train/probs_ratio_clamped", of[kClampedRatio].mean()},
                    {"train/probs_ratio_clamped_min", of[kClampedRatio].min()},
                    {"train/probs_ratio_clamped_max", of[kClampedRatio].max()}});
  }
  if (config.needs_entropy()) metrics["train/entropy"] = of[kEntropy].mean();
  if (config.truncated_importance_sampling_type)
    metrics["train/is_oob_ratio"] = of[kOutOfBounds].mean();
  return metrics;
}

}  // namespace samestep
