// The engine on the CUDA backend, whose kernels are emulated on the test device.

#include <gtest/gtest.h>

#include "commands/tune.h"
#include "core/files.h"
#include "cpp/dispatched_layer.h"
#include "cpp/thread_ranks.h"
#include "cuda/sabotage.h"
#include "cuda/stand_ins.h"
#include "emulator/emulator.h"
#include "host_device.h"
#include "model/files/model_folder.h"
#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/cuda/backend.h"
#include "ops/tuning/tile_table.h"
#include "rollout/sampler.h"
#include "tiny_run.h"
#include "train/learner.h"
#include "workers/trainer_rank.h"

namespace samestep {
namespace {

using host_device::counts;
using host_device::kDevice;

class EmulatedCuda : public testing::Test {
 protected:
  void SetUp() override { use(cuda::emulated_platform()); }
  void TearDown() override { register_kernels(kDevice.type(), nullptr); }

  static void use(cuda::Platform platform, cuda::EnabledPaths paths = cuda::EnabledPaths::all()) {
    platform.on_refusal = [](cuda::Path) { ADD_FAILURE() << "A portable op ran."; };
    register_kernels(kDevice.type(),
                     [=](at::Device) { return cuda::make_backend(platform, paths); });
  }

  TinyRun run_;
};

// A first step's metrics, had the CPU's kernels trained on these samples.
Metrics learn_on_cpu(const TinyRun& run, std::vector<Group> groups) {
  const LearnerConfig& config = run.config.learner;
  const ModelFolder folder(run.folder.path(), "{}", run.config.lora);
  TrainerRank rank({folder.architecture(), choose_backend(Precision::kBfloat16)}, folder,
                   run.config);
  rank.load({}, 0);
  rank.optimizer.refit();
  for (const SampleRef& ref : all_samples(groups)) ref.sample->old_logprobs.clear();
  // As a teacher it is asked for no top tokens, so the samples keep those that they have.
  const TrainerGroup trainers = TrainerGroup::alone(rank.trainer);
  Learner learner(trainers, config, run.config.objective(), 0,
                  run.config.rollout.samples_per_step(), trainers);
  const Heartbeat ignore = [](int64_t, int64_t) {};
  learner.prepare(groups, ignore);
  learner.train(groups, ignore);
  return learner.metrics(groups);
}

// Rounding may change a drawn token, so the CPU is given the card's samples.
void expect_to_train_as_the_cpu_does(TinyRun& run, int64_t ranks = 1) {
  const std::vector<Metrics> steps = run.train(ranks);
  for (const Metrics& step : steps) EXPECT_EQ(step.at("train/max_logprob_gap"), 0);
  const Metrics on_cpu = learn_on_cpu(run, run.rollouts.at(0));
  EXPECT_LT(on_cpu.at("train/token_mult_prob_error"), 1.02);
  EXPECT_NEAR(steps[0].at("train/grad_norm") / on_cpu.at("train/grad_norm"), 1, 0.02);
}

TEST_F(EmulatedCuda, TrainsExpertsAsTheCpuDoes) { expect_to_train_as_the_cpu_does(run_); }

TEST_F(EmulatedCuda, TrainsTheDeltaRuleAsTheCpuDoes) {
  TinyRun run("qwen3_5_moe");
  expect_to_train_as_the_cpu_does(run);
}

TEST_F(EmulatedCuda, TrainsAdaptersAsTheCpuDoes) {
  run_.config.lora.emplace();
  expect_to_train_as_the_cpu_does(run_);
}

TEST_F(EmulatedCuda, TrainsScaledBranchesWithCheckpointingAsTheCpuDoes) {
  TinyRun run("granitemoe", R"("residual_multiplier": 0.6, "logits_scaling": 1.5,
    "attention_multiplier": 0.1, "tie_word_embeddings": true,)");
  run.config.learner.trainer.scoring.activation_checkpointing = true;
  expect_to_train_as_the_cpu_does(run);
}

TEST_F(EmulatedCuda, DistilsAsTheCpuDoesAndAddsNothingWithAtomics) {
  const TinyRun teacher("llama");
  run_.config.objective_kind = ObjectiveKind::kDistillation;
  run_.config.distillation.topk_logits_k = 5;
  run_.config.teacher = {.model = teacher.folder.path()};
  const int64_t before = counts().unrepeatable;
  const Metrics step = run_.train().at(0);
  EXPECT_EQ(counts().unrepeatable, before);
  EXPECT_EQ(step.at("train/max_logprob_gap"), 0);
  const Metrics on_cpu = learn_on_cpu(run_, run_.rollouts.at(0));
  for (const char* name : {"train/loss", "train/grad_norm"})
    EXPECT_NEAR(step.at(name) / on_cpu.at(name), 1, 0.02) << name;
}

TEST_F(EmulatedCuda, TrainsWithAnEntropyBonusAsTheCpuDoesAndAddsNothingWithAtomics) {
  run_.config.grpo.loss.entropy_bonus = 3;
  const int64_t before = counts().unrepeatable;
  expect_to_train_as_the_cpu_does(run_);
  EXPECT_EQ(counts().unrepeatable, before);
}

TEST_F(EmulatedCuda, SamplesWithEightBitWeightsAndAdapters) {
  run_.config.lora.emplace();
  run_.config.generation.quantisation.format = WeightFormat::kBlockFp8;
  for (const Metrics& step : run_.train()) {
    EXPECT_GT(step.at("train/max_logprob_gap"), 0);
    EXPECT_LT(step.at("train/token_mult_prob_error"), 1.1);
  }
}

constexpr const char* kGemma4 = R"("num_hidden_layers": 4, "num_kv_shared_layers": 2,
  "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
  "sliding_window": 4, "global_head_dim": 264, "hidden_size_per_layer_input": 8,
  "vocab_size_per_layer_input": 96, "enable_moe_block": true, "top_k_experts": 2,
  "final_logit_softcapping": 5, "rope_parameters": {"rope_type": "proportional"},)";
constexpr const char* kGptOss =
    R"("sliding_window": 4, "rope_parameters": {"rope_type": "default"},)";
constexpr const char* kDeepSeek = R"("num_key_value_heads": 2, "q_lora_rank": 24,
  "kv_lora_rank": 40, "qk_nope_head_dim": 24, "v_head_dim": 8, "qk_rope_head_dim": 8, "n_group": 2,
  "topk_group": 1, "first_k_dense_replace": 1, "head_dim": 8,)";

