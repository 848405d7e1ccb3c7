#include "kernels/cuda/attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <optional>
#include <vector>

#include "emulator/emulator.h"
#include "ops/autograd.h"
#include "ops/checks/parity_check.h"
#include "oracle.h"

namespace samestep::oracle {
namespace {

using cuda::AttentionPlan;

AttentionShape shape_of(int64_t kv_heads, int64_t group, int64_t head_dim) {
  return {kv_heads * group, kv_heads, head_dim, 1 / std::sqrt(static_cast<float>(head_dim))};
}

// One row's attention by its definition, in FP64. Only the weights are rounded, each against the
// highest score so far in its span, as the tensor cores get them.
Tensor attend_by_definition(const Tensor& queries, const Tensor& context,
                            const AttentionShape& shape) {
  const Tensor by_head =
      context.to(at::kDouble).repeat_interleave(shape.group(), 2).permute({1, 2, 0, 3});
  const Tensor scores = by_head[0].matmul(queries.to(at::kDouble).unsqueeze(2)) * shape.scale;
  const Tensor origins = scores.clone();
  for (int64_t key = 0; key < scores.size(1); key += cuda::kBlockKeys) {
    const int64_t end = key + cuda::kBlockKeys;
    origins.slice(1, key, end)
        .copy_(scores.slice(1, key - key % cuda::kSpanKeys, end).amax(1, true));
  }
  const Tensor peak = scores.amax(1, true);
  const Tensor weights = (scores - origins).exp().to(at::kBFloat16) * (origins - peak).exp();
  return ((weights * by_head[1]).sum(1) / (scores - peak).exp().sum(1)).flatten();
}

struct Sequence {
  int64_t keys;  // Its rows' own included.
  int64_t rows;
};

// A cache whose tiles are out of order and partly filled. Slots that hold no key are NaN.
struct Batch {
  Batch(const AttentionShape& shape, const std::vector<Sequence>& sequences, Dice& dice)
      : shape(shape) {
    int64_t tiles = 0;
    for (const auto& [keys, rows] : sequences) {
      std::vector<KeyTile> context;
      for (int64_t left = keys; left > 0; left -= context.back().count) {
        const int64_t count = dice.between(0, 1) == 0 ? kTileSlots : dice.between(1, kTileSlots);
        context.push_back({tiles++ ^ 5, std::min(left, count)});
      }
      layout.add_segment(rows, context);
    }
    store = poisoned({round_up(tiles, 8) * kTileSlots, 2, shape.kv_heads, shape.head_dim});
    for (const KeyTile& tile : layout.tiles) {
      const Tensor slots = store.narrow(0, tile.index * kTileSlots, tile.count);
      slots.copy_(normal(slots.sizes(), dice));
    }
    store = store.to(at::kBFloat16);
    qkv = normal({std::ssize(layout.slots), shape.width()}, dice).to(at::kBFloat16);
    store.flatten(1).index_copy_(0, at::tensor(layout.slots), qkv.slice(1, shape.query_width()));
  }

  Tensor attend(int64_t partials_per_row = 99, std::optional<int64_t> group = {}) const {
    const AttentionPlan plan(layout, {true, group.value_or(shape.group()), partials_per_row});
    const auto list = []<class T>(const std::vector<T>& all) {
      return cuda::List<T>{all.data(), std::ssize(all)};
    };
    const Tensor partials = poisoned({plan.partials, cuda::partial_floats(shape)});
    Tensor out = poisoned({qkv.size(0), shape.query_width()}, at::kBFloat16);
    cuda::attend(
        {shape, list(plan.rows), plan.runs.data(), list(plan.whole), list(plan.split), bf16s(qkv),
         bf16s(store), bf16s(out), nullptr, floats(partials), /*uses_warpgroups=*/true},
        nullptr);
    return out;
  }

