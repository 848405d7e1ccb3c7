#include "objectives/mismatch.h"

#include <gtest/gtest.h>

#include <cmath>
#include <utility>
#include <vector>

namespace samestep {
namespace {

// The sampler gave each token -2.
Sample with_logprobs(std::vector<float> old_logprobs, double reward = 0) {
  Sample sample;
  sample.sampler_logprobs.assign(old_logprobs.size(), -2);
  sample.old_logprobs = std::move(old_logprobs);
  sample.score = sample.reward = reward;
  return sample;
}

Metrics compare(Group& group, std::optional<double> threshold) {
  MismatchCheck check(threshold);
  check.judge({&group, 1});
  return check.metrics();
}

TEST(Mismatch, AgreementIsExact) {
  Group group{0, {1}, {with_logprobs({-2, -2, -2})}};
  const Metrics metrics = compare(group, 1);
  EXPECT_FALSE(group.samples[0].masked);
  EXPECT_EQ(metrics.at("train/max_logprob_gap"), 0);
  EXPECT_EQ(metrics.at("train/max_seq_mult_prob_error"), 1);
}

TEST(Mismatch, MasksAboveTheThreshold) {
  Group group{
      0,
      {1},
      {with_logprobs({-2}), with_logprobs({-1, -2}), with_logprobs({-4}, 1), with_logprobs({-5})}};
  EXPECT_EQ(compare(group, {}).at("train/num_masked_seqs_by_logprob_error"), 0);

  const Metrics metrics = compare(group, 2);
  const double second = (std::exp(1) + 1) / 2;
  const Metrics expected{
      {"train/max_logprob_gap", 3},
      {"train/num_masked_seqs_by_logprob_error", 2},
      {"train/masked_correct_pct", 0.5},
      {"train/min_seq_mult_prob_error", 1},
      {"train/mean_seq_mult_prob_error", (1 + second + std::exp(2) + std::exp(3)) / 4},
      {"train/max_seq_mult_prob_error", std::exp(3)},
      {"train/min_seq_mult_prob_error_after_mask", 1},
      {"train/mean_seq_mult_prob_error_after_mask", (1 + second) / 2},
      {"train/max_seq_mult_prob_error_after_mask", second},
  };
  EXPECT_EQ(metrics.size(), expected.size());
  for (const auto& [name, value] : expected) EXPECT_DOUBLE_EQ(metrics.at(name), value) << name;
  for (size_t i = 0; i < 4; ++i) EXPECT_EQ(group.samples[i].masked, i >= 2);
}

TEST(Mismatch, OnlyTheGapSeesSamplesOutsideTheLoss) {
  Group group{0, {1}, {with_logprobs({-2.5}), with_logprobs({-2.25}), with_logprobs({-9})}};
  group.samples[0].masked = true;
  group.samples[1].score.reset();
  group.samples[2].old_logprobs.clear();
  const Metrics metrics = compare(group, 100);
  EXPECT_TRUE(group.samples[0].masked);
  for (const auto& [name, value] : metrics) {
    EXPECT_EQ(value, name == "train/max_logprob_gap" ? 0.5 : 0) << name;
  }
}

TEST(Mismatch, ATokenOutsideTheFilterShowsInTheGapOnly) {
  Group group{0, {1}, {with_logprobs({-2, -INFINITY})}};
  const Metrics metrics = compare(group, 1.5);
  EXPECT_FALSE(group.samples[0].masked);
  EXPECT_EQ(metrics.at("train/max_seq_mult_prob_error"), 1);
  EXPECT_EQ(metrics.at("train/max_logprob_gap"), INFINITY);
}

TEST(Mismatch, NanShowsWhereverItIs) {
  for (size_t position = 0; position < 9; ++position) {
    Group group{0, {1}, std::vector(3, with_logprobs({-2, -3, -2}))};
    Sample& spoilt = group.samples[position / 3];
    spoilt.old_logprobs[position % 3] = NAN;
    const Metrics metrics = compare(group, 2);
    EXPECT_TRUE(std::isnan(metrics.at("train/max_logprob_gap")));
    EXPECT_TRUE(spoilt.masked);
    EXPECT_EQ(metrics.at("train/num_masked_seqs_by_logprob_error"), 1);
  }
}

}  // namespace
}  // namespace samestep