struct Recipe {
  const char* name;
  const char* family;
  bool has_adapters;
  int architecture;
  const char* settings = "";
};

class ShortRun : public EmulatedCuda, public testing::WithParamInterface<Recipe> {};

TEST_P(ShortRun, TrainsAsTheCpuDoesAndAddsNothingWithAtomics) {
  const emulator::ScopedSettings card({.architecture = GetParam().architecture});
  use(cuda::emulated_platform());
  TinyRun run(GetParam().family, GetParam().settings);
  if (GetParam().has_adapters) run.config.lora.emplace();
  run.config.generation.filter.top_p = 0.9;
  run.config.learner.trainer.scoring.filter = run.config.generation.filter;
  const int64_t before = counts().unrepeatable;
  expect_to_train_as_the_cpu_does(run);
  EXPECT_EQ(counts().unrepeatable, before);
}

INSTANTIATE_TEST_SUITE_P(
    , ShortRun,
    testing::Values(Recipe{"Mistral", "mistral", false, 80, R"("sliding_window": 4,)"},
                    Recipe{"Gemma4", "gemma4", false, 90, kGemma4},
                    Recipe{"GptOss", "gpt_oss", false, 90, kGptOss},
                    Recipe{"DeepSeek", "deepseek_v3", false, 80, kDeepSeek},
                    Recipe{"DeepSeekWithAdapters", "deepseek_v3", true, 90, kDeepSeek}),
    [](const auto& test) { return test.param.name; });

struct TwoRanks {
  const char* name;
  const char* family;
  Layout layout;
  DispatcherKind dispatcher = DispatcherKind::kAllToAll;
  bool has_adapters = false;
  std::optional<Layout> sampler = {};  // If it is not the trainer's.
};

class EmulatedRanks : public EmulatedCuda, public testing::WithParamInterface<TwoRanks> {};

