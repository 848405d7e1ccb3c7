#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "dice.h"
#include "kernels/cpu/kernels.h"

namespace samestep::cpu {
namespace {

constexpr int64_t kHidden = 45;
constexpr int64_t kWidth = 19;

// A layer with random weights and the given choices, run forward.
struct Layer {
  Layer(const Kernels& kernels, const std::vector<int64_t>& chosen, int64_t top_k, int64_t experts)
      : buckets(chosen, top_k, experts),
        // Any values are valid packed weights, and every matrix here fits in 64 by 64.
        packed(random(2 * experts * 64 * 64)),
        x(random(buckets.tokens() * kHidden)),
        weights(random(std::ssize(chosen))),
        outputs(chosen.size() * kHidden),
        y(x.size()) {
    std::vector<float> inner(3 * chosen.size() * kWidth);
    buckets.cut_into_blocks(ExpertTiles().rows);
    kernels.experts.forward({buckets,
                             Activation::kSwiGlu,
                             x.data(),
                             weights.data(),
                             {packed.data(), kWidth, kHidden, WeightFormat::kFloat32},
                             {packed.data(), kHidden, kWidth, WeightFormat::kFloat32},
                             inner.data(),
                             inner.data() + inner.size() / 3,
                             inner.data() + inner.size() / 3 * 2,
                             outputs.data(),
                             /*up_adapter=*/{},
                             /*down_adapter=*/{},
                             nullptr,
                             nullptr},
                            {}, nullptr, y.data());
  }

  static std::vector<float> random(int64_t size) {
    Dice dice(0);
    std::vector<float> values(size);
    for (float& value : values) value = static_cast<float>(dice.uniform(-1, 1));
    return values;
  }

  float term(int64_t choice, int64_t column) const {
    return weights[choice] * outputs[buckets.row_of_choice[choice] * kHidden + column];
  }

  // Walks the whole tree of ids, unlike the kernel.
  std::optional<float> tree_sum(int64_t token, int64_t column, int64_t low, int64_t high) const {
    if (high - low > 1) {
      const auto left = tree_sum(token, column, low, (low + high) / 2);
      const auto right = tree_sum(token, column, (low + high) / 2, high);
      return left && right ? *left + *right : left ? left : right;
    }
    for (int64_t choice = token * buckets.top_k; choice < (token + 1) * buckets.top_k; ++choice) {
      if (buckets.expert_of_choice[choice] == low) return term(choice, column);
    }
    return std::nullopt;
  }

  ExpertBuckets buckets;
  std::vector<float> packed, x, weights, outputs, y;
};

TEST(Experts, ATokensRowsAreSummedInTheTreeOfExpertIds) {
  std::vector<int64_t> chosen;
  for (int64_t token = 0; token < 20; ++token) {
    const std::vector<int64_t> order = RandomKey(token).permutation(24);
    chosen.insert(chosen.end(), order.begin(), order.begin() + 8);
    std::sort(chosen.end() - 8, chosen.end());
  }
  for (const Kernels& kernels : runnable_kernels()) {
    const Layer layer(kernels, chosen, 8, 24);
    int64_t unlike_a_running_sum = 0;
    for (int64_t i = 0; i < std::ssize(layer.y); ++i) {
      ASSERT_EQ(layer.y[i], layer.tree_sum(i / kHidden, i % kHidden, 0, 24)) << kernels.name;
      float running = 0;
      for (int64_t slot = 0; slot < 8; ++slot)
        running += layer.term(i / kHidden * 8 + slot, i % kHidden);
      unlike_a_running_sum += running != layer.y[i] ? 1 : 0;
    }
    EXPECT_GT(unlike_a_running_sum, 100);
  }
}

TEST(Experts, NoTokenOneTokenOrACrowdOnOneExpert) {
  for (const Kernels& kernels : runnable_kernels()) {
    EXPECT_TRUE(Layer(kernels, {}, 1, 4).buckets.blocks.empty());
    const Layer alone(kernels, {2}, 1, 4);
    const Layer crowd(kernels, std::vector<int64_t>(700, 2), 1, 4);
    EXPECT_EQ(crowd.buckets.blocks.size(), 3);
    EXPECT_EQ(std::vector(crowd.y.begin(), crowd.y.begin() + kHidden), alone.y);
    EXPECT_EQ(std::ranges::count(crowd.y, 0.0F), 0);
  }
}

TEST(Experts, ATieGoesToTheLowerIdAndIdsAscend) {
  std::vector<float> logits{0, 1, 5, 1, 1};
  for (const Kernels& kernels : runnable_kernels()) {
    std::vector<int64_t> ids(3, -1);
    std::vector<float> weights(3);
    kernels.experts.route({logits.data(), 1, 5}, {3, true}, nullptr, ids.data(), weights.data());
    EXPECT_EQ(ids, (std::vector<int64_t>{1, 2, 3}));
    EXPECT_FLOAT_EQ(weights[0], 1 / (2 + std::exp(4.0F)));
  }
}

TEST(Experts, ABiasSwaysTheChoiceButNotTheWeightsAndAReplayOverridesBoth) {
  std::vector<float> logits{0, 1, 2, 0, 1, 2};
  const std::vector<float> bias{0.3F, 0, 0};
  const auto sigmoid = [](float x) { return 1 / (1 + std::exp(-x)); };
  for (const Kernels& kernels : runnable_kernels()) {
    std::vector<int64_t> ids{-1, -1, 0, 1};
    std::vector<float> weights(4);
    kernels.experts.route({logits.data(), 2, 3}, {2, true, Scoring::kSigmoid, 2.5F}, bias.data(),
                          ids.data(), weights.data());
    EXPECT_EQ(ids, (std::vector<int64_t>{0, 2, 0, 1}));
    EXPECT_FLOAT_EQ(weights[0], 2.5F * 0.5F / (0.5F + sigmoid(2)));
    EXPECT_FLOAT_EQ(weights[3], 2.5F * sigmoid(1) / (0.5F + sigmoid(1)));
  }
}

}  // namespace
}  // namespace samestep::cpu
