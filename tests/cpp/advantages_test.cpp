#include "objectives/advantages.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "core/error.h"
#include "dice.h"

namespace samestep {
namespace {

using Scores = std::vector<std::optional<double>>;

// Samples of one token each.
Group group_of(const Scores& scores, Token prompt = 1) {
  Group group{0, {prompt}, {}};
  for (const auto& score : scores) {
    Sample& sample = group.samples.emplace_back();
    sample.sampler_logprobs = {-1};
    sample.score = score;
    sample.reward = score.value_or(0);
  }
  return group;
}

// Of every token, in order.
std::vector<float> advantages_of(std::vector<Group> groups, const AdvantageConfig& config = {},
                                 const LossConfig& loss = {}) {
  assign_advantages(groups, config, loss);
  std::vector<float> all;
  for (const Group& group : groups) {
    for (const Sample& sample : group.samples) {
      all.insert(all.end(), sample.advantages.begin(), sample.advantages.end());
    }
  }
  return all;
}

void expect_advantages(const std::vector<float>& actual, const std::vector<double>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i], expected[i], 1e-5) << i;
}

AdvantageConfig reinforce() {
  AdvantageConfig config;
  config.estimator = Estimator::kReinforcePlusPlus;
  return config;
}

TEST(Advantages, LeaveOneOutAppliesToTheDeviationToo) {
  expect_advantages(advantages_of({group_of({1, 0, 0, 0})}), {1, -0.57735, -0.57735, -0.57735});
  expect_advantages(advantages_of({group_of({1, 1, 0, 0})}), {1.1547, 1.1547, -1.1547, -1.1547});
}

TEST(Advantages, PairsAreOneApartFromZeroAndSingletonsAreZero) {
  expect_advantages(advantages_of({group_of({3, 1}, 1), group_of({5}, 2)}), {1, -1, 0});
}

TEST(Advantages, ThePlainBaselineIncludesTheSample) {
  AdvantageConfig config;
  config.use_leave_one_out_baseline = false;
  expect_advantages(advantages_of({group_of({1, 0, 0, 0})}, config), {1.5, -0.5, -0.5, -0.5});
  config.normalize_rewards = false;
  expect_advantages(advantages_of({group_of({1, 0, 0, 0})}, config), {0.75, -0.25, -0.25, -0.25});
}

TEST(Advantages, FaultRoundingDoesNotPassForVariance) {
  Scores scores(7, 0.35);
  scores.emplace_back(0);
  const std::vector<float> advantages = advantages_of({group_of(scores)});
  EXPECT_EQ(advantages.back(), -1.0F);
  EXPECT_NEAR(advantages.front(), 1 / std::sqrt(7), 1e-5);
}

TEST(Advantages, NorDoesRoundingInTheRewardsThemselves) {
  EXPECT_EQ(advantages_of({group_of({0.1 + 0.2, 0.3, 0.3, 0})}).back(), -1.0F);
}

TEST(Advantages, FaultEqualRewardsGiveExactlyZero) {
  AdvantageConfig plain;
  plain.use_leave_one_out_baseline = false;
  for (const AdvantageConfig& config : {AdvantageConfig{}, plain, reinforce()}) {
    for (const double reward : {0.1, 0.35, -1e9 / 3}) {
      for (size_t size = 1; size <= 17; ++size) {
        EXPECT_EQ(advantages_of({group_of(Scores(size, reward))}, config), std::vector(size, 0.0F));
      }
    }
  }
}

TEST(Advantages, ABaselineBelongsToItsRow) {
  for (const AdvantageConfig& config : {AdvantageConfig{}, reinforce()})
    expect_advantages(advantages_of({group_of({1, 1}, 7), group_of({0, 0}, 7)}, config),
                      {0, 0, 0, 0});
}

TEST(Advantages, PassOrFailRewardsKeepNemoRlsValues) {
  for (int size = 2; size <= 32; ++size) {
    for (int passed = 1; passed < size; ++passed) {
      Scores scores(passed, 1);
      scores.resize(size, 0);
      const auto nemo = [&](int reward) {
        const double mean = static_cast<double>(passed - reward) / (size - 1);
        if (mean == 0 || mean == 1) return static_cast<float>(reward - mean);
        const double deviation = std::sqrt(mean * (1 - mean) * (size - 1) / (size - 2));
        return static_cast<float>((reward - mean) / (deviation + 1e-6));
      };
      const std::vector<float> advantages = advantages_of({group_of(scores)});
      EXPECT_FLOAT_EQ(advantages.front(), nemo(1)) << passed << " of " << size;
      EXPECT_FLOAT_EQ(advantages.back(), nemo(0)) << passed << " of " << size;
    }
  }
}

// One reward is 1, one is 0, and the others lie in a cluster, from wide to as tight as rounding.
Scores clustered_scores(Dice& dice) {
  const double width = std::pow(10, dice.uniform(-17, 0));
  const double place = dice.pick({0.0, 0.0, 0.5}) * (1 - width);
  Scores scores{1, 0};
  for (int64_t more = dice.between(0, 62); more > 0; --more)
    scores.emplace_back(place + dice.uniform(0, width));
  return scores;
}

