#include "rollout/decoder.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "cuda/stand_ins.h"
#include "emulator/emulator.h"
#include "host_device.h"
#include "model/files/model_folder.h"
#include "ops/cuda/backend.h"
#include "tiny_run.h"

namespace samestep {
namespace {

using cuda::EnabledPaths;
using cuda::Path;
using host_device::counts;

constexpr int64_t kRows = 3;
constexpr SamplerLimits kLimits{
    .max_sequence_tokens = 512, .cache_tokens = {}, .max_batch_sequences = kRows};
constexpr int64_t kTilesOfARow = kLimits.max_sequence_tokens / kTileSlots;

// Where kernels were told to find a step's inputs, and to leave its tokens.
std::vector<const void*> addresses;

cuda::Platform watched_platform() {
  cuda::Platform platform = cuda::emulated_platform();
  platform.kernels.head_norm_rope = [](const cuda::HeadNormRope& args, auto... rest) {
    addresses.push_back(args.rope_table);
    cuda::head_norm_rope(args, rest...);
  };
  platform.kernels.attend = [](const cuda::PagedAttention& args, cuda::Stream stream) {
    addresses.push_back(args.pages);
    cuda::attend(args, stream);
  };
  platform.kernels.mamba_step = [](const cuda::MambaStep& args, cuda::Stream stream) {
    addresses.push_back(args.trunks);
    cuda::mamba_step(args, stream);
  };
  platform.kernels.draw = [](const Logits& logits, const Draw* draws, int64_t count,
                             DrawnToken* drawn, cuda::Stream stream) {
    addresses.insert(addresses.end(), {draws, drawn});
    cuda::draw(logits, draws, count, drawn, stream);
  };
  return platform;
}

// Sequences of these lengths, whose tokens, pages, states and draws change with `turn`.
Work step_of(const std::vector<int64_t>& lengths, int64_t turn) {
  Work work;
  for (int64_t row = 0; row < std::ssize(lengths); ++row) {
    const int64_t place = (row + turn) % kRows;
    std::vector<KeyTile> context;
    append_tiles(context, place * kTilesOfARow, lengths[row]);
    work.batch.tokens.push_back(7 * turn + row);
    work.batch.attention.add_segment(1, context);
    work.batch.recurrence.push_back({row, 1, place, place});
    work.batch.head_rows.push_back(row);
    work.draws.push_back({row, {.top_p = 0.9}, RandomKey(turn).child(row).uniform()});
  }
  return work;
}

class Decoding : public testing::TestWithParam<const char*> {
 protected:
  Model model_with(EnabledPaths paths) const {
    Model model(ModelFolder(run_.folder.path()).architecture(),
                cuda::make_backend(watched_platform(), paths));
    model.load(run_.folder.path(), EightBit::kWiden);
    return model;
  }

  // The same each time.
  Cache random_cache() const {
    const Cache cache = model_.new_cache(kRows * kTilesOfARow, kRows);
    const at::Generator generator = at::detail::createCPUGenerator(1);
    for (const Tensor& store : cache) {
      if (store.defined()) store.copy_(at::randn(store.sizes(), generator));
    }
    return cache;
  }

  TinyRun run_{GetParam()};
  Model model_ = model_with(EnabledPaths::all());
  Decoder decoder_{model_, kLimits, 2 * model_.architecture().routed_layers()};
  Cache cache_ = random_cache();
  std::vector<Work> steps_{step_of({1, 2, 32}, 0), step_of({2, 3, 33}, 1),
                           step_of({257, 40, 500}, 2)};
};

TEST_P(Decoding, GivesTheBitsOfAnyOtherStep) {
  const Cache other_cache = random_cache();
  steps_.push_back(step_of({9}, 3));
  for (const Work& step : steps_) {
    RoutingTrace trace;
    const auto expected = model_.sample(step.batch, other_cache, step.draws, &trace);
    ASSERT_TRUE(decoder_.stage(step));
    decoder_.launch(cache_);
    const auto [drawn, routes] = decoder_.collect();
    EXPECT_TRUE(std::ranges::equal(drawn, expected, [](DrawnToken a, DrawnToken b) {
      return a.token == b.token && a.logprob == b.logprob;
    }));
    EXPECT_EQ(routes, record_routes(trace));
  }
}

TEST_P(Decoding, LaunchesTheSameOnTheSameAddressesWhateverTheContexts) {
  const auto observe = [&](const Work& step) {
    const host_device::Counts before = counts();
    EXPECT_TRUE(decoder_.stage(step));
    addresses = {counts().last_transferred};
    const auto grids = emulator::launches_of([&] { decoder_.launch(cache_); });
    EXPECT_EQ(counts().transfers - before.transfers, 1);
    EXPECT_EQ(counts().synchronisations - before.synchronisations, 0);
    decoder_.collect();
    EXPECT_EQ(counts().transfers - before.transfers, 2);
    EXPECT_EQ(counts().synchronisations - before.synchronisations, 1);
    // So no address is the same only because it was freed and given out again.
    EXPECT_EQ(counts().allocated_bytes, before.allocated_bytes);
    addresses.push_back(counts().last_transferred);
    return std::tuple(addresses, grids, counts().launches - before.launches);
  };
  const auto first = observe(steps_[0]);
  EXPECT_GE(std::get<0>(first).size(), 6);
  EXPECT_GT(std::get<1>(first).size(), 10);
  EXPECT_EQ(observe(steps_[1]), first);
  EXPECT_EQ(observe(steps_[2]), first);
}

TEST_P(Decoding, LeavesOtherStepsToTheModel) {
  EXPECT_FALSE(decoder_.stage({}));
  EXPECT_FALSE(decoder_.stage(step_of(std::vector<int64_t>(kRows + 1, 1), 0)));

  Work forks = steps_[0];
  forks.draws.push_back(forks.draws.back());
  EXPECT_FALSE(decoder_.stage(forks));

  Work prefills = steps_[0];
  prefills.batch.head_rows.pop_back();
  prefills.draws.back().row = 1;
  EXPECT_FALSE(decoder_.stage(prefills));

  Work scattered = step_of({1}, 0);
  scattered.batch.attention = {};
  scattered.batch.attention.add_segment(1, std::vector<KeyTile>(500, {0, 1}));
  EXPECT_FALSE(decoder_.stage(scattered));
}

TEST_P(Decoding, UsesNoKernelThatFailedItsCheck) {
  const auto stages_without = [&](Path path) {
    const Model model = model_with(EnabledPaths::all().without(path));
    return Decoder(model, kLimits, 0).stage(steps_[0]);
  };
  EXPECT_FALSE(stages_without(Path::kPagedAttention));
  EXPECT_FALSE(stages_without(Path::kHead));
  EXPECT_EQ(stages_without(Path::kMambaStep), GetParam() != std::string("nemotron_h"));
}

INSTANTIATE_TEST_SUITE_P(EmulatedCuda, Decoding, testing::Values("qwen3_moe", "nemotron_h"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace samestep
