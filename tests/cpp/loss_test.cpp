#include "objectives/policy_loss.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "core/error.h"

namespace samestep {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

constexpr float kBase = -3;

// The logprobs whose probabilities are these multiples of exp(kBase).
Floats times(const Doubles& ratios) {
  Floats logprobs;
  for (const double ratio : ratios) logprobs.push_back(kBase + static_cast<float>(std::log(ratio)));
  return logprobs;
}

// The sampler, the old policy and the reference all gave each token kBase.
Sample with_advantages(const Floats& advantages) {
  Sample sample;
  sample.score = 1;
  sample.advantages = advantages;
  sample.sampler_logprobs.assign(advantages.size(), kBase);
  sample.old_logprobs = sample.reference_logprobs = sample.sampler_logprobs;
  return sample;
}

void expect_near(const Floats& actual, const Doubles& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i], expected[i], 1e-5) << i;
}

class Loss : public testing::Test {
 protected:
  Loss() { config.reference_policy_kl_penalty = 0; }

  SampleLoss loss_of(const Sample& sample, const Floats& current) const {
    return sample_loss({&sample, current, current}, config);
  }

  void expect_metrics(const LossTotals& totals, const Metrics& expected) const {
    const Metrics metrics = loss_metrics(totals, config);
    for (const auto& [name, value] : expected) {
      EXPECT_NEAR(metrics.at("train/" + name), value, 1e-5) << name;
    }
  }

  // A sample at ratio 1 and advantage -1, so that its gradient is its importance weights.
  SampleLoss weighted(const Doubles& weights) const {
    Sample sample = with_advantages(Floats(weights.size(), -1));
    sample.old_logprobs = times(weights);
    return loss_of(sample, sample.old_logprobs);
  }

  // Tokens without advantage, for which reference - current is `d`.
  SampleLoss kl_only(const Floats& d) {
    config.reference_policy_kl_penalty = 1;
    Sample sample = with_advantages(Floats(d.size(), 0));
    for (size_t i = 0; i < d.size(); ++i) sample.reference_logprobs[i] += d[i];
    return loss_of(sample, sample.old_logprobs);
  }

  void use_gspo() {
    config.sequence_level_importance_ratios = true;
    config.token_level_loss = false;
  }

  void use_truncation(Truncation type, std::optional<double> low, double high) {
    config.use_importance_sampling_correction = true;
    config.truncated_importance_sampling_type = type;
    config.truncated_importance_sampling_ratio_min = low;
    config.truncated_importance_sampling_ratio = high;
  }

  LossConfig config;
};

TEST_F(Loss, ClippingStopsOnlyTheGradientThatWouldGoFurther) {
  config.ratio_clip_max = 0.28;
  const auto result =
      loss_of(with_advantages({1, 1, 1, -1, -1, -1}), times({0.5, 1.25, 2, 0.5, 1, 2}));
  expect_near(result.gradient, {-0.5, -1.25, 0, 0, 1, 2});
  expect_near(result.unfiltered_gradient, Doubles(6, 0));
  expect_metrics(result.totals, {{"loss", (-0.5 - 1.25 - 1.28 + 0.8 + 1 + 2) / 6},
                                 {"probs_ratio", 7.25 / 6},
                                 {"probs_ratio_min", 0.5},
                                 {"probs_ratio_max", 2},
                                 {"probs_ratio_clamped", 6.41 / 6},
                                 {"probs_ratio_clamped_min", 0.8},
                                 {"probs_ratio_clamped_max", 1.28}});
}

TEST_F(Loss, ARatioOnTheBoundGetsHalfItsGradientAsInPyTorch) {
  config.ratio_clip_min = 0;
  expect_near(loss_of(with_advantages({1, -1}), times({1, 1})).gradient, {-0.5, 0.5});
}

TEST_F(Loss, DualClipCapsNegativeAdvantages) {
  config.ratio_clip_c = 3;
  const auto result = loss_of(with_advantages({-2, -2, 2}), times({2, 5, 5}));
  expect_near(result.gradient, {4, 0, 0});
  EXPECT_NEAR(result.totals.loss, 4 + 6 - 2.4, 1e-5);
}

TEST_F(Loss, GspoSharesOneRatio) {
  use_gspo();
  const auto result =
      loss_of(with_advantages({1, 3}), times({2.2, 0.55}));  // The geometric mean is 1.1.
  expect_near(result.gradient, {-1.1, -1.1});
  expect_metrics(result.totals, {{"loss", -2.2}, {"probs_ratio_max", 1.1}});
  expect_near(loss_of(with_advantages({1, 1}), times({4, 1})).gradient, {0, 0});
}