TEST_P(EmulatedRanks, TrainAsOneCpuDoes) {
  use(platform_of_ranks());
  TinyRun run(GetParam().family, R"("moe_latent_size": 32,)");
  if (GetParam().has_adapters) run.config.lora.emplace();
  ParallelConfig& parallel = run.config.parallel;
  parallel.trainer = GetParam().layout;
  parallel.sampler = GetParam().sampler.value_or(parallel.trainer.with_whole_rows());
  parallel.sampler.pipeline = 1;
  parallel.dispatch.kind = GetParam().dispatcher;
  expect_to_train_as_the_cpu_does(run, 2);
}

INSTANTIATE_TEST_SUITE_P(
    , EmulatedRanks,
    testing::Values(
        TwoRanks{"Tensor", "nemotron_h", {.tensor = 2}},
        TwoRanks{"TensorWithAdapters", "qwen2", {.tensor = 2}, {}, true},
        TwoRanks{"SampledWithoutTensorRanks",
                 "nemotron_h",
                 {.tensor = 2, .expert_tensor = 2, .sequence_parallel = true},
                 {},
                 false,
                 Layout{}},
        TwoRanks{
            "TrainedWithoutThem", "qwen2", {.shard_weights = true}, {}, true, Layout{.tensor = 2}},
        TwoRanks{"Context", "nemotron_h", {.context = 2}},
        TwoRanks{"DeltaRule",
                 "qwen3_5_moe",
                 {.context = 2},
                 {},
                 true,
                 Layout{.tensor = 2, .expert_tensor = 2}},
        TwoRanks{"Pipeline", "qwen3", {.pipeline = 2}},
        TwoRanks{"AllToAll", "qwen3_moe", {.expert = 2}},
        TwoRanks{"HybridEp", "nemotron_h", {.expert = 2}, DispatcherKind::kHybridEp}),
    [](const auto& test) { return test.param.name; });

// The device counts all threads' waits together.
TEST_F(EmulatedCuda, TheHostNeverWaitsInAHybridEpLayer) {
  const ExpertShape shape = DispatchedLayer::shape_of(8, 3);
  const auto ops = backend_on(kDevice.str(), Precision::kBfloat16);
  const auto waits_under = [&](DispatcherKind kind) {
    const int64_t before = counts().synchronisations;
    run_ranks_as_threads(4, [&](const Cluster& cluster) {
      const Mesh mesh = *MeshMaker(cluster).mesh({.expert = 4, .ranks_per_domain = 2}, {0, 4});
      const auto dispatcher = make_dispatcher({kind}, mesh, ops, shape);
      const DispatchedLayer layer(*ops, shape, {2 * cluster.rank, 2}, cluster.rank, cluster.rank);
      backpropagate(layer.run(*dispatcher, 3), layer.gradient);
    });
    return counts().synchronisations - before;
  };
  EXPECT_EQ(waits_under(DispatcherKind::kHybridEp), 0);
  EXPECT_GT(waits_under(DispatcherKind::kAllToAll), 0);
}

// One prompt's samples cross into a second span, and the other's into a third. The cache is too
// small for the samples of the second, and prefill takes several passes.
void make_long_and_crowded(TinyRun& run) {
  run.prompts = {Tokens(cuda::kSpanKeys - 2), Tokens(2 * cuda::kSpanKeys - 2)};
  RandomKey key(0);
  for (Tokens& prompt : run.prompts) {
    for (Token& token : prompt) token = static_cast<Token>(96 * (key = key.child(0)).uniform());
  }
  GenerationConfig& generation = run.config.generation;
  generation.max_new_tokens = 5;
  generation.filter = {.temperature = 0.8, .top_p = 0.9};
  generation.limits = {2 * cuda::kSpanKeys + 3, 64, 1, 200, 8};

  // No sample stops early, so any tokens give the run's schedule.
  Scheduler scheduler(generation.limits, {.recurrent_state = true});
  for (const Tokens& prompt : run.prompts)
    scheduler.submit({0, prompt, std::vector(3, key), 5, {}, {}});
  while (!scheduler.idle())
    scheduler.accept(std::vector<DrawnToken>(scheduler.plan(0).draws.size()));
  EXPECT_GT(scheduler.counts().preemptions, 0);
}

