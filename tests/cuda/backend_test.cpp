#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <array>
#include <functional>

#include "core/error.h"
#include "device/host_device.h"
#include "emulator/emulator.h"
#include "ops/autograd.h"
#include "ops/backend.h"
#include "ops/cuda/check.h"
#include "ops/cuda/products.h"
#include "ops/portable/weights.h"
#include "ops/tuning/look_up.h"
#include "stand_ins.h"

namespace samestep::cuda {
namespace {

// Every path takes these.
constexpr CheckSizes kSmall{1, 3, 1, 32, 19, {4, 2, 16, 0.25F}, 4, 16, 2, {4, 4, 2, 8, 4}};

constexpr auto kRagged =
    std::to_array<CheckSizes>({{2, 7, 2, 48, 41, {6, 2, 8, 0.3F}, 5, 32, 3, {2, 5, 1, 7, 2}},
                               {3, 1, 0, 16, 4, {1, 1, 24, 0.2F}, 1, 16, 1, {1, 1, 1, 1, 1}}});

struct Sabotage {
  const char* name;
  Path path;
  void (*spoil)(Platform& platform);
};

template <class Arguments>
Arguments with_eps(Arguments arguments) {
  arguments.eps = 0.01F;
  return arguments;
}

// Each is nearly right, as a real fault would be.
constexpr auto kSabotages = std::to_array<Sabotage>(
    {{"Product", Path::kProducts,
      [](Platform& p) {
        p.operators.add_product = [](const Tensor& a, const Tensor& b, Tensor total) {
          total.zero_();
          libtorch_operators().add_product(a, b, std::move(total));
        };
      }},
     {"Widening", Path::kWidening,
      [](Platform& p) {
        p.kernels.widen = [](const CodeRows& matrix, uint16_t* values, Stream stream) {
          widen(matrix, values, stream);
          std::fill_n(values, matrix.width, 0);
        };
      }},
     {"RmsNorm", Path::kRmsNorm,
      [](Platform& p) {
        p.kernels.rms_norm = [](const RmsNorm& args, auto... rest) {
          rms_norm(with_eps(args), rest...);
        };
      }},
     {"HeadNormRope", Path::kHeadNormRope,
      [](Platform& p) {
        p.kernels.head_norm_rope_backward = [](const HeadNormRope& args, auto... rest) {
          head_norm_rope_backward(with_eps(args), rest...);
        };
      }},
     {"Activation", Path::kActivation,
      [](Platform& p) {
        p.kernels.activate = [](const Activate& args, float* y, Stream stream) {
          activate(args, y, stream);
          y[0] += 0.1F;
        };
      }},
     {"Routing", Path::kRouting,
      [](Platform& p) {
        p.kernels.route = [](const RouteArguments& args, Stream stream) {
          RouteArguments unbiased = args;
          unbiased.bias = nullptr;
          route(unbiased, stream);
        };
      }},
     {"FusedExperts", Path::kFusedExperts,
      [](Platform& p) {
        p.kernels.experts = [](const ExpertArguments& args, const ExpertTiles& tiles,
                               Stream stream) {
          experts(args, tiles, stream);
          args.y[0] += 0.1F;
        };
      }},
     {"FusedEightBitExperts", Path::kFusedEightBitExperts,
      [](Platform& p) {
        p.kernels.experts = [](const ExpertArguments& args, const ExpertTiles& tiles,
                               Stream stream) {
          ExpertArguments bare = args;
          bare.residual = nullptr;
          experts(bare, tiles, stream);
        };
      }},
     {"GroupedExperts", Path::kGroupedExperts,
      [](Platform& p) {
        p.operators.grouped_product = [](const Tensor& a, const Tensor& b, const Tensor& ends) {
          return libtorch_operators().grouped_product(a, b, ends).mul(b.dim() == 2 ? 0.9 : 1);
        };
      }},
     {"SumRows", Path::kSumRows,
      [](Platform& p) {
        p.kernels.sum_rows = [](const SumRowsArguments& args, Stream stream) {
          SumRowsArguments unweighted = args;
          unweighted.weights = nullptr;
          sum_rows(unweighted, stream);
        };
      }},
     {"FlashAttention", Path::kFlashAttention,
      [](Platform& p) {
        p.operators.flash = [](const FlashInputs& inputs) {
          FlashInputs softer = inputs;
          softer.scale *= 0.9F;
          return libtorch_operators().flash(softer);
        };
      }},
     {"PagedAttention", Path::kPagedAttention,
      [](Platform& p) {
        p.kernels.attend = [](const PagedAttention& args, Stream stream) {
          PagedAttention softer = args;
          softer.shape.scale *= 0.9F;
          attend(softer, stream);
        };
      }},
     {"MambaStep", Path::kMambaStep,
      [](Platform& p) {
        p.kernels.mamba_step = [](const MambaStep& args, Stream stream) {
          MambaStep unbiased = args;
          unbiased.conv_bias = nullptr;
          mamba_step(unbiased, stream);
        };
      }},
     {"Head", Path::kHead,
      [](Platform& p) {
        p.kernels.draw = [](const Logits& logits, auto... rest) {
          draw({logits.data, logits.rows, logits.vocab - 1}, rest...);
        };
      }},
     {"Optimizer", Path::kOptimizer, [](Platform& p) {
        p.kernels.adamw = [](const AdamWStep& step, const AdamWArrays& arrays, Stream stream) {
          AdamWStep later = step;
          ++later.count;
          adamw(later, arrays, stream);
        };
      }}});

Platform spoilt(Path path) {
  Platform platform = emulated_platform();
  std::ranges::find(kSabotages, path, &Sabotage::path)->spoil(platform);
  return platform;
}

class WrongKernel : public testing::TestWithParam<Sabotage> {};

TEST_P(WrongKernel, FailsItsCheck) {
  const Path path = GetParam().path;
  EXPECT_TRUE(check_path(spoilt(path), path, kSmall).ends_with(" differs"));
}

INSTANTIATE_TEST_SUITE_P(CudaBackend, WrongKernel, testing::ValuesIn(kSabotages),
                         [](const auto& test) { return test.param.name; });

void expect_every_path_passes(const CheckSizes& sizes, bool must_be_taken) {
  for (const auto& [path, name] : checked_paths()) {
    EXPECT_EQ(check_path(emulated_platform(), path, sizes, must_be_taken), "")
        << name << ", seed " << sizes.seed;
  }
}

TEST(CudaBackend, EachPathMatchesThePortableOpsOnRaggedShapes) {
  for (const CheckSizes& sizes : kRagged) expect_every_path_passes(sizes, /*must_be_taken=*/true);
}

TEST(CudaBackend, ShapesOutsideAPathsLimitsArePortable) {
  const CheckSizes odd{4, 2, 1, 13, 7, {2, 1, 6, 0.4F}, 3, 5, 2, {3, 2, 3, 3, 3}};
  expect_every_path_passes(odd, /*must_be_taken=*/false);
  for (const Path path : {Path::kWidening, Path::kFusedExperts, Path::kGroupedExperts,
                          Path::kSumRows, Path::kFlashAttention}) {
    EXPECT_NE(check_path(emulated_platform(), path, odd, /*must_be_taken=*/true), "");
  }
}

TEST(CudaBackend, PassesTheCheckThatACardGets) {
  for (CheckSizes sizes : sizes_for_a_card()) {
    sizes.every_tile = false;
    expect_every_path_passes(sizes, /*must_be_taken=*/true);
  }
}

TEST(CudaBackend, PathsThatShareABatchMatchThePortableOpsOverTilesAndChunks) {
  const auto ops = make_backend(emulated_platform(), EnabledPaths::all());
  CheckSizes sizes = kRagged[0];
  sizes.prompt_rows = 70;
  for (const CheckedOp op :
       {CheckedOp::kAttention, CheckedOp::kCachedAttention, CheckedOp::kExperts}) {
    EXPECT_EQ(compare_with_portable(*ops, op, sizes, 0x1p-6), "");
  }
  EXPECT_EQ(compare_with_portable(*ops, CheckedOp::kCachedMamba, sizes, 2e-5), "");
}

TEST(CudaBackend, FlashAttentionGathersOnlySoManyKeysAtOnce) {
  static int64_t most_seen = 0;
  Platform platform = emulated_platform();
  platform.operators.flash = [](const FlashInputs& inputs) {
    most_seen = std::max(most_seen, inputs.keys.size(0));
    return libtorch_operators().flash(inputs);
  };
  // A prompt of 7 rows, and two samples that each see 9 keys. A longer context goes by itself.
  for (const auto& [limit, expected] : {std::pair(1, 9), {16, 16}, {25, 25}}) {
    platform.most_gathered_keys = limit;
    most_seen = 0;
    const auto ops = make_backend(platform, EnabledPaths::only(Path::kFlashAttention));
    EXPECT_EQ(compare_with_portable(*ops, CheckedOp::kAttention, kRagged[0], 0x1p-6), "");
    EXPECT_EQ(most_seen, expected);
    EXPECT_EQ(compare_with_portable(*ops, CheckedOp::kCachedAttention, kRagged[0], 0x1p-6), "");
  }
}

TEST(CudaBackend, TheCheckCanReachTilesThatAreNotTheDefault) {
  Platform platform = emulated_platform();
  platform.card.shared_bytes = 32 << 10;  // Which leaves few candidates.
  CheckSizes sizes = kSmall;
  sizes.every_tile = true;
  EXPECT_EQ(check_path(platform, Path::kFusedExperts, sizes), "");
  platform.kernels.experts = [](const ExpertArguments& args, const ExpertTiles& tiles,
                                Stream stream) {
    experts(args, tiles, stream);
    if (tiles.stages == 2) args.y[0] += 1e-3F;
  };
  EXPECT_EQ(check_path(platform, Path::kFusedExperts, kSmall), "");
  EXPECT_NE(check_path(platform, Path::kFusedExperts, sizes), "");
}

TEST(CudaBackend, AFailedPathIsReportedAndAloneGivesWay) {
  Platform platform = spoilt(Path::kRmsNorm);
  platform.kernels.mamba_step = [](const MambaStep&, Stream) { throw RunError("No such kernel."); };
  testing::internal::CaptureStderr();
  const auto ops = make_checked_backend(platform, {kSmall});
  const std::string said = testing::internal::GetCapturedStderr();
  EXPECT_TRUE(said.starts_with(
      "samestep: WARNING: The self-check of CUDA's RMS norm failed on Emulated H100:\n"))
      << said;
  EXPECT_EQ(said.find("WARNING", said.find('\n')), said.rfind("WARNING")) << "Only two: " << said;
  EXPECT_NE(said.find("Mamba step failed on Emulated H100:\n  No such kernel."), std::string::npos);

  const auto our_launches = [&](CheckedOp op) {
    const int64_t before = emulator::counters().launches;
    EXPECT_EQ(compare_with_portable(*ops, op, kSmall, 2e-5), "");
    return emulator::counters().launches - before;
  };
  EXPECT_EQ(our_launches(CheckedOp::kRmsNorm), 0);
  EXPECT_EQ(our_launches(CheckedOp::kCachedMamba), 0);
  EXPECT_GT(our_launches(CheckedOp::kHeadNormAndRope), 0);
}

TEST(CudaBackend, WidensWithThePortableBits) {
  const Platform platform = emulated_platform();
  const Products products(platform, EnabledPaths::all());
  // Magnitudes that reach E4M3's subnormals, in rows that end inside a block.
  const Tensor x = at::randn({5, 296}, at::detail::createCPUGenerator(0), at::kFloat).pow(5);
  for (const WeightFormat format : {WeightFormat::kBlockFp8, WeightFormat::kMxFp8}) {
    const int64_t before = emulator::counters().launches;
    const Tensor values = products.as_bf16(platform.upload(x), format).cpu();
    EXPECT_EQ(emulator::counters().launches - before, 2);
    EXPECT_TRUE(values.equal(portable::quantise(x, format, 1).widened().to(at::kBFloat16)));
  }
}

TEST(CudaBackend, AStackIsQuantisedInPartsAsItWouldBeWhole) {
  const Tensor stack = at::randn({5, 3, 40}, at::detail::createCPUGenerator(0), at::kFloat);
  for (const WeightFormat format : {WeightFormat::kBlockFp8, WeightFormat::kMxFp8}) {
    const Quantised parts =
        portable::quantise_stack(emulated_platform().upload(stack), format, 240).to(at::kCPU);
    const Quantised whole = portable::quantise(stack, format, scale_block(format).outputs);
    EXPECT_TRUE(parts.scales.equal(whole.scales));
    EXPECT_TRUE(parts.widened().equal(whole.widened()));
  }
}

// Under HybridEP most of a token's choices are other ranks'.
TEST(CudaBackend, ExpertsBackwardHasRowsOnlyForChoicesThatAreCounted) {
  constexpr int64_t kTokens = 10, kTopK = 4, kExperts = 4, kWidth = 16;
  static int64_t most_rows = 0;
  Platform platform = emulated_platform();
  platform.operators.grouped_product = [](const Tensor& a, const Tensor& b, const Tensor& ends) {
    if (b.dim() == 3) most_rows = std::max(most_rows, a.size(0));
    return emulated_platform().operators.grouped_product(a, b, ends);
  };
  const auto ops = make_backend(platform, EnabledPaths::all());
  ExpertWeights weights{Activation::kSquaredRelu, {}, {}};
  for (Weight* weight : {&weights.up, &weights.down}) {
    ops->pack(platform.empty({kExperts, kWidth, kWidth}).fill_(0.5), Precision::kBfloat16, *weight);
  }
  Routes routes{platform.empty({kTokens, kTopK}, at::kLong).fill_(-1),
                platform.empty({kTokens, kTopK}).fill_(1), kTokens};
  routes.ids.select(1, 0).fill_(2);
  const Tensor x = platform.empty({kTokens, kWidth}).fill_(1).requires_grad_();
  backpropagate(ops->experts(x, routes, weights, {}, {}), x.detach());
  EXPECT_EQ(most_rows, kTokens + kExperts);
}

TEST(CudaBackend, RefusesACardWithoutBf16) {
  Platform platform = emulated_platform();
  platform.card.capability = 75;
  EXPECT_THROW(make_checked_backend(platform), InputError);
}

TEST(CudaBackend, KeepsWithinTheLimitsOfLibTorch) {
  EXPECT_TRUE(grouped_product_takes(1023, 5000, 8, 24));
  EXPECT_FALSE(grouped_product_takes(1024, 5000, 8, 24));
  EXPECT_FALSE(grouped_product_takes(4, int64_t{1} << 31, 8, 24));
  EXPECT_FALSE(grouped_product_takes(4, 5000, 8, 20));
  AttentionLayout layout;
  EXPECT_TRUE(flash_takes({2, 1, 256}, layout, 90));
  EXPECT_FALSE(flash_takes({2, 1, 256}, layout, 86));
  EXPECT_FALSE(flash_takes({2, 1, 264}, layout, 90));
  layout.segments.resize(65536);
  EXPECT_FALSE(flash_takes({2, 1, 64}, layout, 90));
}

TEST(CudaBackend, NamesItsConfigsAsVllmDoesAndKeepsTilesWithinTheCard) {
  Platform platform = emulated_platform();
  platform.card = {host_device::kDevice, "NVIDIA H100 80GB HBM3", 90, 64 << 10};
  const auto ops = make_backend(platform, EnabledPaths::all());
  const WeightFormat format = WeightFormat::kBlockFp8;
  EXPECT_EQ(
      ConfigName::of(128, 384, format, ops->device_name()).file_name(),
      "E=128,N=384,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json");
  const ExpertTiles tiles = ops->default_tiles({128, 2048, 384, {8}}, format, 4096);
  EXPECT_EQ(fit_tiles(tiles, format, 64 << 10), tiles);
}

// Attention, Mamba and experts in a row, on one backend.
class Layers {
 public:
  explicit Layers(std::shared_ptr<const Backend> ops) : ops_(std::move(ops)) {}

