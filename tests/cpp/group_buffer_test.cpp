#include "run/group_buffer.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/error.h"
#include "dice.h"
#include "throws_saying.h"

namespace samestep {
namespace {

using Rows = std::vector<int64_t>;
constexpr int64_t kRows = 60;

RunConfig config_for(SamplerKind sampler, int64_t lag, int64_t per_step) {
  RunConfig config;
  config.rollout.num_prompts_per_step = per_step;
  config.parallel.sampler_ranks = 1;
  config.async_grpo.sampler = sampler;
  config.async_grpo.max_trajectory_age_steps = lag;
  config.async_grpo.max_inflight_prompts = 100;
  return config;
}

// Stands in for the samplers and the trainer. Prompts come in the order of their rows.
class Bench {
 public:
  explicit Bench(const RunConfig& config, DataCursor start = {}, int64_t step = 0)
      : buffer(config,
               {{kRows, config.rollout.prompts_per_batch(), 1, false, {}}, std::move(start)}, step),
        version(step) {
    buffer.open_step();
  }

  Rows admit() {
    Rows rows;
    while (const auto admission = buffer.admit(version, true)) {
      rows.push_back(admission->prompt.row);
      in_flight[rows.back()] = admission->prompt.id;
      versions[rows.back()] = version;
    }
    return rows;
  }

  void finish(const Rows& rows, bool with_signal = true) {
    for (const int64_t row : rows) {
      PendingGroup pending{{row, {}, std::vector<Sample>(2)}, {}, {}};
      pending.group.id = in_flight.extract(row).mapped();
      pending.group.samples[0].score = 0;
      pending.group.samples[1].score = with_signal ? 1 : 0;
      buffer.deliver(std::move(pending));
    }
  }

  Rows take() {
    Rows rows;
    for (const Group& group : buffer.take()) rows.push_back(group.row);
    return rows;
  }

  // Gives the rows that were dropped.
  Rows end_step() {
    Rows dropped;
    for (const GroupBuffer::Slot& slot : buffer.close_step()) {
      if (slot.state == GroupBuffer::State::kDropped) dropped.push_back(slot.admission.prompt.row);
    }
    ++version;
    buffer.open_step();
    return dropped;
  }