double largest_gap(TinyRun& run) {
  double gap = 0;
  for (const Metrics& step : run.train()) {
    EXPECT_GT(step.at("train/grad_norm"), 0);
    const double own = step.at("train/max_logprob_gap");
    gap = own <= gap ? gap : own;  // Keeps a NaN.
  }
  return gap;
}

constexpr const char* kWindows =
    R"("sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"],)";

class ExactRun : public EmulatedCuda, public testing::WithParamInterface<Recipe> {};

// The second step samples after a refit, when adapters are no longer zero.
TEST_P(ExactRun, HasAGapOfZeroAndAddsNothingWithAtomics) {
  const emulator::ScopedSettings card({.architecture = GetParam().architecture});
  use(cuda::emulated_platform());
  TinyRun run(GetParam().family, GetParam().settings);
  if (GetParam().has_adapters) run.config.lora.emplace();
  make_long_and_crowded(run);
  const int64_t before = counts().unrepeatable;
  EXPECT_EQ(largest_gap(run), 0);
  EXPECT_EQ(counts().unrepeatable, before);
}

INSTANTIATE_TEST_SUITE_P(, ExactRun,
                         testing::Values(Recipe{"Gemma3", "gemma3", false, 90, kWindows},
                                         Recipe{"Olmo3", "olmo3", false, 80, kWindows},
                                         Recipe{"NemotronH", "nemotron_h", false, 90},
                                         Recipe{"Qwen35", "qwen3_5_moe", false, 80},
                                         Recipe{"Adapters", "qwen3_moe", true, 90}),
                         [](const auto& test) { return test.param.name; });

TEST_F(EmulatedCuda, SplittingAProductInDecodeOrMovingASpanOpensAGap) {
  for (const auto spoil : {cuda::split_small_products, cuda::move_a_span}) {
    cuda::Platform platform = cuda::emulated_platform();
    spoil(platform);
    use(platform, cuda::EnabledPaths::all().without(cuda::Path::kGraphs));
    TinyRun run("qwen3");
    make_long_and_crowded(run);
    run.config.max_num_steps = 1;
    const double gap = largest_gap(run);
    EXPECT_GT(gap, 0);
    EXPECT_LT(gap, 0.05);  // Only rounding has changed.
  }
}

// The resumed run's threads also take their turns in another order.
TEST_F(EmulatedCuda, AResumedRunHasTheSameWeights) {
  const auto weights_after = [](std::initializer_list<int64_t> stops) {
    TinyRun run("nemotron_h");
    run.config.checkpointing.checkpoint_dir = run.folder / "checkpoints";
    for (const int64_t stop : stops) {
      const emulator::ScopedSettings card(
          {stops.size() > 1 ? emulator::Order::kDescending : emulator::Order::kShuffled});
      run.config.max_num_steps = stop;
      EXPECT_EQ(run.train().size(), 2 / stops.size());
    }
    std::map<std::string, std::string> files;
    for (const auto& file :
         std::filesystem::recursive_directory_iterator(run.folder / "checkpoints" / "step_2")) {
      if (file.path().extension() == ".safetensors")
        files[file.path().filename()] = read_file(file.path());
    }
    return files;
  };
  const auto unbroken = weights_after({2});
  EXPECT_GT(unbroken.size(), 1);
  EXPECT_TRUE(weights_after({1, 2}) == unbroken);
}

TEST_F(EmulatedCuda, TuneSavesTilesUnderTheCardsName) {
  TuneOptions options;
  options.model_folder = run_.folder.path();
  options.save_dir = run_.folder / "tuned";
  options.device = kDevice.str();
  options.batch_sizes = {2};
  options.time_budget = 600;  // It ends sooner, when it has tried every candidate.
  int64_t timings = 0;
  tune(options, [](const std::string&) {}, [&](int64_t, int64_t) { ++timings; });
  EXPECT_GT(timings, 0);
  EXPECT_EQ(read_config_entries(*options.save_dir / "E=4,N=32,device_name=Emulated_H100.json")
                .at(0)
                .tokens,
            2);
}

}  // namespace
}  // namespace samestep