TEST_F(Loss, ForcingOnPolicyIgnoresTheOldLogprobs) {
  config.force_on_policy_ratio = true;
  config.ratio_clip_min = config.ratio_clip_max = 0;
  const auto result = loss_of(with_advantages({1, -3}), times({5, 5}));
  expect_near(result.gradient, {-1, 3});
  expect_metrics(result.totals, {{"loss", 1}, {"probs_ratio", 1}, {"token_mult_prob_error", 5}});
}

TEST_F(Loss, WithoutTheRatioItIsReinforce) {
  config.disable_ppo_ratio = true;
  const auto result = loss_of(with_advantages({2, -1}), {-0.5, -4});
  expect_near(result.gradient, {-2, 1});
  EXPECT_DOUBLE_EQ(result.totals.loss, 1 - 4);
}

TEST_F(Loss, CispoKeepsTheGradientOfClippedTokens) {
  config.use_cispo = true;
  const Floats current = times({2, 0.5});
  const auto result = loss_of(with_advantages({1, -1}), current);
  expect_near(result.gradient, {-1.2, 0.8});
  EXPECT_NEAR(result.totals.loss, -1.2 * current[0] + 0.8 * current[1], 1e-9);
}

TEST_F(Loss, ImportanceWeightsApplyOnlyWithCorrection) {
  const auto uncorrected = weighted({0.5, 4});
  expect_near(uncorrected.gradient, {1, 1});
  expect_metrics(uncorrected.totals, {{"sampling_importance_ratio", 2.25}});
  config.use_importance_sampling_correction = true;
  expect_near(weighted({0.5, 4}).gradient, {0.5, 4});
}

TEST_F(Loss, TisClampsAndIcepopZeroes) {
  use_truncation(Truncation::kTis, {}, 2);
  expect_near(weighted({0.1, 1, 4}).gradient, {0.1, 1, 2});
  use_truncation(Truncation::kTis, 0.5, 2);
  expect_near(weighted({0.1, 1, 4}).gradient, {0.5, 1, 2});
  use_truncation(Truncation::kIcepop, 0.5, 2);
  const auto result = weighted({0.1, 1.5, 4});
  expect_near(result.gradient, {0, 1.5, 0});
  expect_metrics(result.totals, {{"is_oob_ratio", 2.0 / 3}, {"sampling_importance_ratio", 0.5}});
}

TEST_F(Loss, SeqMaskTisJudgesWholeSamples) {
  use_truncation(Truncation::kSeqMaskTis, 0.5, 2);
  auto kept = weighted({0.25, 4, 1});
  const auto dropped = weighted({1, 9});
  expect_near(kept.gradient, {0.25, 4, 1});
  expect_near(dropped.gradient, {0, 0});
  expect_metrics(kept.totals += dropped.totals, {{"is_oob_ratio", 0.5}, {"global_valid_toks", 5}});
}

TEST_F(Loss, GspoWeighsByTheProductUnlessItOverflows) {
  use_gspo();
  config.use_importance_sampling_correction = true;
  auto result = weighted({2, 3});
  const auto overflowing = weighted(Doubles(100, 3));
  expect_near(result.gradient, {3, 3});
  expect_near(overflowing.gradient, Doubles(100, 0));
  expect_metrics(result.totals += overflowing.totals, {{"sampling_importance_ratio", 3}});
}

TEST_F(Loss, KlCarriesTheGradientOfItsWeight) {
  const auto k3 = kl_only({0.5, -2});
  expect_near(k3.unfiltered_gradient, {-0.5, 2});
  expect_near(k3.gradient, {0, 0});
  expect_metrics(k3.totals, {{"kl_penalty", (std::exp(0.5) - 1.5 + std::exp(-2) + 1) / 2}});
  config.reference_policy_kl_type = KlType::kK2;
  expect_near(kl_only({0.5, -2}).unfiltered_gradient, {0.125 - 0.5, 2 + 2});
  config.reference_policy_kl_type = KlType::kK1;
  expect_near(kl_only({0.5, -2}).unfiltered_gradient, {-0.5 + 1, 2 + 1});
}

TEST_F(Loss, EitherKlClampStopsTheWholeGradient) {
  config.reference_policy_kl_type = KlType::kK1;
  const auto output = kl_only({-15});
  EXPECT_EQ(output.totals.loss, 10);
  EXPECT_EQ(output.unfiltered_gradient[0], 0);

  config.kl_output_clamp_value.reset();
  const auto input = kl_only({-25});
  EXPECT_EQ(input.totals.loss, 20);
  EXPECT_EQ(input.unfiltered_gradient[0], 0);

  config.kl_input_clamp_value.reset();
  EXPECT_EQ(kl_only({-25}).unfiltered_gradient[0], 26);
}

