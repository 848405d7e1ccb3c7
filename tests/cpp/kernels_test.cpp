#include "kernels/cpu/kernels.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <cmath>

#include "dice.h"
#include "ops/backend.h"
#include "ops/backends.h"
#include "ops/checks/self_check.h"
#include "ops/cpu/backend.h"
#include "split_master.h"

namespace samestep {
namespace {

constexpr std::array kPrecisions{Precision::kFloat32, Precision::kBfloat16};

class KernelSet : public testing::TestWithParam<std::string> {
 protected:
  // The logprobs of every id, and `draws` ids sampled at evenly spaced points, given the logits.
  static std::pair<std::vector<float>, std::vector<int64_t>> apply(const std::vector<float>& logits,
                                                                   const SamplingFilter& filter,
                                                                   int64_t draws = 0) {
    const c10::NoGradGuard no_gradients;
    const auto ops = named_backend(GetParam(), Precision::kFloat32);
    const auto vocab = std::ssize(logits);
    const Tensor rows = at::tensor(logits).repeat({vocab, 1});
    const Tensor all = ops->score(rows, at::arange(vocab), filter).select(1, 0).contiguous();
    std::vector<Draw> wanted(draws);
    for (int64_t i = 0; i < draws; ++i) {
      wanted[i] = {0, filter, static_cast<double>(2 * i + 1) / static_cast<double>(2 * draws)};
    }
    std::vector<int64_t> counts(vocab);
    for (const DrawnToken& drawn : ops->draw(rows, wanted)) ++counts[drawn.token];
    return {{all.data_ptr<float>(), all.data_ptr<float>() + vocab}, counts};
  }
};

TEST_P(KernelSet, ASplitMasterKeepsEveryBit) {
  const auto ops = named_backend(GetParam(), Precision::kBfloat16);
  expect_split_master_is_exact(*ops, {1, 1});
  expect_split_master_is_exact(*ops, {3, 37, 71});
  expect_split_master_is_exact(*ops, {260, 577});
}

TEST_P(KernelSet, MatchesThePortableOpsOnRaggedShapes) {
  for (int64_t seed = 0; seed < 24; ++seed) {
    Dice dice(seed);
    const int64_t kv_heads = dice.between(1, 3);
    const int64_t experts = dice.pick({1, 3, 8});
    CheckSizes sizes{seed,
                     dice.pick({1, 2, 31, 33, 70, 310}),
                     dice.pick({0, 1, 5, 64}),
                     dice.pick({3, 32, 127, 129, 400}),
                     dice.pick({4, 33, 128, 300, 1100}),
                     {kv_heads * dice.pick({1, 2, 7}), kv_heads, dice.pick({6, 16, 64, 80}), 0.2F},
                     experts,
                     dice.pick({5, 32, 150, 300}),
                     dice.between(1, std::min<int64_t>(experts, 4)),
                     {kv_heads * dice.pick({1, 3}), dice.pick({1, 8, 37}), kv_heads,
                      dice.pick({1, 16, 50}), dice.pick({1, 2, 4})}};
    sizes.attention.window = dice.pick({0, 0, 2, 40});
    const auto backend = named_backend(GetParam(), kPrecisions.at(seed % 2));
    EXPECT_EQ(compare_with_portable(*backend, sizes), "") << "seed " << seed;
  }
}

TEST_P(KernelSet, TopKKeepsTiesAtItsThreshold) {
  const auto [logprobs, counts] = apply({2, 1, 1, 0, -1}, {1, 1, 2});
  const double total = std::log(std::exp(2) + 2 * std::exp(1));
  EXPECT_NEAR(logprobs[0], 2 - total, 1e-6);
  EXPECT_NEAR(logprobs[2], 1 - total, 1e-6);
  EXPECT_EQ(logprobs[3], -INFINITY);
}

TEST_P(KernelSet, TopPKeepsTheSmallestSetThatReachesIt) {
  const std::vector<float> logits{std::log(0.15F), std::log(0.5F), std::log(0.05F), std::log(0.3F)};
  EXPECT_EQ(apply(logits, {1, 0.75, 0}, 80).second, (std::vector<int64_t>{0, 50, 0, 30}));
  EXPECT_EQ(apply(logits, {1, 0.85, 0}, 95).second, (std::vector<int64_t>{15, 50, 0, 30}));
  EXPECT_EQ(apply(logits, {1, 1e-9, 0}).first[1], 0);
  // Top-p acts on what top-k leaves: 0.5 of 0.8 already reaches 0.6.
  EXPECT_EQ(apply(logits, {1, 0.6, 2}, 8).second, (std::vector<int64_t>{0, 8, 0, 0}));
}

TEST_P(KernelSet, DrawsEachIdInProportionAcrossBlocksOfTheVocabulary) {
  std::vector<float> logits(700, -200);
  logits[3] = 0;
  logits[511] = logits[512] = std::log(2.0F) / 2;
  logits[699] = std::log(5.0F) / 2;
  const auto counts = apply(logits, {0.5, 1, 0}, 100).second;
  EXPECT_EQ((std::vector{counts[3], counts[511], counts[512], counts[699]}),
            (std::vector<int64_t>{10, 20, 20, 50}));
}

INSTANTIATE_TEST_SUITE_P(Runnable, KernelSet, testing::ValuesIn(backend_names()),
                         [](const auto& test) { return test.param; });

TEST(SelfCheck, NamesAKernelThatIsWrong) {
  cpu::Kernels faulty = cpu::runnable_kernels().front();
  faulty.rows.activate = [](Activation activation, const cpu::Activations& x, int64_t count,
                            int64_t width, float* y) {
    cpu::runnable_kernels().front().rows.activate(activation, x, count, width, y);
    if (activation == Activation::kSwiGlu) y[count * width - 1] += 0.01F;
  };
  EXPECT_EQ(compare_with_portable(cpu::CpuBackend(faulty, Precision::kFloat32)),
            "\n  projection with SwiGLU differs\n  swiglu differs");
}

}  // namespace
}  // namespace samestep
