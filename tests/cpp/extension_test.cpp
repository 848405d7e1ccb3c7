// The engine's sets are open: a layer and an objective that exist only in this file are sampled,
// sharded, adapted and trained without any change to the engine.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <numeric>

#include "model/layers/attention.h"
#include "model/lora_targets.h"
#include "model/pass.h"
#include "ops/backends.h"
#include "rollout/cache_limits.h"
#include "tiny_model.h"
#include "train/learner.h"

namespace samestep {
namespace {

// Two products with nothing between them.
class Bottleneck final : public Layer {
 public:
  static constexpr int64_t kWidth = 7;

  explicit Bottleneck(Architecture& model)
      : in_(model.table.add_projection("model.neck.", {{"narrow", kWidth}}, model.hidden(), true,
                                       {.rows = {Band{kWidth}}})),
        out_(model.table.add_projection("model.neck.", {{"widen", model.hidden()}}, kWidth, false,
                                        {.columns = Band{kWidth}})) {}

  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& /*cache*/) const override {
    return pass.project_out(pass.project(x, in_), out_, residual);
  }
  void check_layout(const LayoutCheck& check) const override { check.require_width(kWidth); }
  Cost cost(const CostQuery& query) const override { return {query.rows * kWidth}; }

 private:
  Projection in_;
  Projection out_;
};

// Its two attention layers differ in shape and in RoPE.
Architecture mixed_architecture() {
  Architecture model;
  model.vocab = kTinyVocab;
  model.max_positions = 128;
  model.norm_eps = 1e-6F;
  model.ropes = {{{1, 0.1F, 0.01F}}, {{1, 0.5F, 0.25F, 0.125F, 0.0625F}}};
  model.head = model.embedding =
      model.table.add({{"embedding", model.vocab}}, 24, {.rows = {Band{model.vocab}}});
  model.add_block("model.0.", {"norm"},
                  [&] { return add_attention(model, "model.0.", {{4, 2, 6, 0.4F}, 0}); });
  model.add_block("model.1.", {"norm"}, [&] { return std::make_shared<Bottleneck>(model); });
  model.add_block("model.2.", {"norm"},
                  [&] { return add_attention(model, "model.2.", {{2, 1, 10, 0.3F}, 1}); });
  model.final_norm = model.table.add({{"norm.3", model.hidden()}});
  return model;
}

Model with_random_weights(const Architecture& architecture) {
  Model model(std::make_shared<Architecture>(architecture),
              named_backend(backend_names().front(), Precision::kBfloat16));
  const at::Generator generator = at::detail::createCPUGenerator(0);
  for (ParameterId id = 0; const Parameter& parameter : architecture.table.parameters)
    model.set(id++, at::randn(parameter.shape(), generator).mul(0.3).add(parameter.is_vector()));
  return model;
}

void fill_old_logprobs(const Model& model, std::vector<Group>& groups) {
  const TrainerConfig config;
  const Trainer trainer(model, config);
  compute_logprobs(TrainerGroup::alone(trainer), PassKind::kOldLogprobs, all_samples(groups),
                   config, ignore_progress);
}

TEST(NewLayer, SamplerAndTrainerAgreeAndEachAttentionHasItsOwnRope) {
  Architecture architecture = mixed_architecture();
  const Model model = with_random_weights(architecture);
  const Request request{0, {5, 3, 8, 1}, {RandomKey(1), RandomKey(2)}, 40, {}, {}};
  std::vector<Group> groups = sample_all(model, {request}, {128, 32, 1024, 20, 8});
  fill_old_logprobs(model, groups);
  const Sample& sample = groups[0].samples[1];
  ASSERT_EQ(sample.tokens.size(), 40);
  EXPECT_EQ(sample.old_logprobs, sample.sampler_logprobs);

  architecture.ropes[1].frequencies[0] = 0.9F;
  fill_old_logprobs(with_random_weights(architecture), groups);
  EXPECT_NE(sample.old_logprobs, sample.sampler_logprobs);
}

TEST(NewLayer, IsShardedAdaptedAndCachedFromItsDeclarations) {
  Architecture model = mixed_architecture();
  add_trained_adapters(
      model, {.dim = 2, .target_modules = {"neck.*"}, .exclude_modules = {}, .given = {}}, {});
  const Place second{{.tensor = 2}, 2, 1};
  const Shard shard(model, second);
  std::vector<std::vector<int64_t>> shapes;
  for (const ParameterId id : shard.units[2]) shapes.push_back(shard.slices[id].shape);
  // The norm, each weight followed by its adapter's a and b, and the first one's bias.
  EXPECT_EQ(shapes,
            (decltype(shapes){{24}, {4, 24}, {2, 24}, {4, 2}, {4}, {24, 4}, {2, 4}, {24, 2}}));
  // Keys and values in BF16: one of the first layer's two heads, and a copy of the other's only
  // one.
  EXPECT_EQ(CacheCosts(model, second, Precision::kBfloat16).token, 2 * (6 + 10) * 2);
}

// Supervised fine-tuning: the mean negative logprob of the samples' tokens.
class CrossEntropy final : public Objective {
 public:
  LogprobPasses passes(bool /*has_several_updates*/) const override { return {}; }
  bool is_separable() const override { return true; }
  bool is_token_level() const override { return true; }

  std::vector<SampleLoss> loss(std::span<const ScoredSample> samples) const override {
    std::vector<SampleLoss> losses;
    for (const auto& [sample, logprobs, unfiltered, top] : samples) {
      SampleLoss& loss = losses.emplace_back();
      loss.gradient.assign(logprobs.size(), -1);
      loss.unfiltered_gradient.assign(logprobs.size(), 0);
      loss.totals.samples = 1;
      loss.totals.tokens = std::ssize(logprobs);
      loss.totals.loss = -std::accumulate(logprobs.begin(), logprobs.end(), 0.0);
    }
    return losses;
  }

  Metrics update_metrics(const LossTotals& totals) const override {
    return totals.metrics(is_token_level());
  }
};

TEST(NewObjective, TheLearnerFitsASequenceWithIt) {
  LearnerConfig config;
  config.optimizer.lr_schedule = {{.from = 1e-2}};
  const TinyModel tiny("llama", backend_names().front(), Precision::kFloat32, config.optimizer);
  const CrossEntropy objective;
  const Trainer trainer(*tiny.model, config.trainer, &objective, tiny.optimizer.get());
  Sample sample;
  sample.tokens = {9, 4, 77, 300};
  sample.turns = {{0, 4}};
  sample.score = 0;

  std::vector<double> losses;
  for (int64_t step = 0; step < 30; ++step) {
    std::vector<Group> groups{{0, {1, 2}, {sample}}};
    Learner learner(TrainerGroup::alone(trainer), config, std::make_unique<CrossEntropy>(), step,
                    1);
    learner.prepare(groups, ignore_progress);
    learner.train(groups, ignore_progress);
    losses.push_back(learner.metrics(groups).at("train/loss"));
  }
  EXPECT_GT(losses.front(), 5);
  EXPECT_LT(losses.back(), 0.1);
}

}  // namespace
}  // namespace samestep