  Tensor random(at::IntArrayRef shape) {
    return ops_->upload(at::randn(shape, generator_, at::kFloat).mul(0.25));
  }

  Tensor mamba(const Tensor& x, const RecurrentLayout& layout, const Tensor& store = {}) const {
    return ops_->mamba(x, kMamba, mamba_, layout, store);
  }

  // `sequences` prompts, each with two samples.
  Tensor train(int64_t sequences) {
    attention_layout_ = {};
    RecurrentLayout trees;
    for (int64_t i = 0; i < sequences; ++i) {
      trees.push_back({6 * i, 3, kNoState, kNoState, {2, 1}});
      attention_layout_.add_prompt(3);
      attention_layout_.add_continuation(2);
      attention_layout_.add_continuation(1);
    }
    const Tensor x = random({6 * sequences, kWidth}).requires_grad_();
    backpropagate(run(x, trees, {}, {}), x.detach());
    return x.grad();
  }

  std::vector<DrawnToken> decode(int64_t sequences, int64_t position) {
    const c10::NoGradGuard no_gradients;
    attention_layout_ = {};
    RecurrentLayout trees;
    std::vector<Draw> draws;
    for (int64_t i = 0; i < sequences; ++i) {
      attention_layout_.add_segment(1, std::vector<KeyTile>{{i, position + 1}});
      trees.push_back({i, 1, position == 0 ? kNoState : i, i});
      draws.push_back({i, {}, 0.5});
    }
    return ops_->draw(run(random({sequences, kWidth}), trees, kv_store_, states_), draws);
  }

