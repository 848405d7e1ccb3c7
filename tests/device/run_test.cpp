#include <gtest/gtest.h>

#include <map>

#include "commands/inference.h"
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
