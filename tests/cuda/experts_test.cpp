#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "core/error.h"
#include "emulator/emulator.h"
#include "kernels/cuda/product_tiles.h"
#include "kernels/cuda/routing.h"
#include "ops/checks/self_check.h"
#include "oracle.h"

namespace samestep::cuda {
namespace {

constexpr int64_t kAmpereBytes = 163 << 10;
constexpr int64_t kHopperBytes = 227 << 10;
constexpr std::array kFormats{WeightFormat::kBfloat16, WeightFormat::kBlockFp8,
                              WeightFormat::kMxFp8};

struct Dice {
  Tensor normal(at::IntArrayRef shape) { return at::randn(shape, generator); }
  Tensor integers(int64_t low, int64_t end, at::IntArrayRef shape) {
    return at::randint(low, end, shape, generator, at::kLong);
  }

  at::Generator generator = at::detail::createCPUGenerator(8);
};

template <class T = void>
T* pointer(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

Routes run_route(const Tensor& logits, const Routing& routing, const RouterHints& hints) {
  const int64_t tokens = logits.size(0);
  Routes routes{at::full({tokens, routing.top_k}, -7, at::kLong),
                oracle::poisoned({tokens, routing.top_k})};
  const RouteArguments call{pointer<float>(logits),
                            pointer<float>(hints.bias),
                            pointer<int64_t>(hints.replayed),
                            pointer<int64_t>(routes.ids),
                            pointer<float>(routes.weights),
                            tokens,
                            logits.size(1),
                            routing};
  EXPECT_TRUE(supports(call));
  route(call, nullptr);
  return routes;
}

void expect_portable_routes(const Tensor& logits, const Routing& routing,
                            const RouterHints& hints) {
  const Routes got = run_route(logits, routing, hints);
  const Routes expected = oracle::ops().route(logits, routing, hints);
  EXPECT_TRUE(got.ids.equal(expected.ids));
  EXPECT_TRUE(got.weights.allclose(expected.weights, 1e-5, 1e-12, /*equal_nan=*/true));
}

TEST(CudaRouting, MatchesThePortableOp) {
  Dice dice;
  for (const auto& [experts, top_k] : {std::pair{1, 1}, {5, 5}, {33, 2}, {128, 8}, {1024, 32}}) {
    SCOPED_TRACE(concat(top_k, " of ", experts));
    const Tensor logits = dice.normal({7, experts}) * 2;
    const Routing sigmoid{top_k, true, Scoring::kSigmoid, 2.5F};
    expect_portable_routes(logits, {top_k, false}, {});
    expect_portable_routes(logits + 200, {top_k, true}, {});
    expect_portable_routes(logits, sigmoid, {.bias = dice.normal({experts})});
    const Tensor replayed = oracle::ops().route(-logits, sigmoid, {}).ids.contiguous();
    replayed.slice(0, 1, 7, 2).fill_(-1);
    expect_portable_routes(logits, sigmoid, {.replayed = replayed});
  }
  expect_portable_routes(dice.normal({0, 8}), {2}, {});
}

TEST(CudaRouting, GivesTiesToTheLowerIdAndValidIdsToAnyLogits) {
  const Tensor logits = Dice().integers(-1, 2, {9, 70}).to(at::kFloat);
  logits[0].zero_().slice(0, 0, 70, 2).fill_(-0.0F);
  logits[1].fill_(-INFINITY);
  logits[2].slice(0, 40, 44).fill_(-NAN);
  emulator::in_every_order(
      [&] { expect_portable_routes(logits, {6, true, Scoring::kSigmoid}, {}); });
}

TEST(CudaRouting, StatesItsLimits) {
  EXPECT_FALSE(supports(RouteArguments{.experts = 64, .routing = {33}}));
  EXPECT_FALSE(supports(RouteArguments{.experts = 1025, .routing = {2}}));
  EXPECT_FALSE(supports(SumRows{.top_k = 2, .width = 6, .experts = 4}));
}

// By its definition. It is undefined if no id is in the range.
Tensor tree_sum(const Tensor& weighted, std::span<const int64_t> ids, Interval range) {
  const auto found = std::ranges::find_if(ids, [&](int64_t id) { return range.contains(id); });
  if (found == ids.end()) return {};
  if (range.size == 1) return weighted[found - ids.begin()];
  const Tensor low = tree_sum(weighted, ids, range.part(0, 2));
  const Tensor high = tree_sum(weighted, ids, range.part(1, 2));
  return low.defined() && high.defined() ? low + high : (low.defined() ? low : high);
}

TEST(CudaSumRows, AddsInTheTreeOfExpertIdsToTheBit) {
  Dice dice;
  constexpr int64_t kTokens = 6;
  for (const auto& [experts, top_k] : {std::pair{1, 1}, {7, 7}, {24, 6}, {32, 32}, {512, 22}}) {
    const int64_t width = experts == 24 ? 516 : 20;
    const Routes routes = oracle::ops().route(dice.normal({kTokens, experts}), {top_k}, {});
    const Tensor ids = routes.ids.contiguous();
    ids[0].fill_(-1);
    ids[1].slice(0, top_k / 2).fill_(-1);
    const Tensor rows = dice.normal({40, width});
    const Tensor indices = dice.integers(0, 40, {kTokens, top_k}).masked_fill(ids < 0, 1 << 30);
    const Tensor weights = experts == 7 ? Tensor() : routes.weights;
    emulator::in_every_order([&] {
      const Tensor sums = oracle::poisoned({kTokens, width});
      sum_rows(
          {pointer(rows), true, pointer<int64_t>(indices), pointer<int64_t>(ids),
           pointer<float>(weights), nullptr, pointer(sums), true, kTokens, top_k, width, experts},
          nullptr);
      for (int64_t token = 0; token < kTokens; ++token) {
        Tensor terms = rows.index_select(0, indices[token] % 40);
        if (weights.defined()) terms = terms * weights[token].unsqueeze(1);
        const Tensor sum = tree_sum(
            terms, {pointer<int64_t>(ids[token]), static_cast<size_t>(top_k)}, {0, experts});
        EXPECT_TRUE(sums[token].equal(sum.defined() ? sum : rows.new_zeros({width}))) << experts;
      }
    });
  }
}

struct Layer {
  Layer(WeightFormat format, const ExpertShape& shape, int64_t tokens, int64_t shares = 1)
      : shape(shape) {
    Dice dice;
    const auto pack = [&](Weight& weight, int64_t outputs, int64_t inputs) {
      // Blocks of rows and of inputs differ in size, so that a wrong scale shows.
      const Tensor master = dice.normal({shape.experts, outputs, inputs}) / std::sqrt(inputs);
      master.slice(1, outputs / 2).mul_(0.4);
      master.slice(2, 32, 128).mul_(2.5);
      oracle::ops().pack_as(master, format, weight);
    };
    weights.activation = shape.activation;
    weights.shares = shares;
    weights.first = shares / 2 * shape.experts;
    pack(weights.up, first_projections(shape.activation) * shape.width, shape.hidden);
    pack(weights.down, shape.hidden, shape.width);
    x = (dice.normal({tokens, shape.hidden}) * (dice.normal({tokens, 1}) / 2).exp())
            .to(at::kBFloat16);
    // The first held expert gets every token, and the second none.
    const Tensor logits = dice.normal({tokens, shape.experts * shares});
    logits.select(1, weights.first).fill_(5);
    logits.select(1, weights.first + 1).fill_(-9);
    routes = oracle::ops().route(logits, shape.routing, {});
    routes = {routes.ids.contiguous(), dice.normal(routes.ids.sizes())};
  }

  Tensor run(const ExpertTiles& tiles = {16, 64, 1, 1, 3}) const {
    using oracle::on_card;
    const c10::NoGradGuard no_gradients;
    Platform platform = emulated_platform();
    platform.on_refusal = [](Path) { ADD_FAILURE() << "The portable op ran."; };
    const ExpertWeights there{weights.activation, on_card(weights.up), on_card(weights.down),
                              weights.first, weights.shares};
    return make_backend(platform, EnabledPaths::all())
        ->experts(on_card(x), {on_card(routes.ids), on_card(routes.weights)}, there, tiles,
                  on_card(residual))
        .cpu();
  }

  // The two add in different orders, so now and then a value rounds the other way. That costs its
  // token up to a step of the format, and leaves most values alone.
  void expect_portable(const Tensor& y) const {
    const Tensor expected = oracle::ops().experts(x, routes, weights, {}, residual);
    const Tensor errors = (y - expected).abs() / (expected.abs().amax(1, true) + 1e-30);
    EXPECT_LT(errors.max().item<float>(), is_quantised(weights.up.format) ? 0.04 : 0.008);
    EXPECT_LT((errors > 1e-6).to(at::kFloat).mean().item<float>(), 0.05);
  }

  ExpertShape shape;
  ExpertWeights weights{};
  Tensor x;
  Routes routes;
  Tensor residual;
};

struct Case {
  WeightFormat format;
  int architecture;
};

// Each takes its own way through the tensor cores.
constexpr std::array<Case, 7> kCases{{{WeightFormat::kBfloat16, 80},
                                      {WeightFormat::kBfloat16, 90},
                                      {WeightFormat::kBlockFp8, 80},
                                      {WeightFormat::kBlockFp8, 90},
                                      {WeightFormat::kBlockFp8, 100},
                                      {WeightFormat::kMxFp8, 80},
                                      {WeightFormat::kMxFp8, 90}}};

class CudaExperts : public testing::TestWithParam<Case> {
  emulator::ScopedSettings card_{
      {.shared_bytes = GetParam().architecture == 80 ? kAmpereBytes : kHopperBytes,
       .architecture = GetParam().architecture}};
};

TEST_P(CudaExperts, MatchThePortableOpOnRaggedShapes) {
  const int64_t least = is_quantised(GetParam().format) ? 16 : 8;
  for (const Activation activation : {Activation::kSwiGlu, Activation::kSquaredRelu}) {
    for (const auto& [hidden, width] : {std::pair{least, least}, {256, 128 + least}, {80, 256}}) {
      SCOPED_TRACE(concat(hidden, " x ", width));
      Layer layer(GetParam().format, {4, hidden, width, {2}, activation}, 19);
      if (hidden == 80) layer.residual = layer.x.flip(0).to(at::kFloat);
      layer.expect_portable(layer.run());
    }
  }
}

TEST_P(CudaExperts, GiveTheSameBitsWithEveryTileAndHaveNoBankConflicts) {
  const int64_t conflicts = emulator::counters().bank_conflicts;
  const Layer layer(GetParam().format, {3, 144, 80, {1}}, 131);
  layer.routes.ids.slice(0, 0, 2).fill_(2);
  const Tensor first = layer.run();
  layer.expect_portable(first);
  int64_t turn = 0;
  for (const auto [rows, columns] : kTileShapes) {
    ++turn;
    const ExpertTiles tiles{rows, columns, 64 << turn % 3, 1 + turn % 4, 2 + turn % 5};
    EXPECT_TRUE(layer.run(tiles).equal(first)) << rows << " x " << columns;
  }
  EXPECT_EQ(emulator::counters().bank_conflicts, conflicts);
}

TEST_P(CudaExperts, WrapEveryDepthOfPipelineInEveryOrder) {
  const int64_t slab = slab_depth(GetParam().format);
  const Layer layer(GetParam().format, {2, 16, 7 * slab + 16, {1}, Activation::kSquaredRelu}, 3);
  const Tensor first = layer.run();
  layer.expect_portable(first);
  emulator::in_every_order([&] {
    for (const auto& [slabs, stages] : {std::pair{1, 2}, {1, 4}, {1, 5}, {1, 6}, {2, 3}, {3, 2}}) {
      EXPECT_TRUE(layer.run({16, 64, slabs * slab, 1, stages}).equal(first)) << stages;
    }
  });
}

TEST_P(CudaExperts, SkipAbsentChoicesAndExpertsHeldElsewhere) {
  Layer layer(GetParam().format, {4, 48, 32, {5}}, 21, 3);
  layer.routes.ids[3].fill_(-1);
  layer.routes.ids.slice(0, 10).slice(1, 3).fill_(-1);
  const Tensor y = layer.run();
  layer.expect_portable(y);
  EXPECT_EQ(y[3].count_nonzero().item<int64_t>(), 0);
  layer.routes.ids.fill_(0);
  layer.residual = layer.x.to(at::kFloat);
  EXPECT_TRUE(layer.run().equal(layer.residual));
  EXPECT_EQ(Layer(GetParam().format, layer.shape, 0, 3).run().numel(), 0);
}

TEST_P(CudaExperts, TakeSubnormalCodesAndZeros) {
  const Layer layer(GetParam().format, {3, 144, 48, {2}}, 9);
  // One large input sets the scale, and meets only zeros among the weights.
  layer.x.slice(1, 1).mul_(1e-5);
  layer.weights.up.values.select(2, 0).zero_();
  layer.x[5].zero_();
  layer.expect_portable(layer.run());
}

TEST_P(CudaExperts, KeepANanToItsOwnToken) {
  const Layer layer(GetParam().format, {3, 48, 32, {2}}, 5);
  const Tensor clean = layer.run();
  layer.x[4][7].fill_(NAN);
  const Tensor y = layer.run();
  EXPECT_FALSE(y[4].isfinite().any().item<bool>());
  EXPECT_TRUE(y.slice(0, 0, 4).equal(clean.slice(0, 0, 4)));
}

// Some experts have more rows than a tile, and widths end inside one.
TEST_P(CudaExperts, HaveThePortableGradientsAndAdapters) {
  const bool is_trained = GetParam().format == WeightFormat::kBfloat16;
  const CheckSizes sizes{.prompt_rows = is_trained ? 140 : 9,
                         .continuation_rows = 0,
                         .inputs = 144,
                         .experts = 3,
                         .expert_width = 80,
                         .top_k = 2};
  const int64_t conflicts = emulator::counters().bank_conflicts;
  EXPECT_EQ(is_trained ? compare_with_portable(*oracle::card(), CheckedOp::kExperts, sizes, 0x1p-6)
                       : compare_with_portable(*oracle::card(), CheckedOp::kEightBitExperts, sizes,
                                               0x1p-5),
            "");
  EXPECT_EQ(emulator::counters().bank_conflicts, conflicts);
}

INSTANTIATE_TEST_SUITE_P(, CudaExperts, testing::ValuesIn(kCases), [](const auto& info) {
  return concat(name_of(info.param.format), "_on_sm_", info.param.architecture);
});

// More choices than one block sorts, and more experts than it has threads.
TEST(CudaBuckets, AreTheSameInEveryOrder) {
  const Layer layer(WeightFormat::kBfloat16, {260, 8, 8, {30}}, 140);
  const Tensor few = layer.routes.ids.remainder(37) == 0;
  layer.routes.ids.masked_fill_(~few, -1);
  layer.expect_portable(layer.run());
  const Choices choices{pointer<int64_t>(layer.routes.ids), 140, 30, 0, 260, few.numel(), 16};
  std::vector<Tensor> scratches;
  emulator::in_every_order([&] {
    scratches.push_back(at::full({scratch_bytes(choices)}, 0xFF, at::kByte));
    sort_choices(choices, pointer(scratches.back()), nullptr);
    EXPECT_TRUE(scratches.back().equal(scratches.front()));
  });
}

TEST(CudaTiles, RefuseWhatIsNotCompiled) {
  EXPECT_THROW(multiply({}, {48, 64, 128, 1, 2}, true, nullptr), std::invalid_argument);
  EXPECT_THROW(multiply({}, {16, 64, 128, 1, 2}, false, nullptr), std::invalid_argument);
}

TEST(CudaTiles, KeepAConfigThatFitsAndShrinkOneThatDoesNot) {
  constexpr WeightFormat kBf16 = WeightFormat::kBfloat16;
  const ExpertTiles large{128, 256, 64, 16, 4};
  EXPECT_EQ(fit_tiles(large, kBf16, kHopperBytes), large);
  EXPECT_EQ(fit_tiles(large, kBf16, kAmpereBytes), (ExpertTiles{128, 256, 64, 16, 3}));
  EXPECT_EQ(fit_tiles(large, WeightFormat::kBlockFp8, kHopperBytes),
            (ExpertTiles{128, 128, 128, 16, 4}));
  EXPECT_EQ(fit_tiles({8, 32, 32, 1, 8}, kBf16, kHopperBytes), (ExpertTiles{16, 64, 64, 1, 6}));
}

TEST(CudaTiles, AlwaysFitTheCard) {
  for (const WeightFormat format : kFormats) {
    for (const int64_t limit : {int64_t{99} << 10, kAmpereBytes, kHopperBytes}) {
      std::vector<ExpertTiles> all = candidate_tiles(format, limit);
      for (const int64_t tokens : {1, 256, 1024, 4096, 65536}) {
        const ExpertTiles standard = default_tiles({128, 2048, 384, {8}}, format, tokens);
        EXPECT_NE(std::ranges::find(all, standard), all.end()) << tokens;
      }
      for (const int64_t n : {1, 24, 200, 16384})
        all.push_back(fit_tiles({n, n, n, n, n}, format, limit));
      for (const ExpertTiles& tiles : all) {
        EXPECT_LE(shared_bytes_of(tiles, format), limit);
        EXPECT_EQ(fit_tiles(tiles, format, limit), tiles);
      }
    }
  }
}

}  // namespace
}  // namespace samestep::cuda
