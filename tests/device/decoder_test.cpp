#include "rollout/decoder.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <set>

#include "cpp/thread_ranks.h"
#include "cuda/stand_ins.h"
#include "emulator/emulator.h"
#include "host_device.h"
#include "model/files/model_folder.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/decode_graphs.h"
#include "rollout/sampler.h"
#include "tiny_run.h"

namespace samestep {
namespace {

using cuda::EnabledPaths;
using cuda::Path;
using host_device::counts;

constexpr int64_t kRows = 4;
constexpr SamplerLimits kLimits{
    .max_sequence_tokens = 512, .cache_tokens = {}, .max_batch_sequences = kRows};
constexpr int64_t kTilesOfARow = kLimits.max_sequence_tokens / kTileSlots;

thread_local int64_t captures = 0;
// If set, it stands between a graph and its replay.
thread_local std::function<cuda::Replay(cuda::Replay)> tamper;

cuda::Platform watched_platform() {
  cuda::Platform platform = platform_of_ranks();
  platform.runtime.new_capture = [](at::Device device) -> cuda::Capture {
    return [device](const std::function<void()>& work) {
      ++captures;
      const cuda::Replay replay = platform_of_ranks().runtime.new_capture(device)(work);
      return tamper ? tamper(replay) : replay;
    };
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

// The same values each time.
void fill(const Cache& cache) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  for (const Tensor& store : cache) {
    if (store.defined()) store.copy_(at::randn(store.sizes(), generator));
  }
}

void refit(Model& model, uint64_t seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  model.begin_version();
  for (ParameterId id = 0; const Parameter& parameter : model.architecture().table.parameters) {
    const Tensor master =
        at::randn(parameter.shape(), generator).mul(0.1).add(parameter.is_vector());
    const Slice& slice = model.shard().slices[id];
    if (slice.is_held()) {
      const Tensor own = master.flatten().narrow(0, 0, values_in(slice.boxes));
      model.set(id, model.backend().upload(own));
    }
    ++id;
  }
}

class Decoding : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    captures = 0;
    tamper = nullptr;
  }

  Model model_with(EnabledPaths paths, const Mesh& mesh = {},
                   DispatcherKind kind = DispatcherKind::kHybridEp) const {
    const auto architecture = ModelFolder(run_.folder.path()).architecture();
    const std::shared_ptr<const Backend> ops = cuda::make_backend(watched_platform(), paths);
    Model model(architecture, ops, mesh, make_dispatcher({kind}, mesh, ops, architecture->experts));
    refit(model, 0);
    return model;
  }

  // Both the results and what is left in the cache must be those of plain passes.
  static void expect_the_bits_of_fresh_steps(const Model& model, Decoder& decoder,
                                             const Cache& cache, std::span<const Work> steps) {
    const Cache other_cache = model.new_cache({kRows * kTilesOfARow, kRows});
    fill(other_cache);
    fill(cache);
    for (const Work& step : steps) {
      RoutingTrace trace;
      const auto expected = model.sample(step.batch, other_cache, step.draws, &trace);
      ASSERT_TRUE(decoder.stage(step, cache));
      decoder.run(cache);
      const auto [drawn, routes] = decoder.collect();
      EXPECT_TRUE(std::ranges::equal(drawn, expected, [](DrawnToken a, DrawnToken b) {
        return a.token == b.token && a.logprob == b.logprob;
      }));
      EXPECT_EQ(routes, record_routes(trace));
    }
    for (size_t i = 0; i < cache.size(); ++i)
      EXPECT_TRUE(!cache[i].defined() || cache[i].equal(other_cache[i]));
  }

  // With a refit and a release of the cache between two rounds.
  void expect_the_bits_of_fresh_steps(EnabledPaths paths, const Mesh& mesh = {}) const {
    Model model = model_with(paths, mesh);
    // Replicas have different steps, and one of them is idle in the last.
    std::vector<Work> steps = steps_;
    if (mesh.place.replica() > 0) std::swap(steps[0], steps.back());
    if (mesh.place.replica() > 0) steps.back() = {};
    Decoder decoder(model, kLimits, 2 * model.architecture().routed_layers());
    const Cache cache = model.new_cache({kRows * kTilesOfARow, kRows});
    expect_the_bits_of_fresh_steps(model, decoder, cache, steps);
    std::vector<Tensor> trainers;  // They take whatever addresses are let go.
    for (const Tensor& store : cache) {
      if (!store.defined()) continue;
      model.backend().release_store(store);
      trainers.push_back(store.new_empty(store.sizes()));
      model.backend().reclaim_store(store);
    }
    refit(model, 1);
    expect_the_bits_of_fresh_steps(model, decoder, cache, steps);
  }

  static void on_ranks(int64_t ranks, const Layout& layout,
                       const std::function<void(const Mesh&)>& check) {
    run_ranks_as_threads(ranks, [&](const Cluster& cluster) {
      captures = 0;
      tamper = nullptr;
      check(*MeshMaker(cluster).mesh(layout, {0, ranks}));
    });
  }