TEST_F(Loss, KlReadsTheUnfilteredLogprobs) {
  config.reference_policy_kl_penalty = 0.1;
  const Sample sample = with_advantages({2});
  const auto result = sample_loss({&sample, Floats{kBase}, Floats{kBase - 1}}, config);
  expect_near(result.gradient, {-2});
  expect_near(result.unfiltered_gradient, {-0.1});
  const double kl = std::exp(1) - 2;
  expect_metrics(result.totals, {{"kl_penalty", kl}, {"loss", -2 + 0.1 * kl}});
}

TEST_F(Loss, KlInTheRewardLeavesTheLoss) {
  config.use_kl_in_reward = true;
  EXPECT_EQ(kl_only({1}).totals.loss, 0);
  EXPECT_TRUE(config.needs_reference());
}

// Differences cannot see a stop-gradient, so CISPO, the forced ratio, the default KL weight and the
// KL input clamp are derived by hand above.
TEST_F(Loss, GradientsMatchFiniteDifferences) {
  std::mt19937 random(1);
  const auto around = [&](float centre, float radius) {
    Floats values(6);
    for (float& value : values) {
      value = centre + radius * (static_cast<float>(random() % 2001) / 1000 - 1);
    }
    return values;
  };
  for (int variant = 0; variant < 144; ++variant) {
    SCOPED_TRACE(variant);
    config = {};
    config.reference_policy_kl_penalty = 0.3;
    config.use_on_policy_kl_approximation = true;
    config.kl_output_clamp_value = 1;
    config.reference_policy_kl_type = static_cast<KlType>(variant % 3);
    config.token_level_loss = variant / 3 % 4 == 0;
    config.sequence_level_importance_ratios = variant / 3 % 4 == 2;
    config.disable_ppo_ratio = variant / 3 % 4 == 3;
    if (variant / 12 % 2 == 1) config.ratio_clip_c = 1.5;
    if (variant / 24 < 3) use_truncation(static_cast<Truncation>(variant / 24), 0.7, 1.4);

    Sample sample = with_advantages(around(0, 2));
    sample.sampler_logprobs = around(kBase, 0.5);
    sample.reference_logprobs = around(kBase, 2);
    Floats current = around(kBase, 0.7F);
    Floats unfiltered = around(kBase, 0.7F);
    const SampleLoss result = sample_loss({&sample, current, unfiltered}, config);

    const auto slope = [&](float& input) {
      constexpr float kStep = 1.0F / 65536;
      const float centre = input;
      input = centre + kStep;
      const double above = sample_loss({&sample, current, unfiltered}, config).totals.loss;
      input = centre - kStep;
      const double below = sample_loss({&sample, current, unfiltered}, config).totals.loss;
      input = centre;
      return (above - below) / (2 * kStep);
    };
    for (size_t i = 0; i < current.size(); ++i) {
      EXPECT_NEAR(result.gradient[i], slope(current[i]), 1e-6);
      EXPECT_NEAR(result.unfiltered_gradient[i], slope(unfiltered[i]), 1e-6);
    }
  }
}

TEST_F(Loss, DiagnosticsCompareTheSamplerWithTheOldPolicy) {
  const double ln2 = std::log(2);
  const auto f = [](double ratio) { return ratio - std::log(ratio) - 1; };
  expect_metrics(weighted({2}).totals, {{"token_mult_prob_error", 2},
                                        {"gen_kl_error", 1 - ln2},
                                        {"policy_kl_error", ln2 - 0.5},
                                        {"js_divergence_error", (f(4.0 / 3) + f(2.0 / 3)) / 2},
                                        {"approx_entropy", -2 * (kBase + ln2)}});
  const Metrics agreed = loss_metrics(weighted({1, 1, 1}).totals, config);
  EXPECT_EQ(agreed.at("train/token_mult_prob_error"), 1);
  EXPECT_EQ(agreed.at("train/js_divergence_error"), 0);
}

TEST_F(Loss, ShortAndLongSamplesWeighByTheirTokens) {
  const auto expect_shares = [&](double short_share) {
    const auto few = loss_of(with_advantages(Floats(2, -1)), Floats(2, kBase));
    const auto many = loss_of(with_advantages(Floats(200, -1)), Floats(200, kBase));
    LossTotals totals = few.totals;
    totals += many.totals;
    EXPECT_NEAR(2 * few.gradient[0] / totals.denominator(config.token_level_loss), short_share,
                1e-7);
    EXPECT_NEAR(200 * many.gradient[0] / totals.denominator(config.token_level_loss),
                1 - short_share, 1e-7);
  };
  expect_shares(2.0 / 202);
  config.token_level_loss = false;
  expect_shares(0.5);
}

