#include "kernels/cuda/norms.h"

#include <ATen/ops/cat.h>

#include <vector>

#include "cpp/split_master.h"
#include "emulator/emulator.h"
#include "kernels/cuda/activation.h"
#include "kernels/cuda/optimizer.h"
#include "oracle.h"

namespace samestep::oracle {
namespace {

constexpr double kNormTolerance = 2e-6;
constexpr double kSumTolerance = 2e-5;  // For gradients, which are sums that may cancel.
constexpr float kEps = 1e-3F;

// Its gradient starts from something, as a backward pass must add to it.
struct Trained {
  Trained(int64_t size, Dice& dice)
      : weight(weight_of(normal({size}, dice))), gradient(normal({size}, dice)) {
    weight.gradient = gradient.clone();
  }

  Weight weight;    // The portable op adds to this one's gradient,
  Tensor gradient;  // and the kernel to this.
};

void check_rms_norm(int64_t rows, int64_t groups, int64_t size, Dice& dice) {
  SCOPED_TRACE(testing::Message() << rows << " rows, " << groups << " groups of " << size);
  const Tensor x = normal({rows, groups * size}, dice).requires_grad_();
  const Tensor dy = normal(x.sizes(), dice).to(at::kBFloat16);
  const Tensor d_residual = groups == 1 ? normal(x.sizes(), dice) : Tensor();
  const Trained scale(x.size(1), dice);
  const Tensor expected = ops().rms_norm(x, scale.weight, groups, kEps);
  expected.backward(dy);
  if (d_residual.defined()) x.backward(d_residual);

  const cuda::RmsNorm args{rows, x.size(1), groups, kEps, floats(x), floats(scale.weight.values)};
  const Tensor y = poisoned(x.sizes(), at::kBFloat16);
  const Tensor dx = poisoned(x.sizes());
  const Tensor scratch = poisoned({cuda::backward_scratch(args)});
  cuda::rms_norm(args, bf16s(y), nullptr);
  cuda::rms_norm_backward(args, bf16s(dy), floats(d_residual), floats(dx), floats(scale.gradient),
                          floats(scratch), nullptr);
  EXPECT_TRUE(close(y, expected, kNormTolerance));
  EXPECT_TRUE(close(dx, x.grad(), kSumTolerance));
  EXPECT_TRUE(close(scale.gradient, scale.weight.gradient, kSumTolerance));
}

TEST(CudaNorms, RmsNormMatchesThePortableOpInEveryOrderOfThreads) {
  Dice dice(1);
  emulator::in_every_order([&] { check_rms_norm(2, 2, 301, dice); });
  check_rms_norm(0, 1, 8, dice);
  check_rms_norm(3, 1, 2688, dice);
  check_rms_norm(150, 3, 5, dice);
  check_rms_norm(2100, 1, 4, dice);
}

void check_head_norm_rope(int64_t rows, const AttentionShape& shape, bool norm, bool rope,
                          Dice& dice) {
  SCOPED_TRACE(testing::Message() << "heads of " << shape.head_dim << ", " << norm << rope);
  const Tensor rounded = normal({rows, shape.width()}, dice).to(at::kBFloat16);
  const Tensor x = rounded.to(at::kFloat).requires_grad_();
  const Tensor dy = normal(x.sizes(), dice).to(at::kBFloat16);
  const Tensor angles = normal({rows, shape.head_dim / 2}, dice);
  const Tensor rope_table = rope ? at::cat({angles.cos(), angles.sin()}, 1) : Tensor();
  const Trained queries(shape.head_dim, dice);
  const Trained keys(shape.head_dim, dice);
  Tensor expected = norm ? ops().head_norm(x, shape, queries.weight, keys.weight, kEps) : x;
  if (rope) expected = ops().rope(expected, shape, rope_table);
  expected.backward(dy);

  const cuda::HeadNormRope args{shape,
                                rows,
                                kEps,
                                bf16s(rounded),
                                norm ? floats(queries.weight.values) : nullptr,
                                norm ? floats(keys.weight.values) : nullptr,
                                floats(rope_table)};
  const Tensor y = poisoned(x.sizes(), at::kBFloat16);
  const Tensor dx = poisoned(x.sizes(), at::kBFloat16);
  const Tensor scratch = poisoned({cuda::backward_scratch(args)});
  cuda::head_norm_rope(args, bf16s(y), nullptr);
  cuda::head_norm_rope_backward(args, bf16s(dy), bf16s(dx), floats(queries.gradient),
                                floats(keys.gradient), floats(scratch), nullptr);
  EXPECT_TRUE(close(y, expected, kNormTolerance));
  EXPECT_TRUE(close(dx, x.grad(), kSumTolerance));
  EXPECT_TRUE(close(queries.gradient, queries.weight.gradient, kSumTolerance));
  EXPECT_TRUE(close(keys.gradient, keys.weight.gradient, kSumTolerance));
}

TEST(CudaNorms, HeadNormAndRopeMatchThePortableOpsTogetherAndApart) {
  Dice dice(2);
  for (const AttentionShape& shape :
       std::vector<AttentionShape>{{15, 3, 128}, {3, 1, 6}, {2, 2, 260}}) {
    check_head_norm_rope(3, shape, true, true, dice);
    check_head_norm_rope(2, shape, true, false, dice);
    check_head_norm_rope(2, shape, false, true, dice);
  }
  check_head_norm_rope(40, {2, 1, 10}, true, true, dice);
  check_head_norm_rope(2, {2, 1, 7}, true, false, dice);
}

TEST(CudaNorms, ARowsBitsDependOnNeitherItsBatchNorItsAddress) {
  Dice dice(3);
  const Tensor x = normal({3, 1001}, dice);
  const Tensor weight = normal({1001}, dice);
  const auto normalised = [&](const Tensor& rows) {
    Tensor y = poisoned(rows.sizes(), at::kBFloat16);
    cuda::rms_norm({rows.size(0), 1001, 1, kEps, floats(rows), floats(weight)}, bf16s(y), nullptr);
    return y;
  };
  EXPECT_TRUE(normalised(x)[1].equal(normalised(x.narrow(0, 1, 1).clone())[0]));
}

TEST(CudaActivation, HasThePortableOpsGradient) {
  Dice dice(4);
  for (const Activation activation : {Activation::kSwiGlu, Activation::kSquaredRelu}) {
    for (const int width : {3, 768, 1027}) {
      const Tensor sums =
          normal({3, first_projections(activation) * width}, dice).to(at::kBFloat16);
      sums[0][0].fill_(-200);
      sums[0][1].fill_(200);
      const Tensor dy = normal({3, width}, dice).to(at::kBFloat16);
      const Tensor x = sums.to(at::kFloat).requires_grad_();
      ops().activate(x, activation).backward(dy);
      const Tensor dx = poisoned(x.sizes(), at::kBFloat16);
      cuda::activate_backward({activation, 3, width, bf16s(sums), bf16s(dy), bf16s(dx)}, nullptr);
      EXPECT_TRUE(close(dx, x.grad(), kNormTolerance)) << width;
    }
  }
}

TEST(CudaAdamW, MatchesThePortableOpOverSeveralSteps) {
  Dice dice(5);
  const int64_t size = 2051;
  // Rows of this matrix start at different alignments.
  const Tensor state = normal({3, size}, dice).abs();
  const Tensor expected = state.clone();
  for (const int64_t count : {1, 2, 1000}) {
    const AdamWStep step{0.1, 0.9, 0.999, 1e-2, 0.1, 0.5, count};
    const Tensor gradient = normal({size}, dice);
    ops().adamw(step, {expected[0], expected[1], expected[2]}, gradient.clone());
    cuda::adamw(step,
                {size, floats(state[0]), floats(gradient), floats(state[1]), floats(state[2])},
                nullptr);
    EXPECT_TRUE(close(state, expected, kNormTolerance));
    EXPECT_FALSE(gradient.any().item<bool>());
  }
}

TEST(CudaAdamW, ASplitMasterKeepsEveryBit) {
  expect_split_master_is_exact(*card(), {3, 37, 72});
  expect_split_master_is_exact(*card(), {5, 7});  // Its rows are padded.
}

}  // namespace
}  // namespace samestep::oracle
