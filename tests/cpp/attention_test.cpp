#include <ATen/Parallel.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/tensor.h>

#include "kernel_sets.h"
#include "kernels/cpu/query_blocks.h"
#include "ops/backend.h"
#include "ops/checks/parity_check.h"

namespace samestep {
namespace {

// Takes the next free tiles, and leaves a part of some empty, as pages that are shared may.
struct TileSupply {
  void append(std::vector<KeyTile>& context, int64_t slots) {
    while (slots > 0) {
      context.push_back({next++, std::min<int64_t>(slots, dice.pick({32, 32, 32, 7, 1, 19}))});
      slots -= context.back().count;
    }
  }

  Dice& dice;
  int64_t next = 0;
};

class Attention : public testing::TestWithParam<std::string> {
 protected:
  void TearDown() override { at::set_num_threads(threads_); }

 private:
  int threads_ = at::get_num_threads();
  c10::NoGradGuard no_gradients_;
};

TEST_P(Attention, DecodeAndPrefillHaveTheTrainersBitsAcrossSpans) {
  const auto ops = named_backend(GetParam(), Precision::kBfloat16);
  for (const int64_t context : {250, 256, 505}) {
    EXPECT_EQ(compare_batches(*ops, CheckedOp::kCachedAttention, {.context_rows = context}), "")
        << context;
  }
}

// The trainer's tiles are full, and each sample's last row decodes beside the others'.
TEST_P(Attention, SamplesThatShareAPromptHaveTheTrainersBitsWhereverTilesAreCut) {
  for (int64_t seed = 0; seed < 10; ++seed) {
    Dice dice(seed);
    const auto ops =
        named_backend(GetParam(), seed == 0 ? Precision::kFloat32 : Precision::kBfloat16);
    const AttentionShape shape{dice.pick({2, 6, 14}), 2, dice.pick({10, 40}), 0.3F};
    const int64_t prompt_rows = dice.pick({33, 240, 300});
    TileSupply tiles{dice};
    std::vector<KeyTile> prompt;
    tiles.append(prompt, prompt_rows);
    AttentionLayout whole;
    AttentionLayout prefill;
    AttentionLayout decode;
    whole.add_prompt(prompt_rows);
    prefill.add_segment(prompt_rows, prompt);
    std::vector<int64_t> last_rows;
    for (int64_t sample = dice.between(2, 20); sample > 0; --sample) {
      const int64_t rows = dice.between(1, 40);
      std::vector<KeyTile> context = prompt;
      tiles.append(context, rows);
      whole.add_continuation(rows);
      prefill.add_segment(rows, context);
      decode.add_segment(1, context);
      last_rows.push_back(std::ssize(whole.slots) - 1);
    }
    const Tensor qkv = random_tensor(dice, {std::ssize(whole.slots), shape.width()}).mul(2);
    const Tensor trained = ops->attention(qkv, shape, whole, {}, {});
    const Tensor store = ops->new_kv_store(shape, tiles.next).fill_(NAN);
    at::set_num_threads(dice.pick({1, 2, 3}));
    EXPECT_TRUE(ops->attention(qkv, shape, prefill, store, {}).equal(trained)) << seed;
    const Tensor last = at::tensor(last_rows);
    EXPECT_TRUE(ops->attention(qkv.index_select(0, last), shape, decode, store, {})
                    .equal(trained.index_select(0, last)))
        << seed;
  }
}

TEST_P(Attention, ScoresThatRiseOrFallFromSpanToSpanMatchThePortableForm) {
  const AttentionShape shape{2, 1, 16, 0.25F};
  AttentionLayout layout;
  layout.add_prompt(600);
  for (const double end : {30, -30}) {
    Dice dice(0);
    const Tensor qkv = random_tensor(dice, {600, shape.width()});
    qkv.select(1, 0).fill_(4);
    qkv.select(1, shape.query_width()).copy_(at::linspace(-end, end, 600));
    const auto attend = [&](const std::string& name) {
      return named_backend(name, Precision::kBfloat16)->attention(qkv, shape, layout, {}, {});
    };
    EXPECT_TRUE(attend(GetParam()).allclose(attend("portable"), 0, 2e-5)) << end;
  }
}

SAMESTEP_FOR_EACH_KERNEL_SET(Attention);

TEST(QueryBlocks, DecodingSamplesOfOnePromptShareABlockAndItsWholeTiles) {
  AttentionLayout layout;
  const auto decode = [&](int64_t prompt_tile, int64_t own_tile) {
    std::vector<KeyTile> context{{0, 32}};  // A system prompt.
    append_tiles(context, prompt_tile, 70);
    append_tiles(context, own_tile, 5);
    layout.add_segment(1, context);
  };
  for (const int64_t own : {10, 11, 12}) decode(1, own);
  for (const int64_t own : {13, 14, 15, 16, 17}) decode(4, own);
  std::vector<std::array<int64_t, 3>> found;
  for (const cpu::QueryBlock& block : cpu::cut_into_query_blocks(layout, {3, 12, 32}))
    found.push_back({block.segment, block.size, block.shared_keys});
  EXPECT_EQ(found, (std::vector<std::array<int64_t, 3>>{{0, 9, 96}, {3, 12, 96}, {7, 3, 107}}));
}

}  // namespace
}  // namespace samestep