TEST_F(Loss, AnySplitGivesTheSameMetrics) {
  use_truncation(Truncation::kTis, 0.5, 2);
  config.reference_policy_kl_penalty = 0.1;
  const auto whole = loss_metrics(weighted({0.1, 1.5, 3, 0.7, 1}).totals, config);
  LossTotals parts;
  parts += weighted({3, 0.7, 1}).totals;
  parts += LossTotals{};
  parts += weighted({0.1, 1.5}).totals;
  EXPECT_EQ(parts.samples, 2);
  parts.samples = 1;
  for (const auto& [name, value] : loss_metrics(parts, config)) {
    EXPECT_NEAR(value, whole.at(name), 1e-12) << name;
  }
}

TEST_F(Loss, FaultMaskedAndUnscoredSamplesContributeNothing) {
  Sample masked = with_advantages({1, 1});
  masked.masked = true;
  Sample unscored = with_advantages({1, 1});
  unscored.score.reset();
  LossTotals totals = loss_of(with_advantages({3}), {kBase}).totals;
  const Metrics alone = loss_metrics(totals, config);
  for (const Sample& sample : {masked, unscored}) {
    const auto result = loss_of(sample, {NAN, -1});
    expect_near(result.gradient, {0, 0});
    totals += result.totals;
  }
  EXPECT_EQ(loss_metrics(totals, config), alone);
  EXPECT_EQ(totals.denominator(config.token_level_loss), 1 + 1e-8);
}

TEST_F(Loss, AnEmptyBatchReportsZeros) {
  use_gspo();
  use_truncation(Truncation::kTis, 0.5, 2);
  const LossTotals totals = loss_of(with_advantages({1}), {-INFINITY}).totals;
  EXPECT_TRUE(totals.empty());
  for (const auto& [name, value] : loss_metrics(totals, config)) {
    EXPECT_EQ(value, name == "train/tokens_outside_filter" ? 1 : 0) << name;
  }
}

TEST_F(Loss, TokensOutsideTheFilterAreMaskedAndCounted) {
  use_gspo();
  config.reference_policy_kl_penalty = 0.1;
  Sample sample = with_advantages({2, 2, 2});
  sample.old_logprobs[0] = -INFINITY;
  const auto result = sample_loss({&sample, Floats{-1, -INFINITY, kBase}, Floats(3, -4)}, config);
  expect_near(result.gradient, {0, 0, -2});
  expect_near(result.unfiltered_gradient, {0, 0, -0.1});
  expect_metrics(
      result.totals,
      {{"tokens_outside_filter", 2}, {"global_valid_toks", 1}, {"token_mult_prob_error", 1}});
}

TEST_F(Loss, NanIsNotClippedAway) {
  config.ratio_clip_c = 3;
  const auto result = loss_of(with_advantages({-1, 1}), {NAN, kBase});
  EXPECT_TRUE(std::isnan(result.gradient[0]));
  EXPECT_TRUE(std::isnan(result.totals.loss));
  EXPECT_TRUE(std::isnan(loss_metrics(result.totals, config).at("train/probs_ratio_max")));
}

TEST_F(Loss, LogprobsOfTheWrongLengthAreRefused) {
  EXPECT_THROW(loss_of(with_advantages({1, 1}), {kBase}), RunError);
}

TEST_F(Loss, BackwardIsNeededForAnAdvantageOrAKlTerm) {
  Sample sample = with_advantages({0, 0});
  EXPECT_FALSE(needs_backward(sample, config));
  EXPECT_TRUE(needs_backward(with_advantages({0, -1}), config));
  config.reference_policy_kl_penalty = 0.01;
  EXPECT_TRUE(needs_backward(sample, config));
  sample.masked = true;
  EXPECT_FALSE(needs_backward(sample, config));
}

TEST_F(Loss, UpdatesCombineAndEmptyOnesOnlyCount) {
  const auto update = [](double value, double tokens) {
    return Metrics{{"train/loss", value},
                   {"train/probs_ratio_min", value},
                   {"train/probs_ratio_max", value},
                   {"train/grad_norm", value},
                   {"train/global_valid_toks", tokens},
                   {"train/tokens_outside_filter", 1}};
  };
  const Metrics expected{
      {"train/loss", 4},      {"train/probs_ratio_min", 1},    {"train/probs_ratio_max", 8},
      {"train/grad_norm", 3}, {"train/global_valid_toks", 60}, {"train/tokens_outside_filter", 4}};
  EXPECT_EQ(combine_updates(std::vector{update(1, 10), update(8, 20), update(3, 30), update(0, 0)}),
            expected);
  EXPECT_EQ(combine_updates(std::vector{update(0, 0)}), update(0, 0));
}

}  // namespace
}  // namespace samestep