  TinyRun run_{GetParam()};
  // Two buckets: three rows are padded to four.
  std::vector<Work> steps_{step_of({1, 2, 32}, 0), step_of({2, 3, 33, 9}, 1),
                           step_of({257, 40, 500}, 2), step_of({9}, 3), step_of({300}, 4)};
};

TEST_P(Decoding, IsCapturedOnceForEachBucketAndOutlastsARefitAndAReleaseOfTheCache) {
  expect_the_bits_of_fresh_steps(EnabledPaths::all());
  EXPECT_EQ(captures, 2);
}

TEST_P(Decoding, IsCapturedAgainIfTheCacheHasMoved) {
  expect_the_bits_of_fresh_steps(EnabledPaths::all().without(Path::kFixedAddresses));
  EXPECT_EQ(captures, 4);
}

TEST_P(Decoding, IsNotCapturedIfAnOpIsPortable) {
  expect_the_bits_of_fresh_steps(EnabledPaths::all().without(Path::kEmbedding));
  EXPECT_EQ(captures, 0);
}

TEST_P(Decoding, GoesOnWithoutGraphsIfOneDiffersOrFails) {
  const auto empty = [](const cuda::Replay&) -> cuda::Replay { return [] {}; };
  const auto failing = [](const cuda::Replay&) -> cuda::Replay { throw RunError("No graphs."); };
  steps_.resize(2);
  for (const auto& [spoil, fault] :
       {std::pair{+empty, "a replay differs from the plain launch"}, {+failing, "No graphs."}}) {
    tamper = spoil;
    testing::internal::CaptureStderr();
    expect_the_bits_of_fresh_steps(EnabledPaths::all());
    EXPECT_EQ(testing::internal::GetCapturedStderr(),
              concat("samestep: WARNING: The self-check of CUDA's decode graphs failed on Emulated "
                     "H100:\n  ",
                     fault,
                     "\nA slower form takes over. With BF16 weights, sampler and trainer still "
                     "agree to the bit.\n"));
  }
}

TEST_P(Decoding, IsCapturedWithItsCollectivesOnTensorAndExpertRanks) {
  steps_ = {steps_[0], steps_[3], steps_[4]};
  on_ranks(4, {.tensor = 2, .expert = 4, .ranks_per_domain = 2}, [&](const Mesh& mesh) {
    expect_the_bits_of_fresh_steps(EnabledPaths::all(), mesh);
    EXPECT_EQ(captures, 2);
  });
}

TEST_P(Decoding, IsCapturedAgainOnAllRanksIfOnesCacheHasMoved) {
  steps_ = {steps_[3], steps_[4]};
  on_ranks(2, {.tensor = 2, .expert_tensor = 2}, [&](const Mesh& mesh) {
    const EnabledPaths all = EnabledPaths::all();
    expect_the_bits_of_fresh_steps(mesh.place.rank == 0 ? all : all.without(Path::kFixedAddresses),
                                   mesh);
    EXPECT_EQ(captures, 2);
  });
}

TEST_P(Decoding, GoesOnWithoutGraphsOnAllRanksIfOnesCaptureFails) {
  steps_ = {steps_[0], steps_[3]};
  testing::internal::CaptureStderr();
  on_ranks(2, {.expert = 2}, [&](const Mesh& mesh) {
    if (mesh.place.rank == 1)
      tamper = [](const cuda::Replay&) -> cuda::Replay { throw RunError("No graphs."); };
    expect_the_bits_of_fresh_steps(EnabledPaths::all(), mesh);
    EXPECT_EQ(captures, 1);
  });
  EXPECT_NE(testing::internal::GetCapturedStderr().find("No graphs."), std::string::npos);
}

TEST_P(Decoding, IsStagedOnAllExpertRanksOrNone) {
  on_ranks(2, {.expert = 2}, [&](const Mesh& mesh) {
    const bool is_first = mesh.place.rank == 0;
    const auto stages = [](const Model& model, const Work& work) {
      return Decoder(model, kLimits, 0).stage(work, {});
    };
    const EnabledPaths all = EnabledPaths::all();
    Work forks = steps_[0];
    forks.draws.push_back(forks.draws.back());
    EXPECT_TRUE(stages(model_with(all, mesh), is_first ? steps_[0] : Work()));
    EXPECT_FALSE(stages(model_with(all, mesh), is_first ? steps_[0] : forks));
    EXPECT_FALSE(stages(model_with(is_first ? all : all.without(Path::kGraphs), mesh), steps_[0]));
    EXPECT_FALSE(stages(model_with(all, mesh, DispatcherKind::kAllToAll), steps_[0]));
  });
}

TEST_P(Decoding, CountsTheTrafficOfAReplayAndMakesNoCallOfItsOwn) {
  on_ranks(2, {.expert = 2}, [&](const Mesh& mesh) {
    const Model model = model_with(EnabledPaths::all(), mesh);
    Decoder decoder(model, kLimits, 0);
    const Cache cache = model.new_cache({kRows * kTilesOfARow, kRows});
    fill(cache);
    const Work& step = steps_[3];
    model.sample(step.batch, cache, step.draws);
    const int64_t expected = model.dispatcher()->take_traffic().rows;
    for (const bool is_replay : {false, true}) {
      ASSERT_TRUE(decoder.stage(step, cache));
      take_collective_calls();
      decoder.run(cache);
      EXPECT_EQ(take_collective_calls().total() == 0, is_replay);
      EXPECT_EQ(model.dispatcher()->take_traffic().rows, expected);
    }
  });
}

TEST_P(Decoding, CopiesOnceEachWayAndWaitsOnce) {
  const Model model = model_with(EnabledPaths::all());
  Sampler sampler(model, kLimits, {.record_routes = true});
  for (int64_t round = 0; round < 2; ++round) {
    sampler.submit({round, {1, 2, 3}, std::vector(3, RandomKey(1)), 3, {.top_p = 0.9}, {}});
    sampler.step();
    sampler.step();
    const host_device::Counts before = counts();
    EXPECT_EQ(sampler.step().size(), 3);
    EXPECT_EQ(counts().transfers - before.transfers, 2);
    EXPECT_EQ(counts().synchronisations - before.synchronisations, 1);
    sampler.release_cache();
  }
  EXPECT_EQ(captures, 1);
}

TEST_P(Decoding, LeavesOtherStepsToTheModel) {
  const Model model = model_with(EnabledPaths::all());
  Decoder decoder(model, kLimits, 0);
  EXPECT_FALSE(decoder.stage({}, {}));
  EXPECT_FALSE(decoder.stage(step_of(std::vector<int64_t>(kRows + 1, 1), 0), {}));

  Work forks = steps_[0];
  forks.draws.push_back(forks.draws.back());
  EXPECT_FALSE(decoder.stage(forks, {}));

  Work prefills = steps_[0];
  prefills.batch.head_rows.pop_back();
  prefills.draws.back().row = 1;
  EXPECT_FALSE(decoder.stage(prefills, {}));

  Work scattered = step_of({1}, 0);
  scattered.batch.attention = {};
  scattered.batch.attention.add_segment(1, std::vector<KeyTile>(500, {0, 1}));
  EXPECT_FALSE(decoder.stage(scattered, {}));
}

TEST_P(Decoding, UsesNoKernelThatFailedItsCheck) {
  const auto stages_without = [&](Path path) {
    const Model model = model_with(EnabledPaths::all().without(path));
    return Decoder(model, kLimits, 0).stage(steps_[0], {});
  };
  for (const Path path : {Path::kHeadNormRope, Path::kAttention, Path::kSplitAttention, Path::kHead,
                          Path::kDecodeBuffers})
    EXPECT_FALSE(stages_without(path));
  EXPECT_EQ(stages_without(Path::kMamba), GetParam() != std::string("nemotron_h"));
}

INSTANTIATE_TEST_SUITE_P(EmulatedCuda, Decoding, testing::Values("qwen3_moe", "nemotron_h"),
                         [](const auto& test) { return test.param; });

TEST(DecodeGraphs, BucketsAreFewAndPadLittle) {
  cuda::Platform platform = cuda::emulated_platform();
  platform.paths = EnabledPaths::all();
  const cuda::DecodeGraphs graphs(platform, {.rows = 250});
  std::set<int64_t> buckets;
  for (int64_t rows = 1; rows <= 250; ++rows) {
    const int64_t bucket = *buckets.insert(graphs.bucket_of(rows)).first;
    EXPECT_TRUE(bucket >= rows && bucket <= 250 && bucket < std::max(rows + 16, rows * 5 / 4));
  }
  EXPECT_EQ(buckets.size(), 16);
}

TEST(DenseDecoding, TakesNineLaunchesALayer) {
  const auto launches_with = [](const std::string& family, int64_t layers) {
    const TinyRun run(family);
    Architecture architecture = architecture_without_weights(run.folder.path());
    architecture.blocks.resize(layers * architecture.blocks_per_layer);
    Model model(std::make_shared<Architecture>(architecture),
                cuda::make_backend(cuda::emulated_platform(), EnabledPaths::all()));
    refit(model, 0);
    Sampler sampler(model, kLimits);
    sampler.submit({0, {1, 2, 3}, {RandomKey(1)}, 9, {}, {}});
    sampler.step();
    sampler.step();
    const auto so_far = [] { return counts().launches + emulator::counters().launches; };
    const int64_t before = so_far();
    sampler.step();
    return so_far() - before;
  };
  for (const char* family : {"qwen3", "qwen2"})
    EXPECT_EQ(launches_with(family, 2) - launches_with(family, 1), 9);
}

}  // namespace
}  // namespace samestep
