// The engine on the CUDA backend, whose kernels are emulated on the test device.

#include <gtest/gtest.h>

#include "commands/tune.h"
#include "cuda/stand_ins.h"
#include "host_device.h"
#include "model/files/model_folder.h"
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
  void SetUp() override {
    register_kernels(kDevice.type(), [](at::Device) {
      return cuda::make_backend(cuda::emulated_platform(), cuda::EnabledPaths::all());
    });
  }
  void TearDown() override { register_kernels(kDevice.type(), nullptr); }

  TinyRun run_;
};

// A first step's metrics, had the CPU's kernels trained on these samples.
Metrics learn_on_cpu(const TinyRun& run, std::vector<Group> groups) {
  const LearnerConfig& config = run.config.learner;
  const ModelFolder folder(run.folder.path(), "{}", run.config.lora);
  TrainerRank rank({folder.architecture(), choose_backend(Precision::kBfloat16)}, folder,
                   run.config);
  rank.load({}, 0);
  for (const SampleRef& ref : all_samples(groups)) ref.sample->old_logprobs.clear();
  Learner learner(TrainerGroup::alone(rank.trainer), config, run.config.objective(), 0,
                  run.config.rollout.samples_per_step());
  const Heartbeat ignore = [](int64_t, int64_t) {};
  learner.prepare(groups, ignore);
  learner.train(groups, ignore);
  return learner.metrics(groups);
}

// Rounding may change a drawn token, so the CPU is given the card's samples.
void expect_to_train_as_the_cpu_does(TinyRun& run) {
  const std::vector<Metrics> steps = run.train();
  const Metrics on_cpu = learn_on_cpu(run, run.rollouts.at(0));
  for (const Metrics& step : {steps.at(0), steps.at(1), on_cpu}) {
    EXPECT_LT(step.at("train/token_mult_prob_error"), 1.02);
  }
  EXPECT_NEAR(steps[0].at("train/grad_norm") / on_cpu.at("train/grad_norm"), 1, 0.02);
}

TEST_F(EmulatedCuda, TrainsExpertsAsTheCpuDoes) { expect_to_train_as_the_cpu_does(run_); }

TEST_F(EmulatedCuda, TrainsAdaptersAsTheCpuDoes) {
  run_.config.lora.emplace();
  expect_to_train_as_the_cpu_does(run_);
}

TEST_F(EmulatedCuda, ADecodeStepWaitsOnceForTokensAndRoutesAndLaunchesAlikeForAnyBatch) {
  Model model(ModelFolder(run_.folder.path()).architecture(),
              backend_on(kDevice.str(), Precision::kBfloat16));
  model.load(run_.folder.path(), EightBit::kWiden);
  const auto launches_for = [&](size_t samples) {
    Sampler sampler(model, run_.config.generation.limits, {.record_routes = true});
    sampler.submit({0, {1, 2, 3}, std::vector(samples, RandomKey(1)), 5, {.top_p = 0.9}, {}});
    sampler.step();
    const host_device::Counts before = counts();
    sampler.step();
    EXPECT_EQ(counts().synchronisations - before.synchronisations, 1);
    return counts().launches - before.launches;
  };
  EXPECT_EQ(launches_for(2), launches_for(7));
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
