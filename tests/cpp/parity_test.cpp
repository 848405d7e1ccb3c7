#include <ATen/Parallel.h>
#include <gtest/gtest.h>

#include <bit>

#include "dice.h"
#include "kernel_sets.h"
#include "rollout/sampler.h"
#include "tiny_model.h"
#include "train/trainer.h"

namespace samestep {
namespace {

constexpr int64_t kMaxTokens = 192;

std::vector<uint32_t> bits(const std::vector<float>& values) {
  std::vector<uint32_t> words(values.size());
  std::ranges::transform(values, words.begin(), [](float x) { return std::bit_cast<uint32_t>(x); });
  return words;
}

std::vector<Request> random_requests(Dice& dice, const SamplingFilter& filter) {
  const Tokens common = dice.tokens(dice.pick({0, 40, 100}), TinyModel::kVocab);
  std::vector<Request> requests(dice.between(2, 4));
  for (int64_t id = 0; id < std::ssize(requests); ++id) {
    requests[id] = {
        id, common, {}, dice.between(1, 40), filter, {dice.tokens(20, TinyModel::kVocab), {}, {}}};
    for (const Token token : dice.tokens(dice.between(1, 45), TinyModel::kVocab)) {
      requests[id].prompt.push_back(token);
    }
    for (int64_t i = dice.between(1, 5); i > 0; --i)
      requests[id].keys.push_back(RandomKey(id).child(i));
  }
  return requests;
}

class Parity : public testing::TestWithParam<std::string> {
 protected:
  void TearDown() override { at::set_num_threads(threads_); }

 private:
  int threads_ = at::get_num_threads();
};

// The reference is each sample alone, a token at a time, on one thread.
TEST_P(Parity, NoBatchChunkPageThreadOrPreemptionChangesAByte) {
  int64_t preemptions = 0;
  for (int64_t seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const TinyModel tiny(TinyModel::kFamilies.at(seed % TinyModel::kFamilies.size()), GetParam(),
                         seed % 7 == 3 ? Precision::kFloat32 : Precision::kBfloat16);
    const SamplingFilter filter{dice.pick({1.0, 0.8, 1.7}), dice.pick({1.0, 0.9}),
                                dice.pick({0, 50})};
    const std::vector<Request> requests = random_requests(dice, filter);
    at::set_num_threads(1);
    std::vector<Group> expected =
        sample_all(*tiny.model, requests, {kMaxTokens, 256, 1 << 16, 1, 1});

    at::set_num_threads(dice.pick({1, 2, 3}));
    const SamplerLimits limits{kMaxTokens, dice.pick({32, 64}), dice.pick({0, 256, 4096}),
                               dice.pick({5, 37, 2048}), dice.pick({3, 256})};
    std::vector<Group> groups =
        sample_all(*tiny.model, requests, limits, &preemptions, dice.pick({false, true}));

    at::set_num_threads(dice.pick({1, 2, 3}));
    const std::vector<SampleRef> samples = all_samples(groups);
    TrainerConfig config;
    config.scoring = {filter, dice.pick({1, 13, 256}), dice.pick({false, true})};
    config.train_mb_tokens = dice.pick({1, 100, 2048});
    for (const auto& [group, sample] : samples) {
      sample->score = 1;
      sample->advantages.assign(sample->tokens.size(), dice.pick({0.0F, 1.0F, 1.0F}));
    }
    tiny.accumulate(samples, config);

    const std::vector<SampleRef> wanted = all_samples(expected);
    for (size_t i = 0; i < samples.size(); ++i) {
      ASSERT_EQ(samples[i].sample->tokens, wanted[i].sample->tokens);
      ASSERT_EQ(bits(samples[i].sample->sampler_logprobs),
                bits(wanted[i].sample->sampler_logprobs));
      ASSERT_EQ(bits(samples[i].sample->old_logprobs), bits(wanted[i].sample->sampler_logprobs));
    }
  }
  EXPECT_GT(preemptions, 0);
}

TEST_P(Parity, FaultRefitPackedWeightsFollowTheMastersAndTheCacheIsCold) {
  TinyModel tiny("qwen3_moe", GetParam(), Precision::kBfloat16, {.lr_schedule = {{.from = 0.01}}});
  const Model& model = *tiny.model;
  const Request request{0, Dice(0).tokens(70, TinyModel::kVocab), {RandomKey(1)}, 1, {}, {}};
  const SamplerLimits limits{kMaxTokens, 32, 1024, 2048, 8};
  Sampler warm(model, limits);
  const auto sample_warm = [&] {
    warm.submit(request);
    return warm.step().at(0).sample;
  };
  Group group{0, request.prompt, {sample_warm()}};
  group.samples[0].score = 1;
  group.samples[0].advantages = {1};
  TrainerConfig config;
  tiny.accumulate(all_samples({&group, 1}), config);
  const Tensor before = model.backend().unpack(model.weight(0));
  tiny.optimizer->step(1, 0);
  tiny.optimizer->refit();

  EXPECT_FALSE(model.backend().unpack(model.weight(0)).equal(before));
  for (ParameterId id = 0; id < model.architecture().table.parameters.size(); ++id) {
    const Tensor rounded =
        tiny.optimizer->master(id).to(at::kBFloat16).to(at::kFloat).view(model.weight(id).shape);
    const Weight& weight = model.weight(id);
    EXPECT_TRUE((rounded.dim() > 1 ? model.backend().unpack(weight) : weight.values).equal(rounded))
        << id;
  }
  const Sample cold = sample_all(model, {request}, limits)[0].samples[0];
  EXPECT_EQ(bits(sample_warm().sampler_logprobs), bits(cold.sampler_logprobs));
  EXPECT_NE(bits(cold.sampler_logprobs), bits(group.samples[0].sampler_logprobs));
}

SAMESTEP_FOR_EACH_KERNEL_SET(Parity);

}  // namespace
}  // namespace samestep
