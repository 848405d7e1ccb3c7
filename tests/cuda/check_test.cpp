#include "ops/cuda/check.h"

#include <gtest/gtest.h>

#include <array>

#include "core/error.h"
#include "emulator/emulator.h"
#include "ops/checks/parity_check.h"
#include "sabotage.h"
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
    {{"LibraryProduct", Path::kProducts,
      [](Platform& p) {
        p.kernels.library_product = [](const Tensor& a, const Tensor& b, Tensor total, double,
                                       double alpha) {
          library_product(a, b, std::move(total), 0, alpha);
        };
      }},
     {"Adapters", Path::kProducts,
      [](Platform& p) {
        p.kernels.multiply = [](const Product& args, auto... rest) {
          Product unscaled = args;
          unscaled.adapter.bands[1].scale = 1;
          multiply(unscaled, rest...);
        };
      }},
     {"SplitProduct", Path::kProducts, split_small_products},
     {"Fp32Product", Path::kFp32Products,
      [](Platform& p) {
        p.kernels.multiply_fp32 = [](const Fp32Product& args, Stream stream) {
          multiply_fp32(args, stream);
          args.results[0] += 0.01F;
        };
      }},
     {"Quantising", Path::kEightBitProducts,
      [](Platform& p) {
        p.kernels.quantise_rows = [](const QuantiseRows& rows, Stream stream) {
          quantise_rows(rows, stream);
          std::fill_n(rows.codes, rows.width, 0);
        };
      }},
     {"Warpgroups", Path::kWarpgroups,
      [](Platform& p) {
        p.kernels.add_weight_gradient = [](const WeightGradient& args, bool warpgroups,
                                           Stream stream) {
          if (!warpgroups) add_weight_gradient(args, warpgroups, stream);
        };
      }},
     {"OneTmaShape", Path::kTmaProducts,
      [](Platform& p) {
        p.kernels.multiply_with_tma = [](const Product& args, TileShape shape, auto... rest) {
          multiply_with_tma(args, shape, rest...);
          if (shape.columns == 192 && args.is_fp32) *static_cast<uint32_t*>(args.results) ^= 1;
        };
      }},
     {"OrderOfAddition", Path::kWarpgroupAttention,
      [](Platform& p) {
        p.kernels.multiply = [](const Product& args, const ExpertTiles& tiles, bool warpgroups,
                                Stream stream) {
          multiply(args, tiles, warpgroups, stream);
          if (warpgroups && args.is_fp32) *static_cast<uint32_t*>(args.results) ^= 1;
        };
      }},
     {"WarpgroupAttention", Path::kWarpgroupAttention,
      [](Platform& p) {
        p.kernels.attend_backward = [](const AttentionGradient& args, Stream stream) {
          AttentionGradient softer = args;
          if (args.forward.uses_warpgroups) softer.forward.shape.scale *= 0.9F;
          attend_backward(softer, stream);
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
     {"Activation", Path::kProducts,
      [](Platform& p) {
        p.kernels.activate_backward = [](const ActivationGradient& args, Stream stream) {
          activate_backward(args, stream);
          std::fill_n(args.d_sums, args.width, 0);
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
     {"Experts", Path::kExperts,
      [](Platform& p) {
        p.kernels.sum_rows = [](const SumRows& args, Stream stream) {
          SumRows bare = args;
          bare.residual = nullptr;
          sum_rows(bare, stream);
        };
      }},
     {"ExpertGradients", Path::kExpertGradients,
      [](Platform& p) {
        p.kernels.multiply_transposed = [](const InputGradient& args, auto... rest) {
          InputGradient weaker = args;
          weaker.scale *= 0.9F;
          multiply_transposed(weaker, rest...);
        };
      }},
     {"SumRows", Path::kSumRows,
      [](Platform& p) {
        p.kernels.sum_rows = [](const SumRows& args, Stream stream) {
          SumRows unweighted = args;
          unweighted.weights = nullptr;
          sum_rows(unweighted, stream);
        };
      }},
     {"Attention", Path::kAttention,
      [](Platform& p) {
        p.kernels.attend = [](const Attention& args, Stream stream) {
          Attention softer = args;
          softer.shape.scale *= 0.9F;
          attend(softer, stream);
        };
      }},
     {"MovedSpan", Path::kSplitAttention, move_a_span},
     {"AttentionGradients", Path::kAttentionGradients,
      [](Platform& p) {
        p.kernels.attend_backward = [](const AttentionGradient& args, Stream stream) {
          AttentionGradient softer = args;
          softer.forward.shape.scale *= 0.9F;
          attend_backward(softer, stream);
        };
      }},
     {"Mamba", Path::kMamba,
      [](Platform& p) {
        p.kernels.mamba_step = [](const MambaStep& args, Stream stream) {
          MambaStep unbiased = args;
          unbiased.conv_bias = nullptr;
          mamba_step(unbiased, stream);
        };
      }},
     {"Gate", Path::kGate,
      [](Platform& p) {
        p.kernels.gate = [](const GatedRows& args, Stream stream) {
          GatedRows plain = args;
          plain.kind = Gate::kSigmoid;
          gate(plain, stream);
        };
      }},
     {"DeltaRule", Path::kDeltaRule,
      [](Platform& p) {
        p.kernels.delta_backward = [](const DeltaGradient& args, Stream stream) {
          delta_backward(args, stream);
          args.d_log_decays[args.shape.heads * args.shape.key_dim] += 0.1F;
        };
      }},
     {"Head", Path::kHead,
      [](Platform& p) {
        p.kernels.draw = [](const Logits& logits, auto... rest) {
          draw({logits.data, logits.rows, logits.vocab - 1}, rest...);
        };
      }},
     {"KeysOfADecodeStep", Path::kDecodeBuffers,
      [](Platform& p) {
        p.kernels.head_norm_rope = [](const HeadNormRope& args, auto... rest) {
          HeadNormRope unrotated = args;
          if (args.store != nullptr) unrotated.rope_table = nullptr;
          head_norm_rope(unrotated, rest...);
        };
      }},
     {"Optimizer", Path::kOptimizer, [](Platform& p) {
        p.kernels.adamw = [](const AdamWStep& step, const AdamWArrays& arrays, Stream stream) {
          AdamWStep later = step;
          ++later.count;
          adamw(later, arrays, stream);
        };
      }}});

Platform spoilt(std::initializer_list<std::string> names) {
  Platform platform = emulated_platform();
  for (const std::string& name : names)
    std::ranges::find(kSabotages, name, &Sabotage::name)->spoil(platform);
  return platform;
}

class WrongKernel : public testing::TestWithParam<Sabotage> {};

TEST_P(WrongKernel, FailsItsCheck) {
  const Path path = GetParam().path;
  CheckSizes sizes = kSmall;
  if (path == Path::kSplitAttention) sizes.context_rows = kSpanKeys + 9;
  if (path == Path::kProducts) sizes.prompt_rows = 9;
  sizes.every_tile = path == Path::kTmaProducts;
  EXPECT_TRUE(check_path(spoilt({GetParam().name}), path, sizes).ends_with(" differs"));
}

INSTANTIATE_TEST_SUITE_P(CudaCheck, WrongKernel, testing::ValuesIn(kSabotages),
                         [](const auto& test) { return test.param.name; });

void expect_every_path_passes(const CheckSizes& sizes, bool must_be_taken) {
  for (const auto& [path, name] : checked_paths()) {
    EXPECT_EQ(check_path(emulated_platform(), path, sizes, must_be_taken), "")
        << name << ", seed " << sizes.seed;
  }
}

TEST(CudaCheck, EachPathMatchesThePortableOpsOnRaggedShapes) {
  for (const CheckSizes& sizes : kRagged) expect_every_path_passes(sizes, /*must_be_taken=*/true);
}

TEST(CudaCheck, ShapesOutsideAPathsLimitsArePortable) {
  const CheckSizes odd{4, 2, 1, 13, 7, {2, 1, 6, 0.4F}, 3, 5, 2, {3, 2, 3, 3, 3}};
  expect_every_path_passes(odd, /*must_be_taken=*/false);
  for (const Path path :
       {Path::kEightBitProducts, Path::kExperts, Path::kSumRows, Path::kAttention}) {
    EXPECT_NE(check_path(emulated_platform(), path, odd, /*must_be_taken=*/true), "");
  }
}

TEST(CudaCheck, PassesTheCheckThatACardGets) {
  for (CheckSizes sizes : sizes_for_a_card()) {
    sizes.every_tile = false;
    expect_every_path_passes(sizes, /*must_be_taken=*/true);
  }
}

TEST(CudaCheck, CanReachTilesThatAreNotTheDefault) {
  Platform platform = emulated_platform();
  platform.card.capability = 80;
  platform.card.shared_bytes = 32 << 10;  // Which leaves few candidates.
  CheckSizes sizes = kSmall;
  sizes.every_tile = true;
  EXPECT_EQ(check_path(platform, Path::kExperts, sizes), "");
  platform.kernels.multiply = [](const Product& args, const ExpertTiles& tiles, auto... rest) {
    multiply(args, tiles, rest...);
    if (tiles.stages == 2) *static_cast<uint16_t*>(args.results) ^= 1;
  };
  EXPECT_EQ(check_path(platform, Path::kExperts, kSmall), "");
  EXPECT_NE(check_path(platform, Path::kExperts, sizes), "");
}

std::string stderr_of(const std::function<void()>& work) {
  testing::internal::CaptureStderr();
  work();
  return testing::internal::GetCapturedStderr();
}

TEST(CudaCheck, AFailedPathIsNamedAndAloneGivesWay) {
  Platform platform = spoilt({"RmsNorm"});
  platform.kernels.mamba_step = [](const MambaStep&, Stream) { throw RunError("No such kernel."); };
  std::shared_ptr<const Backend> ops;
  const std::string said = stderr_of([&] { ops = make_checked_backend(platform, {kSmall}); });
  EXPECT_TRUE(said.starts_with(
      "samestep: WARNING: The self-check of CUDA's RMS norm failed on Emulated H100:\n"))
      << said;
  EXPECT_EQ(said.find("WARNING", said.find('\n')), said.rfind("WARNING")) << "Only two: " << said;
  EXPECT_NE(said.find("recurrence failed on Emulated H100:\n  No such kernel."), std::string::npos);
  EXPECT_TRUE(said.ends_with("so train/max_logprob_gap may not be 0.\n")) << said;

  const auto our_launches = [&](CheckedOp op) {
    const int64_t before = emulator::counters().launches;
    EXPECT_EQ(compare_with_portable(*ops, op, kSmall, 2e-5), "");
    return emulator::counters().launches - before;
  };
  EXPECT_EQ(our_launches(CheckedOp::kRmsNorm), 0);
  EXPECT_EQ(our_launches(CheckedOp::kCachedMamba), 0);
  EXPECT_GT(our_launches(CheckedOp::kHeadNormAndRope), 0);
}

TEST(CudaCheck, SomePathsGiveWayToFormsThatAreStillExact) {
  Platform platform = spoilt({"Warpgroups", "MovedSpan", "AttentionGradients"});
  platform.runtime.reserve = [](at::Device, int64_t) -> std::unique_ptr<Reservation> {
    throw RunError("Not supported.");
  };
  CheckSizes sizes = kSmall;
  sizes.context_rows = kSpanKeys + 9;
  std::shared_ptr<const Backend> ops;
  const std::string said = stderr_of([&] { ops = make_checked_backend(platform, {sizes}); });
  for (const char* name :
       {"warpgroup products", "split attention", "attention's backward pass", "virtual memory"})
    EXPECT_NE(said.find(concat("CUDA's ", name, " failed")), std::string::npos) << said;
  EXPECT_TRUE(said.ends_with(
      "still agree to the bit, but gradients may differ by rounding from run to run.\n"))
      << said;
  for (const CheckedOp op : {CheckedOp::kExperts, CheckedOp::kAttention, CheckedOp::kReleasedStore})
    EXPECT_EQ(compare_with_portable(*ops, op, sizes, 0x1p-6), "");
  for (const CheckedOp op : {CheckedOp::kFrozenExperts, CheckedOp::kCachedAttention})
    EXPECT_EQ(compare_batches(*ops, op, sizes), "");

  sizes.attention.head_dim = 6;
  EXPECT_EQ(stderr_of([&] { compare_with_portable(*ops, CheckedOp::kCachedAttention, sizes, 1); }),
            "samestep: WARNING: This model's sizes are outside the limits of CUDA's attention. A "
            "slower form takes over. Sampler and trainer may now differ by rounding, so "
            "train/max_logprob_gap may not be 0.\n");
}

TEST(CudaCheck, RefusesACardWithoutBf16) {
  Platform platform = emulated_platform();
  platform.card.capability = 75;
  EXPECT_THROW(make_checked_backend(platform), InputError);
}

}  // namespace
}  // namespace samestep::cuda