  const MambaWeights& mamba_weights() const { return mamba_; }

  static constexpr MambaShape kMamba{4, 4, 2, 3, 4};

 private:
  static constexpr int64_t kWidth = 16;
  static constexpr int64_t kExperts = 4;
  static constexpr AttentionShape kAttention{2, 1, 8, 0.3F};

  Weight weight(at::IntArrayRef shape, bool for_product = true) {
    Weight made;
    const Tensor master = random(shape);
    for_product ? ops_->pack(master, Precision::kBfloat16, made)
                : hold(master, Precision::kBfloat16, made);
    made.gradient = master.zero_();
    return made;
  }

  Tensor run(Tensor x, const RecurrentLayout& trees, const Tensor& kv, const Tensor& states) {
    const Tensor qkv = ops_->linear(ops_->rms_norm(x, gain_, 1, 1e-5F), qkv_, nullptr, {});
    const Tensor rotated = ops_->rope(qkv, kAttention, random({x.size(0), kAttention.head_dim}));
    x = ops_->attention(rotated, kAttention, attention_layout_, kv);
    x = mamba(ops_->linear(x, projection_, nullptr, {}), trees, states);
    const Routes routes = ops_->route(ops_->linear(x, router_, nullptr, {}), {2, true}, {});
    // The CPU's tiles, which must be fitted like those of any config file.
    return ops_->experts(x, routes, experts_, {}, x);
  }