TEST(Advantages, AreBoundedAndIgnoreScaleAndShiftButForTheEpsilon) {
  AdvantageConfig plain;
  plain.use_leave_one_out_baseline = false;
  Dice dice(0);
  for (int trial = 0; trial < 3000; ++trial) {
    const AdvantageConfig config = dice.pick({AdvantageConfig{}, plain, reinforce()});
    const Scores scores = clustered_scores(dice);
    const double scale = std::pow(10, dice.pick({dice.uniform(-2, 6), dice.uniform(6, 305)}));
    const double shift = scale * dice.uniform(-100, 100);
    Scores moved = scores;
    Scores tiny = scores;
    for (auto& score : moved) score = *score * scale + shift;
    for (auto& score : tiny) score = *score / scale;
    const std::vector<float> before = advantages_of({group_of(scores)}, config);
    const std::vector<float> after = advantages_of({group_of(moved)}, config);
    const std::vector<float> small = advantages_of({group_of(tiny)}, config);

    const double bound = 2 * std::sqrt(scores.size());
    // The divisor is at least g / 2, which is above range / sqrt(8n). The epsilon adds up to 1e-6.
    const double epsilons_share = 1e-6 * std::sqrt(8 * scores.size()) * (1 + 1 / scale);
    for (size_t i = 0; i < scores.size(); ++i) {
      for (const float advantage : {before[i], after[i], small[i]})
        ASSERT_LT(std::abs(advantage), bound) << trial;
      ASSERT_NEAR(after[i], before[i], 1e-9 + epsilons_share * std::abs(before[i])) << trial;
    }
  }
}

TEST(Advantages, UnscoredSamplesLeaveTheGroupAndMaskedOnesStay) {
  Group group = group_of({3, std::nullopt, 1});
  group.samples[2].masked = true;
  expect_advantages(advantages_of({group}), {1, 0, -1});
  expect_advantages(advantages_of({group_of({std::nullopt, std::nullopt})}, reinforce()), {0, 0});
}

TEST(Advantages, ClippingComesLast) {
  AdvantageConfig config;
  config.advantage_clip_low = -0.5;
  config.advantage_clip_high = 0.75;
  expect_advantages(advantages_of({group_of({1, 0, 0, 0})}, config), {0.75, -0.5, -0.5, -0.5});
}

TEST(Advantages, ReinforceWhitensOverValidTokens) {
  Group group = group_of({1, 0, 0.5});
  group.samples[1].sampler_logprobs = {-1, -1, -1, -1};
  group.samples[2].masked = true;
  // The valid tokens hold 0.5 and four times -0.5: mean -0.3, deviation 0.4.
  expect_advantages(advantages_of({group}, reinforce()), {2, -0.5, -0.5, -0.5, -0.5, 0.75});
}

TEST(Advantages, ReinforceBoundsAMaskedSampleToo) {
  Group group = group_of({1, 0});
  group.samples[1].masked = true;
  expect_advantages(advantages_of({group}, reinforce()), {0, -1});
}

TEST(Advantages, ReinforceMayKeepTheBaseline) {
  const std::vector groups{group_of({1, 1}, 1), group_of({0, 0}, 2)};
  AdvantageConfig config = reinforce();
  expect_advantages(advantages_of(groups, config), {0, 0, 0, 0});
  config.minus_baseline = false;
  expect_advantages(advantages_of(groups, config), {1, 1, -1, -1});
}

TEST(Advantages, ReinforceSubtractsTheClampedKl) {
  LossConfig loss;
  loss.use_kl_in_reward = true;
  loss.reference_policy_kl_penalty = 0.5;
  loss.reference_policy_kl_type = KlType::kK2;
  Group group = group_of({1});
  Sample& sample = group.samples[0];
  sample.sampler_logprobs = {-1, -1, -1, -1};
  EXPECT_THROW(advantages_of({group}, reinforce(), loss), RunError);

  sample.old_logprobs = {-1, -1, -1, -INFINITY};
  sample.reference_logprobs = {-1, -3, -9, -1};
  // The KL is 0, 2 and 32 clamped to 10. That leaves 0, -1 and -5: mean -2, variance 14/3.
  const double deviation = std::sqrt(14.0 / 3);
  std::vector<float> advantages = advantages_of({group}, reinforce(), loss);
  EXPECT_TRUE(std::isfinite(advantages.back()));
  advantages.pop_back();
  expect_advantages(advantages, {2 / deviation, 1 / deviation, -3 / deviation});
}

TEST(Advantages, MetricsWeighTokensAndSkipTheUnscored) {
  std::vector groups{group_of({3, 1, std::nullopt})};
  groups[0].samples[0].sampler_logprobs = {-1, -1, -1};
  assign_advantages(groups, {}, {});
  const Metrics expected{
      {"train/advantages/mean", 0.5}, {"train/advantages/max", 1}, {"train/advantages/min", -1}};
  EXPECT_EQ(advantage_metrics(groups), expected);
}

}  // namespace
}  // namespace samestep
