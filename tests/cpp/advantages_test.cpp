#include "rl/advantages.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "core/error.h"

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

void expect_near(const std::vector<float>& actual, const std::vector<double>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i], expected[i], 1e-5) << i;
}

AdvantageConfig reinforce() {
  AdvantageConfig config;
  config.estimator = Estimator::kReinforcePlusPlus;
  return config;
}

TEST(Advantages, LeaveOneOutAppliesToTheDeviationToo) {
  expect_near(advantages_of({group_of({1, 0, 0, 0})}), {1, -0.57735, -0.57735, -0.57735});
  expect_near(advantages_of({group_of({1, 1, 0, 0})}), {1.1547, 1.1547, -1.1547, -1.1547});
}

TEST(Advantages, PairsAreNotNormalisedAndSingletonsAreZero) {
  expect_near(advantages_of({group_of({3, 1}, 1), group_of({5}, 2)}), {2, -2, 0});
}

TEST(Advantages, ThePlainBaselineIncludesTheSample) {
  AdvantageConfig config;
  config.use_leave_one_out_baseline = false;
  expect_near(advantages_of({group_of({1, 0, 0, 0})}, config), {1.5, -0.5, -0.5, -0.5});
  config.normalize_rewards = false;
  expect_near(advantages_of({group_of({1, 0, 0, 0})}, config), {0.75, -0.25, -0.25, -0.25});
}

TEST(Advantages, FaultRoundingDoesNotPassForVariance) {
  Scores scores(7, 0.35);
  scores.emplace_back(0);
  const std::vector<float> advantages = advantages_of({group_of(scores)});
  EXPECT_EQ(advantages.back(), -0.35F);
  EXPECT_NEAR(advantages.front(), 1 / std::sqrt(7), 1e-5);
}

TEST(Advantages, NorDoesRoundingInTheRewardsThemselves) {
  EXPECT_EQ(advantages_of({group_of({0.1 + 0.2, 0.3, 0.3, 0})}).back(), -0.3F);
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

TEST(Advantages, IdenticalPromptsMerge) {
  expect_near(advantages_of({group_of({1, 1}, 7), group_of({1, 1}, 8), group_of({0, 0}, 7)}),
              {1.1547, 1.1547, 0, 0, -1.1547, -1.1547});
}

TEST(Advantages, UnscoredSamplesLeaveTheGroupAndMaskedOnesStay) {
  Group group = group_of({3, std::nullopt, 1});
  group.samples[2].masked = true;
  expect_near(advantages_of({group}), {2, 0, -2});
  expect_near(advantages_of({group_of({std::nullopt, std::nullopt})}, reinforce()), {0, 0});
}

TEST(Advantages, ClippingComesLast) {
  AdvantageConfig config;
  config.advantage_clip_low = -0.5;
  config.advantage_clip_high = 0.75;
  expect_near(advantages_of({group_of({1, 0, 0, 0})}, config), {0.75, -0.5, -0.5, -0.5});
}

TEST(Advantages, ReinforceWhitensOverValidTokens) {
  Group group = group_of({1, 0, 0.5});
  group.samples[1].sampler_logprobs = {-1, -1, -1, -1};
  group.samples[2].masked = true;
  // The valid tokens hold 0.5 and four times -0.5: mean -0.3, deviation 0.4.
  expect_near(advantages_of({group}, reinforce()), {2, -0.5, -0.5, -0.5, -0.5, 0.75});
}

TEST(Advantages, ReinforceMayKeepTheBaseline) {
  const std::vector groups{group_of({1, 1}, 1), group_of({0, 0}, 2)};
  AdvantageConfig config = reinforce();
  expect_near(advantages_of(groups, config), {0, 0, 0, 0});
  config.minus_baseline = false;
  expect_near(advantages_of(groups, config), {1, 1, -1, -1});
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
  expect_near(advantages, {2 / deviation, 1 / deviation, -3 / deviation});
}

TEST(Advantages, MetricsWeighTokensAndSkipTheUnscored) {
  std::vector groups{group_of({3, 1, std::nullopt})};
  groups[0].samples[0].sampler_logprobs = {-1, -1, -1};
  assign_advantages(groups, {}, {});
  const Metrics expected{
      {"train/advantages/mean", 1}, {"train/advantages/max", 2}, {"train/advantages/min", -2}};
  EXPECT_EQ(advantage_metrics(groups), expected);
}

}  // namespace
}  // namespace samestep