  GroupBuffer buffer;
  int64_t version;
  std::map<int64_t, int64_t> in_flight;  // Ids, by row.
  std::map<int64_t, int64_t> versions;   // By row.
};

TEST(GroupBuffer, InOrderWaitsForItsOwnPromptsAndTrainsThemAsTheyArrive) {
  RunConfig config = config_for(SamplerKind::kInOrder, 1, 3);
  config.async_grpo.min_groups_for_streaming_train = 2;
  Bench bench(config);
  EXPECT_EQ(bench.admit(), (Rows{0, 1, 2, 3, 4, 5}));
  bench.finish({5, 4, 2});
  EXPECT_EQ(bench.take(), Rows{});
  bench.finish({1});
  EXPECT_EQ(bench.take(), (Rows{1, 2}));
  bench.finish({0});
  EXPECT_EQ(bench.take(), Rows{0});
  EXPECT_EQ(bench.admit(), Rows{});
  bench.end_step();
  EXPECT_EQ(bench.admit(), (Rows{6, 7, 8}));
}

TEST(GroupBuffer, WithoutLagTimingDoesNotDecideHowAStepIsSplit) {
  RunConfig config = config_for(SamplerKind::kInOrder, 0, 5);
  config.async_grpo.min_groups_for_streaming_train = 2;
  Bench bench(config);
  bench.admit();
  bench.finish({4, 3, 2, 1});
  EXPECT_EQ(bench.take(), Rows{});
  bench.finish({0});
  for (const Rows& part : {Rows{0, 1}, Rows{2, 3}, Rows{4}}) EXPECT_EQ(bench.take(), part);
}

// Row 0 is slow, and is still being sampled when step 2 wants its groups.
Bench with_a_straggler(const RunConfig& config) {
  Bench bench(config);
  EXPECT_EQ(bench.admit(), (Rows{0, 1, 2, 3}));
  bench.finish({1, 2, 3});
  EXPECT_EQ(bench.take(), (Rows{1, 2}));
  bench.end_step();
  EXPECT_EQ(bench.admit(), (Rows{4, 5}));
  bench.finish({4, 5});
  return bench;
}

TEST(GroupBuffer, WeightFifoWaitsForAStraggler) {
  const RunConfig config = config_for(SamplerKind::kWeightFifo, 1, 2);
  Bench bench = with_a_straggler(config);
  EXPECT_EQ(bench.take(), Rows{});
  bench.finish({0});
  EXPECT_EQ(bench.take(), (Rows{0, 3}));
}

TEST(GroupBuffer, ReadyFirstTrainsAStragglerLateAndKeepsItInTheCursor) {
  const RunConfig config = config_for(SamplerKind::kReadyFirst, 1, 2);
  Bench bench = with_a_straggler(config);
  EXPECT_EQ(bench.take(), (Rows{3, 4}));
  bench.end_step();
  EXPECT_EQ(bench.buffer.cursor().backlog, (Rows{0, 5}));
  bench.finish({0});
  EXPECT_EQ(bench.take(), (Rows{0, 5}));
}

TEST(GroupBuffer, AWindowDropsAStragglerAndMayPreferTheFreshest) {
  RunConfig config = config_for(SamplerKind::kWindowed, 1, 2);
  config.async_grpo.max_buffered_rollouts = 4;
  for (const bool freshest : {false, true}) {
    config.async_grpo.sample_freshest_first = freshest;
    Bench bench = with_a_straggler(config);
    EXPECT_EQ(bench.take(), (freshest ? Rows{4, 5} : Rows{3, 4}));
    EXPECT_EQ(bench.end_step(), Rows{});
    bench.finish({0});
    bench.finish(bench.admit());
    bench.take();
    EXPECT_EQ(bench.end_step(), (freshest ? Rows{0, 3} : Rows{0}));
  }
}

TEST(GroupBuffer, AWindowSamplesAgainWhatTheLastStepWouldLack) {
  const RunConfig config = config_for(SamplerKind::kWindowed, 0, 2);
  Bench bench(config, {{0, kRows - 6}});
  bench.finish(bench.admit());
  EXPECT_EQ(bench.take(), (Rows{54, 55}));
  bench.end_step();
  EXPECT_EQ(bench.admit(), (Rows{56, 57}));
  bench.finish({56, 57});
  EXPECT_EQ(bench.take(), (Rows{56, 57}));
  EXPECT_EQ(bench.end_step(), (Rows{58, 59}));
  EXPECT_EQ(bench.buffer.cursor().backlog, Rows{});
}

TEST(GroupBuffer, AWindowBeginsNothingOnWeightsThatAreAlreadyTooOld) {
  const RunConfig config = config_for(SamplerKind::kWindowed, 0, 2);
  Bench bench(config, {{0, kRows - 6}});
  bench.finish(bench.admit());
  bench.take();
  bench.buffer.close_step();
  EXPECT_EQ(bench.admit(), Rows{});
  ++bench.version;
  EXPECT_EQ(bench.admit(), (Rows{56, 57}));
}

TEST(GroupBuffer, DynamicSamplingGivesUpAfterItsBatches) {
  for (const SamplerKind sampler : {SamplerKind::kInOrder, SamplerKind::kReadyFirst}) {
    RunConfig config = config_for(sampler, 0, 2);
    config.rollout.use_dynamic_sampling = true;
    config.rollout.dynamic_sampling_max_gen_batches = 2;
    Bench bench(config);
    for (int batch = 0; batch < 3; ++batch) bench.finish(bench.admit(), /*with_signal=*/false);
    EXPECT_TRUE(throws_saying<RunError>({"After 3 batches", "0 of 2"}, [&] { bench.admit(); }));
  }
}

RunConfig random_config(Dice& dice) {
  const int64_t per_step = dice.between(1, 5);
  RunConfig config = config_for(dice.pick({SamplerKind::kInOrder, SamplerKind::kWeightFifo,
                                           SamplerKind::kWindowed, SamplerKind::kReadyFirst}),
                                dice.between(0, 3), per_step);
  config.rollout.use_dynamic_sampling = dice.pick({false, false, true});
  config.rollout.batch_multiplier = dice.pick({1, 2, 3});
  config.rollout.dynamic_sampling_max_gen_batches = kRows;
  AsyncConfig& async = config.async_grpo;
  async.sample_freshest_first = async.sampler == SamplerKind::kWindowed && dice.pick({false, true});
  async.max_inflight_prompts = dice.between(1, 12);
  async.max_buffered_rollouts = per_step + dice.between(0, 12);
  if (!config.rollout.use_dynamic_sampling)
    async.min_groups_for_streaming_train = dice.between(1, per_step);
  return config;
}

// Finishes groups in random order until the step has its rows. Fewer if the data ran out.
Rows fill_step(Bench& bench, const RunConfig& config, Dice& dice) {
  Rows rows;
  while (std::ssize(rows) < config.rollout.num_prompts_per_step) {
    bench.admit();
    EXPECT_LE(std::ssize(bench.in_flight), config.async_grpo.max_inflight_prompts);
    if (bench.in_flight.empty() && !bench.buffer.can_take()) break;
    if (!bench.in_flight.empty()) {
      const int64_t which = dice.between(0, std::ssize(bench.in_flight) - 1);
      bench.finish({std::next(bench.in_flight.begin(), which)->first}, dice.between(0, 3) > 0);
    }
    if (dice.pick({false, true})) std::ranges::copy(bench.take(), std::back_inserter(rows));
  }
  return rows;
}

TEST(GroupBuffer, FaultResumeEveryPromptIsSettledOnceWhateverTheTimingAndTheCrashes) {
  for (int64_t seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const RunConfig config = random_config(dice);
    const AsyncConfig& async = config.async_grpo;
    const int64_t per_step = config.rollout.num_prompts_per_step;
    std::optional<Bench> bench(config);
    Rows settled;
    Rows rows;
    while (std::ssize(rows = fill_step(*bench, config, dice)) >= per_step) {
      ASSERT_EQ(std::ssize(rows), per_step);
      for (const int64_t row : rows) {
        const int64_t age = bench->version - bench->versions.at(row);
        ASSERT_TRUE(age <= async.max_trajectory_age_steps ||
                    async.sampler == SamplerKind::kReadyFirst);
      }
      std::ranges::copy(rows, std::back_inserter(settled));
      std::ranges::copy(bench->end_step(), std::back_inserter(settled));
      if (dice.between(0, 3) == 0) bench.emplace(config, bench->buffer.cursor(), +bench->version);
    }
    const int64_t batch = config.rollout.prompts_per_batch();
    const DataCursor end = bench->buffer.cursor();
    Rows to_come = end.backlog;
    for (int64_t row = end.position.offset; row < kRows / batch * batch; ++row)
      to_come.push_back(row);
    // It was the data that ran out, and no deadlock.
    const auto never_began = [&](int64_t row) { return !bench->versions.contains(row); };
    ASSERT_TRUE(std::ranges::none_of(to_come, never_began));
    ASSERT_TRUE(config.rollout.use_dynamic_sampling || std::ssize(to_come) < per_step);
    std::ranges::copy(to_come, std::back_inserter(settled));
    std::ranges::sort(settled);
    Rows all(kRows / batch * batch);
    std::iota(all.begin(), all.end(), 0);
    ASSERT_EQ(settled, all);
  }
}

}  // namespace
}  // namespace samestep