  // Now and then a weight rounds the other way, which moves a few results a little further.
  void expect_as_defined() const {
    std::vector<Tensor> rows;
    for (const Segment& segment : layout.segments) {
      const Tensor context =
          store.index_select(0, at::tensor(slots_in(layout.context_of(segment))));
      for (int64_t i = 0; i < segment.rows; ++i) {
        const Tensor queries =
            qkv[segment.row + i].view({-1, shape.head_dim}).slice(0, 0, shape.heads);
        rows.push_back(
            attend_by_definition(queries, context.slice(0, 0, segment.position + i + 1), shape));
      }
    }
    const Tensor out = attend();
    EXPECT_LT((out != at::stack(rows).to(at::kBFloat16)).to(at::kFloat).mean().item<float>(), 0.02);
    EXPECT_TRUE(close(out, at::stack(rows), 3e-4));
    EXPECT_TRUE(close(out, ops().attention(qkv, shape, layout, store.clone(), {}), 0x1p-8));
  }

  AttentionShape shape;
  AttentionLayout layout;
  Tensor store;
  Tensor qkv;
};

TEST(CudaAttention, IsAsDefinedForEveryKindOfHeadAndHasNoBankConflicts) {
  constexpr int64_t kOfAnA100 = 163 << 10;
  Dice dice(1);
  const int64_t conflicts = emulator::counters().bank_conflicts;
  for (const int64_t head_dim : {8, 24, 64, 80, 128, 136, 256, 264, 512, 576}) {
    const auto shape = shape_of(dice.between(1, 2), dice.pick({1, 3, 8, 11, 20}), head_dim);
    SCOPED_TRACE(testing::Message() << shape.heads << " heads of " << head_dim);
    ASSERT_TRUE(cuda::supports(shape, kOfAnA100));
    Batch(shape, {{1, 1}, {dice.between(65, 300), 1}, {dice.between(9, 40), 9}}, dice)
        .expect_as_defined();
  }
  EXPECT_EQ(emulator::counters().bank_conflicts, conflicts);
  EXPECT_FALSE(cuda::supports(shape_of(1, 1, 68), kOfAnA100));
  EXPECT_FALSE(cuda::supports(shape_of(1, 1, 584), kOfAnA100));
  EXPECT_TRUE(cuda::supports(shape_of(1, 1, 256), 99 << 10));
  EXPECT_FALSE(cuda::supports(shape_of(1, 1, 264), 99 << 10));
}

TEST(CudaAttention, IsCausalAcrossSpansInEveryOrderOfThreads) {
  Dice dice(2);
  emulator::in_every_order([&] {
    Batch(shape_of(1, 2, 16), {{258, 4}, {70, 70}, {513, 2}, {513, 1}}, dice).expect_as_defined();
  });
}

TEST(CudaAttention, ScoresBeyondTheRangeOfExpDoNotOverflow) {
  Dice dice(4);
  Batch({2, 1, 16, 16}, {{600, 2}, {600, 1}}, dice).expect_as_defined();
}

TEST(CudaAttention, NoBitDependsOnHowTheWorkIsSharedOut) {
  Dice dice(5);
  const Batch batch(shape_of(2, 3, 24), {{300, 50}, {1100, 1}, {256, 1}}, dice);
  const Tensor whole = batch.attend(0);
  for (const int64_t partials : {1, 2, 4, 5}) EXPECT_TRUE(batch.attend(partials).equal(whole));
  for (const int64_t group : {1, 200}) EXPECT_TRUE(batch.attend(3, group).equal(whole));
}

// The prompt's keys leave the window within it, and within its samples.
TEST(CudaAttention, HasThePortableResultsAndOneSetOfBitsUnderAWindow) {
  for (const int64_t window : {1, 70}) {
    AttentionShape shape = shape_of(1, 2, 8);
    shape.window = window;
    const CheckSizes sizes{
        .prompt_rows = 230, .continuation_rows = 75, .attention = shape, .context_rows = 300};
    for (const CheckedOp op : {CheckedOp::kAttention, CheckedOp::kCachedAttention})
      EXPECT_EQ(compare_with_portable(*card(), op, sizes, 0x1p-6), "") << window;
    for (const CheckedOp op : {CheckedOp::kCachedAttention, CheckedOp::kDecodeStep})
      EXPECT_EQ(compare_batches(*card(), op, sizes), "") << window;
  }
}

TEST(CudaAttention, NoBitDependsOnTheKindOfMmaOrTheNumberOfBuffers) {
  AttentionLayout layout;
  layout.add_prompt(70);
  layout.add_continuation(61);
  const AttentionShape shape = shape_of(1, 1, 72);
  const auto attend_and_differentiate = [&](const emulator::Settings& settings) {
    const emulator::ScopedSettings scope(settings);
    Dice dice(7);
    const Tensor qkv =
        on_card(normal({131, shape.width()}, dice).to(at::kBFloat16)).requires_grad_();
    const auto backend = card();
    const Tensor out = backend->attention(qkv, shape, layout, {}, {});
    backpropagate(out, out.detach());
    return at::cat({out.detach().cpu(), qkv.grad().cpu()}, 1);
  };
  EXPECT_TRUE(attend_and_differentiate({.shared_bytes = 99 << 10, .architecture = 86})
                  .equal(attend_and_differentiate({})));
}

TEST(CudaAttention, DecodeAndPrefillGiveTheBitsOfTraining) {
  for (const auto& [shape, prompt] :
       {std::pair{shape_of(2, 2, 8), 255}, {shape_of(1, 1, 136), 510}}) {
    const CheckSizes sizes{.continuation_rows = 4, .attention = shape, .context_rows = prompt};
    EXPECT_EQ(compare_batches(*card(), CheckedOp::kCachedAttention, sizes), "");
  }
}

TEST(CudaAttention, SamplesReadTheSpansOfTheirPromptOnce) {
  AttentionLayout layout;
  for (int64_t sample = 0; sample < 12; ++sample) {
    std::vector<KeyTile> context;
    append_tiles(context, sample < 10 ? 0 : 100, 600);
    append_tiles(context, 200 + sample, 3);
    layout.add_segment(1, context);
  }
  // Two queries to a key, so 8 rows fill a task. The third span has each sample's own keys.
  std::vector<int64_t> rows_by_task;
  for (const cuda::QueryTask& task : AttentionPlan(layout, {true, 2, 99}).split) {
    if (task.last_span < 2) rows_by_task.push_back(task.rows);
    EXPECT_TRUE(task.last_span < 2 || task.rows == 1);
  }
  EXPECT_EQ(rows_by_task, (std::vector<int64_t>{8, 8, 2, 2, 2, 2}));
}

// The first prompt has enough readers for its keys' gradients to be summed from parts.
TEST(CudaAttention, HasThePortableGradientsAndRepeatsThemInEveryOrderOfThreads) {
  for (const auto& [shape, rows] :
       {std::pair{shape_of(1, 1, 8), 200}, {shape_of(2, 3, 72), 5}, {shape_of(1, 2, 136), 30}}) {
    AttentionLayout layout;
    for (const int64_t prompt : {rows / 2 + 40, 1}) {
      layout.add_prompt(prompt);
      for (const int64_t size : {prompt > 1 ? rows : 2, 1, prompt > 1 ? rows : 3})
        layout.add_continuation(size);
    }
    EXPECT_EQ(cuda::KeyPlan(layout, 0).partials, rows == 200 ? 2 : 0);
    const auto gradient = [&](const Backend& backend) {
      Dice dice(6);
      const auto random = [&](int64_t width) {
        return backend.upload(normal({std::ssize(layout.slots), width}, dice).to(at::kBFloat16))
            .to(backend.activation_type());
      };
      const Tensor qkv = random(shape.width()).requires_grad_();
      backpropagate(backend.attention(qkv, shape, layout, {}, {}), random(shape.query_width()));
      return qkv.grad().cpu();
    };
    const Tensor first = gradient(*card());
    const Tensor expected = gradient(ops());
    // Row by row, since late keys have far smaller gradients than early ones.
    EXPECT_LT(((first - expected).norm(2, 1) / expected.norm(2, 1)).max().item<double>(), 0x1p-6);
    emulator::in_every_order([&] { EXPECT_TRUE(gradient(*card()).equal(first)); });
  }
}

TEST(CudaAttention, NoRowsLaunchNothing) {
  const int64_t launches = emulator::counters().launches;
  cuda::attend({.shape = shape_of(1, 1, 8), .rows = {}}, nullptr);
  EXPECT_EQ(emulator::counters().launches, launches);
}

}  // namespace
}  // namespace samestep::oracle
