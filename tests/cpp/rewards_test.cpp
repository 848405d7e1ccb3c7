#include "objectives/rewards.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

namespace samestep {
namespace {

Sample sample_of(std::optional<double> score, int64_t length = 1, Finish finish = Finish::kStop) {
  Sample sample;
  sample.tokens.resize(length);
  sample.sampler_logprobs.resize(length);
  sample.turns = {{0, length}};
  sample.finish = finish;
  sample.score = score;
  return sample;
}

// Two turns of 3 and 4 tokens, with 5 of the environment's between them.
Sample two_turns(double score) {
  Sample sample = sample_of(score, 7);
  sample.tokens.resize(12);
  sample.turns = {{0, 3}, {8, 12}};
  return sample;
}

std::vector<double> rewards_of(std::vector<Sample> samples, const RewardScaling& scaling,
                               const RewardShaping& shaping) {
  Group group{0, {1}, std::move(samples)};
  assign_rewards(group, scaling, shaping);
  std::vector<double> rewards;
  rewards.reserve(group.samples.size());
  for (const Sample& sample : group.samples) rewards.push_back(sample.reward);
  return rewards;
}

constexpr RewardScaling kToSigned{.enabled = true, .target_min = -1};
constexpr RewardShaping kRamp{true, 4, 0.5, 10, std::nullopt};

TEST(Rewards, AreTheScoresByDefault) {
  EXPECT_EQ(rewards_of({sample_of(7.5, 600), sample_of(-2)}, {}, {}), std::vector({7.5, -2.0}));
}

TEST(Rewards, ScalingClampsAndThenMaps) {
  EXPECT_EQ(rewards_of({sample_of(-3), sample_of(0.25), sample_of(9)}, kToSigned, {}),
            std::vector({-1.0, -0.5, 1.0}));
}

TEST(Rewards, TheOverlongRampHasNoFloor) {
  EXPECT_EQ(
      rewards_of({sample_of(1, 6), sample_of(1, 7), sample_of(1, 10), sample_of(1, 18)}, {}, kRamp),
      std::vector({1.0, 0.875, 0.5, -0.5}));
}

TEST(Rewards, TheRampMeasuresTheFirstTurnOnly) {
  EXPECT_EQ(rewards_of({two_turns(1)}, {}, kRamp), std::vector({1.0}));
}

TEST(Rewards, ShapingFollowsScalingAndSparesTheUnscored) {
  EXPECT_EQ(rewards_of({sample_of(0, 10), sample_of({}, 10)}, kToSigned, kRamp),
            std::vector({-1.5, 0.0}));
}

TEST(Rewards, TheStopPenaltyReplacesTheRamp) {
  RewardShaping shaping = kRamp;
  shaping.stop_properly_penalty_coef = 0.25;
  EXPECT_EQ(rewards_of({sample_of(2, 10), sample_of(2, 10, Finish::kLength)}, {}, shaping),
            std::vector({2.0, 0.5}));
}

TEST(Rewards, SignalNeedsTwoDifferentScores) {
  Group group{0, {1}, std::vector(7, sample_of(0.35))};
  group.samples.push_back(sample_of(0.35, 10));
  group.samples.push_back(sample_of({}));
  assign_rewards(group, {}, kRamp);
  EXPECT_FALSE(has_signal(group, {}));
  group.samples.push_back(sample_of(0.3500001));
  EXPECT_TRUE(has_signal(group, {}));
  EXPECT_FALSE(has_signal({0, {1}, {sample_of({})}}, {}));
}

TEST(Rewards, RoundingIsNoSignal) {
  EXPECT_FALSE(has_signal({0, {1}, {sample_of(0.1 + 0.2), sample_of(0.3)}}, {}));
}

TEST(Rewards, ScalingCanEraseSignal) {
  const Group group{0, {1}, {sample_of(2), sample_of(3)}};
  EXPECT_TRUE(has_signal(group, {}));
  EXPECT_FALSE(has_signal(group, kToSigned));
}

TEST(Rewards, MetricsDescribeTheRollout) {
  std::vector<Group> groups{{0, {1, 2}, {sample_of(1, 2), sample_of({}, 5, Finish::kLength)}},
                            {1, {1, 2, 3, 4}, {two_turns(0.5), sample_of(0, 2)}}};
  for (Group& group : groups) assign_rewards(group, {}, {});
  const Metrics expected{
      {"train/reward", 0.5},
      {"train/total_reward/mean", 0.5},
      {"train/unscored_samples", 1},
      {"train/mean_prompt_length", 3},
      {"train/mean_gen_tokens_per_sample", 4},
      {"train/max_gen_tokens_per_sample", 7},
      {"train/mean_total_tokens_per_sample", 8.25},
      {"train/total_num_tokens", 33},
      {"train/avg_turns_per_sample", 1.25},
      {"train/truncation_rate", 0.25},
      {"train/natural_termination_rate", 0.75},
  };
  EXPECT_EQ(rollout_metrics(groups), expected);
  for (const auto& [name, value] : rollout_metrics({})) EXPECT_EQ(value, 0) << name;
}

}  // namespace
}  // namespace samestep
