#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <functional>

#include "device/host_device.h"
#include "emulator/emulator.h"
#include "kernels/cuda/product_tiles.h"
#include "ops/autograd.h"
#include "ops/cuda/check.h"
#include "ops/portable/weights.h"
#include "ops/tuning/look_up.h"
#include "stand_ins.h"

namespace samestep::cuda {
namespace {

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
TEST(CudaBackend, ExpertsBackwardHasRowsOnlyForChoicesThatCouldBeHeld) {
  constexpr int64_t kTokens = 10, kTopK = 4, kExperts = 2, kWidth = 16;
  static int64_t most_rows = 0;
  Platform platform = emulated_platform();
  platform.kernels.activate_backward = [](const ActivationGradient& args, Stream stream) {
    most_rows = args.rows;
    activate_backward(args, stream);
  };
  const auto ops = make_backend(platform, EnabledPaths::all());
  ExpertWeights weights{Activation::kSquaredRelu, {}, {}, 2, 4};
  for (Weight* weight : {&weights.up, &weights.down}) {
    ops->pack(platform.empty({kExperts, kWidth, kWidth}).fill_(0.5), Precision::kBfloat16, *weight);
  }
  const Routes routes{platform.empty({kTokens, kTopK}, at::kLong).fill_(-1),
                      platform.empty({kTokens, kTopK}).fill_(1)};
  routes.ids.select(1, 0).fill_(2);
  const Tensor x = platform.empty({kTokens, kWidth}).fill_(1).requires_grad_();
  backpropagate(ops->experts(x, routes, weights, {}, {}), x.detach());
  EXPECT_EQ(most_rows, kTokens * kExperts);
}

TEST(CudaBackend, ThePeakOfMemoryCountsTheCacheOnlyWhileItIsHeld) {
  constexpr int64_t kMebibyte = 1 << 20;
  const auto ops = make_backend(emulated_platform(), EnabledPaths::all());
  const int64_t size = *ops->peak_device_memory() + 8 * kMebibyte;
  const int64_t others = host_device::counts().allocated_bytes;
  const Tensor store = ops->new_store({size}, at::kByte);
  const auto peak_with = [&](int64_t bytes) {
    store.new_empty({bytes});
    return *ops->peak_device_memory() - others;
  };
  ops->release_store(store);
  EXPECT_NEAR(peak_with(kMebibyte), size, 8);
  ops->reclaim_store(store);
  EXPECT_NEAR(peak_with(kMebibyte), size + kMebibyte, 8);
}

TEST(CudaBackend, NamesItsConfigsAsVllmDoesAndKeepsTilesWithinTheCard) {
  Platform platform = emulated_platform();
  platform.card = {host_device::kDevice, "NVIDIA H100 80GB HBM3", 90, 64 << 10, 132};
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
    const Tensor rotated = ops_->prepare_heads(
        qkv, kAttention, {.rope_table = random({x.size(0), kAttention.head_dim})});
    x = ops_->attention(rotated, kAttention, attention_layout_, kv, {});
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
  // The same layouts again, as the next layer would see them, save their uploads.
  EXPECT_EQ(cost_of([&] { layers.decode(7, 0); }).launches, many.launches - 5);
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
  EXPECT_EQ(check_path(emulated_platform(), Path::kEmbedding, {}), "");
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
    const Tensor x = layers.random({327, Layers::kMamba.width()})
                         .mul(4)
                         .to(at::kBFloat16)
                         .to(at::kFloat)
                         .requires_grad_();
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