  std::shared_ptr<const Backend> ops_;
  at::Generator generator_ = at::detail::createCPUGenerator(0);
  Weight gain_ = weight({kWidth}, false);
  Weight qkv_ = weight({kAttention.width(), kWidth});
  Weight projection_ = weight({kMamba.width(), kWidth});
  Weight router_ = weight({kExperts, kWidth});
  MambaWeights mamba_{weight({kMamba.channels(), 1, kMamba.taps}, false),
                      {},
                      weight({kMamba.heads}, false),
                      weight({kMamba.heads}, false),
                      weight({kMamba.heads}, false)};
  ExpertWeights experts_{Activation::kSwiGlu, weight({2 * kExperts, 8, kWidth}),
                         weight({kExperts, kWidth, 8})};
  Tensor kv_store_ = ops_->new_kv_store(kAttention, 8);
  Tensor states_ = random({8, kMamba.slot_values()});
  AttentionLayout attention_layout_;
};

struct Cost {
  int64_t launches;
  int64_t waits;
};

Cost cost_of(const std::function<void()>& work) {
  const auto so_far = [] {
    const host_device::Counts counts = host_device::counts();
    return Cost{counts.launches + emulator::counters().launches, counts.synchronisations};
  };
  const Cost before = so_far();
  work();
  return {so_far().launches - before.launches, so_far().waits - before.waits};
}

Layers cuda_layers() { return Layers(make_backend(emulated_platform(), EnabledPaths::all())); }

TEST(CudaBackend, ADecodeStepWaitsOnceAndLaunchesNoMoreForMoreSequences) {
  Layers layers = cuda_layers();
  const Cost few = cost_of([&] { layers.decode(2, 0); });
  const Cost many = cost_of([&] { layers.decode(7, 0); });
  EXPECT_EQ(few.waits, 1);
  EXPECT_EQ(many.waits, 1);
  EXPECT_EQ(few.launches, many.launches);
  // The same layouts again, as the next layer would see them, save one upload each.
  EXPECT_EQ(cost_of([&] { layers.decode(7, 0); }).launches, many.launches - 2);
  EXPECT_EQ(cost_of([&] { layers.decode(7, 1); }).launches, many.launches);
}

TEST(CudaBackend, TrainingNeverWaitsAndLaunchesNoMoreForMoreSequences) {
  Layers layers = cuda_layers();
  layers.train(1);
  const Cost few = cost_of([&] { layers.train(2); });
  const Cost many = cost_of([&] { layers.train(5); });
  EXPECT_EQ(many.waits, 0);
  EXPECT_EQ(few.launches, many.launches);
}

// NVIDIA's own images turn it on.
TEST(CudaBackend, NeitherTheScanNorTheCheckLetsTf32In) {
  const int64_t before = host_device::counts().tf32_products;
  cuda_layers().train(1);
  EXPECT_EQ(check_path(emulated_platform(), Path::kEmbedding, kSmall), "");
  EXPECT_EQ(host_device::counts().tf32_products, before);
  const Tensor x = emulated_platform().empty({2, 2});
  x.matmul(x);
  EXPECT_EQ(host_device::counts().tf32_products, before + 1);
}

TEST(CudaBackend, TakesEmptyBatches) {
  Layers layers = cuda_layers();
  EXPECT_EQ(layers.train(0).size(0), 0);
  EXPECT_TRUE(layers.decode(0, 0).empty());
}

TEST(CudaBackend, GradientsPassThroughEveryLayerAsThePortableOnesDo) {
  const Tensor expected = Layers(std::make_shared<Backend>(Precision::kBfloat16)).train(2);
  const Tensor error = cuda_layers().train(2).cpu().sub(expected);
  EXPECT_LT(error.norm().item<double>(), 0x1p-6 * expected.norm().item<double>());
}

// Decays from nearly none, which carries a state over many chunks, to nearly total.
TEST(ChunkedScan, MatchesTheSequentialOneAcrossChunksAndBranches) {
  const RecurrentLayout layout{{0, 130, kNoState, kNoState, {65, 0, 2}},
                               {197, 1, kNoState, kNoState, {64}},
                               {262, 64, kNoState, kNoState, {1}}};
  const auto results = [&](Layers layers) {
    const MambaWeights& weights = layers.mamba_weights();
    for (int64_t head = 0; head < Layers::kMamba.heads; ++head)
      weights.a_log.values[head].fill_(3 * head - 7);
    const Tensor x = layers.random({327, Layers::kMamba.width()}).mul(4).requires_grad_();
    const Tensor y = layers.mamba(x, layout);
    backpropagate(y, layers.random(y.sizes()));
    return std::vector{y,
                       x.grad(),
                       weights.taps.gradient,
                       weights.dt_bias.gradient,
                       weights.a_log.gradient,
                       weights.skip.gradient};
  };
  const auto expected = results(Layers(std::make_shared<Backend>(Precision::kBfloat16)));
  const auto actual = results(cuda_layers());
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto magnitude = expected[i].abs().max().item<double>();
    EXPECT_TRUE(actual[i].cpu().allclose(expected[i], 0, 2e-5 * magnitude)) << "result " << i;
  }
}

}  // namespace
}  // namespace samestep::cuda
