#include <gtest/gtest.h>

#include <map>

#include "commands/inference.h"
#include "core/files.h"
#include "cpp/thread_ranks.h"
#include "host_device.h"
#include "ops/backends.h"
#include "rollout/sampler.h"
#include "tiny_run.h"

namespace samestep {
namespace {

using host_device::counts;
using host_device::kDevice;
using host_device::kMemoryBytes;

void ignore_line(const std::string& /*line*/) {}

TEST(OnADevice, TheCacheFillsItsMemoryExceptWhileTraining) {
  TinyRun run;
  run.config.generation.limits.max_batch_sequences = 1 << 20;  // More than the memory holds.
  run.config.learner.trainer.train_mb_tokens = 8;
  std::map<std::string, int64_t> last_bytes;
  run.at_progress = [&](const std::string& phase) { last_bytes[phase] = counts().allocated_bytes; };
  run.train();
  EXPECT_GT(last_bytes.at("sampling"), kMemoryBytes / 2);
  EXPECT_LT(last_bytes.at("training"), kMemoryBytes / 20);
}

// The sampler has weights of its own, as its layout differs, and a step has two updates.
TEST(OnADevice, OffloadingFreesWhatAPhaseDoesNotUseAndChangesNoResult) {
  constexpr int64_t kCacheBytes =
      int64_t{256} * 2 * 128 * 2;  // Only a run that offloads has it at its least.
  for (const bool has_adapters : {false, true}) {
    const auto train = [&](bool offloads) {
      TinyRun run;
      run.config.parallel.offload = offloads;
      if (has_adapters) run.config.lora.emplace();
      run.config.parallel.sampler.domain_ranks = 1;
      run.config.generation.limits.cache_tokens = 256;
      run.config.learner.train_global_batch_size = 3;
      run.config.learner.trainer.train_mb_tokens = 7;
      run.config.checkpointing.checkpoint_dir = run.folder / "checkpoints";
      std::map<std::string, int64_t> least;
      run.at_progress = [&](const std::string& phase) {
        if (run.rollouts.empty()) return;  // Not all weights are there yet.
        const auto entry = least.try_emplace(phase, INT64_MAX).first;
        entry->second = std::min(entry->second, counts().allocated_bytes);
      };
      const Metrics last = run.train().back();
      const double held =
          last.at("memory/model_state_bytes") - last.at("memory/sampler_weight_bytes");
      const auto state = run.folder / "checkpoints" / "step_2" / "state";
      return std::tuple(
          least, held,
          read_file(state / "master.safetensors") + read_file(state / "exp_avg_sq.safetensors"));
    };
    const auto [resident, held, expected] = train(false);
    const auto [offloaded, also_held, state] = train(true);
    EXPECT_TRUE(state == expected);
    EXPECT_GT(resident.at("sampling") - offloaded.at("sampling"), 0.95 * held - kCacheBytes);
    EXPECT_GT(resident.at("training") - offloaded.at("training"), 0.5 * held);
  }
}

TEST(OnADevice, AReferenceThatIsShardedAndOffloadedKeepsItsWeights) {
  const auto penalties = [](bool saves_memory) {
    TinyRun run;
    run.config.parallel.offload = run.config.parallel.trainer.shard_weights = saves_memory;
    run.config.generation.limits.cache_tokens = 256;
    std::vector<double> found;
    for (const Metrics& step : run.train(2)) found.push_back(step.at("train/kl_penalty"));
    return found;
  };
  const std::vector<double> expected = penalties(false);
  EXPECT_GT(expected.at(1), 0);
  EXPECT_EQ(penalties(true), expected);
}

TEST(OnADevice, GradientsCrossBetweenDomainsOnceAnUpdateInReduceScatters) {
  const auto reductions = [](int64_t micro_batch_tokens, int64_t domain_ranks) {
    TinyRun run("qwen3");
    run.config.max_num_steps = 1;
    run.config.parallel.trainer.domain_ranks = run.config.parallel.sampler.domain_ranks =
        domain_ranks;
    run.config.learner.trainer.train_mb_tokens = micro_batch_tokens;
    take_collective_calls();
    run.train(2);
    return take_collective_calls().reduce_scatter;
  };
  constexpr int64_t kUnits = 6;  // The embedding, four blocks and the head.
  EXPECT_EQ(reductions(1, /*domain_ranks=*/2), 3 * kUnits);
  EXPECT_EQ(reductions(1, /*domain_ranks=*/1), kUnits);
  EXPECT_EQ(reductions(99, /*domain_ranks=*/1), kUnits);
}

TEST(OnADevice, SamplesInFlightOutliveTheCache) {
  const TinyRun run;
  Model model(ModelFolder(run.folder.path()).architecture(),
              backend_on(kDevice.str(), Precision::kFloat32));
  model.load(run.folder.path(), EightBit::kWiden);
  const auto sample = [&](bool releasing) {
    Sampler sampler(model, run.config.generation.limits);
    sampler.submit({0, {1, 2, 3}, {RandomKey(1)}, 5, {}, {}});
    while (true) {
      const std::vector<Completion> finished = sampler.step();
      if (!finished.empty()) return finished[0].sample.tokens;
      if (releasing) sampler.release_cache();
    }
  };
  EXPECT_EQ(sample(true), sample(false));
}

TEST(OnADevice, AModelOutsideARunScoresWhatItSamples) {
  const TinyRun run;
  const Heartbeat ignore = [](int64_t, int64_t) {};
  const int64_t launches = counts().launches;
  const Inference there(run.folder.path(), Precision::kFloat32, ignore_line, kDevice.str());
  const Inference here(run.folder.path(), Precision::kFloat32, ignore_line);
  const Sample sample = there.generate({{7}}, {1, 4, {}, 0, {}}, ignore)[0][0];
  EXPECT_GT(counts().launches, launches);
  Tokens sequence{7};
  sequence.insert(sequence.end(), sample.tokens.begin(), sample.tokens.end());
  for (const Inference* model : {&there, &here}) {
    const std::vector<float> logprobs = model->logprobs({sequence}, ignore)[0];
    for (size_t i = 0; i < 4; ++i) EXPECT_NEAR(logprobs.at(i), sample.sampler_logprobs.at(i), 1e-4);
  }
}

}  // namespace
}  // namespace samestep
