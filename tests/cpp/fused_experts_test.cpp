#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "kernel_sets.h"
#include "ops/backend.h"

namespace samestep {
namespace {

// A layer of random sizes, none of which need be a multiple of any tile or block.
class Layer {
 public:
  Layer(const std::string& kernels, int64_t seed)
      : dice(seed),
        format(kWeightFormats.at(seed % 4)),
        ops(named_backend(kernels, precision_of(format))),
        activation(seed / 4 % 2 == 0 ? Activation::kSwiGlu : Activation::kSquaredRelu),
        up(random_tensor(dice, {experts * first_projections(activation), width, hidden})),
        down(random_tensor(dice, {experts, hidden, width})),
        weights{activation, pack(up), pack(down)} {}

  Weight pack(const Tensor& master) const {
    Weight weight;
    ops->pack_as(master, format, weight);
    return weight;
  }

  // One expert, from the dense ops.
  Tensor unfused(const Tensor& x, int64_t expert) const {
    const auto product = [&](const Tensor& rows, const Tensor& matrix) {
      return ops->linear(rows, pack(matrix), nullptr, {});
    };
    const Tensor inner =
        activation == Activation::kSwiGlu
            ? at::cat({product(x, up[2 * expert]), product(x, up[2 * expert + 1])}, 1)
            : product(x, up[expert]);
    const Tensor y = product(ops->activate(inner, activation), down[expert]);
    return y.to(stored_type(format_of(precision_of(format)))).to(at::kFloat);
  }

  ExpertTiles random_tiles() {
    return {dice.pick({1, 5, 16, 1024}), dice.pick({1, 48, 256, 16384}), dice.pick({1, 200, 16384}),
            dice.pick({1, 3, 64}), dice.pick({1, 2, 16})};
  }

  Dice dice;
  const int64_t experts = dice.pick({2, 7});
  const int64_t hidden = dice.pick({31, 128, 300});
  const int64_t width = dice.pick({5, 129, 270});
  const WeightFormat format;
  const std::shared_ptr<const Backend> ops;
  const Activation activation;
  const Tensor up;
  const Tensor down;
  const ExpertWeights weights;
};

class FusedExperts : public testing::TestWithParam<std::string> {
 protected:
  void TearDown() override { at::set_num_threads(threads_); }

 private:
  int threads_ = at::get_num_threads();
  c10::NoGradGuard no_gradients_;
};

TEST_P(FusedExperts, NoTokenOneOrACrowdOnOneExpertGetTheDenseOpsBits) {
  for (int64_t seed = 0; seed < 8; ++seed) {
    Layer layer(GetParam(), seed);
    for (const int64_t tokens : {0, 1, 300}) {
      const Tensor x = random_tensor(layer.dice, {tokens, layer.hidden});
      const Routes routes{at::zeros({tokens, 1}, at::kLong).add(1), at::zeros({tokens, 1}).add(1)};
      const Tensor y = layer.ops->experts(x, routes, layer.weights, {}, {});
      EXPECT_TRUE(y.equal(layer.unfused(x, 1))) << "seed " << seed << ", tokens " << tokens;
    }
  }
}

TEST_P(FusedExperts, NoTilesThreadsOrNeighboursChangeABit) {
  for (int64_t seed = 0; seed < 16; ++seed) {
    Layer layer(GetParam(), seed);
    const Tensor x = random_tensor(layer.dice, {70, layer.hidden});
    const Routes routes = layer.ops->route(random_tensor(layer.dice, {70, layer.experts}), {2}, {});
    const Tensor expected = layer.ops->experts(x, routes, layer.weights, {}, {});
    for (const int64_t tokens : {70, 70, 9, 1}) {
      at::set_num_threads(layer.dice.pick({1, 2, 3}));
      const auto first = [&](const Tensor& rows) { return rows.narrow(0, 0, tokens); };
      const Tensor y = layer.ops->experts(first(x), {first(routes.ids), first(routes.weights)},
                                          layer.weights, layer.random_tiles(), {});
      ASSERT_TRUE(y.equal(first(expected))) << "seed " << seed;
    }
  }
}

SAMESTEP_FOR_EACH_KERNEL_SET(FusedExperts);

}  // namespace
}  // namespace samestep
