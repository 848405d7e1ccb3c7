#include "train/trainer.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

namespace samestep {
namespace {

// The two columns of Model::logprobs, handed out a sample at a time.
class LogprobReader {
 public:
  struct Columns {
    std::span<const float> filtered;
    std::span<const float> unfiltered;
  };

  explicit LogprobReader(const Tensor& logprobs)
      : columns_(logprobs.detach().t().cpu().contiguous()) {}

  Columns next(const Sample& sample) {
    const auto count = static_cast<size_t>(sample.policy_tokens());
    const float* first = columns_.data_ptr<float>() + std::exchange(taken_, taken_ + count);
    return {{first, count}, {first + columns_.size(1), count}};
  }

 private:
  Tensor columns_;
  size_t taken_ = 0;
};

// Runs backward too, if gradients are on.
LossTotals run_micro_batch(const Model& model, const MicroBatch& samples,
                           const TrainerConfig& config, RouterLedger& routers) {
  const ScoringBatch scored = lay_out(samples);
  RoutingTrace trace = new_trace(model, samples, config.scoring);
  const Tensor logprobs = model.logprobs(scored, config.scoring, &trace);
  routers.enter(trace, samples, scored.batch);
  LogprobReader reader(logprobs);
  LossTotals totals;
  std::vector<float> d_filtered;
  std::vector<float> d_unfiltered;
  for (const auto& [group, sample] : samples) {
    const auto [current, unfiltered] = reader.next(*sample);
    if (sample->old_logprobs.empty()) sample->old_logprobs.assign(current.begin(), current.end());
    const SampleLoss loss = sample_loss(*sample, current, unfiltered, config.loss);
    totals += loss.totals;
    d_filtered.insert(d_filtered.end(), loss.gradient.begin(), loss.gradient.end());
    d_unfiltered.insert(d_unfiltered.end(), loss.unfiltered_gradient.begin(),
                        loss.unfiltered_gradient.end());
  }
  if (c10::GradMode::is_enabled()) {
    logprobs.backward(at::stack({at::tensor(d_filtered), at::tensor(d_unfiltered)}, 1));
  }
  return totals;
}

}  // namespace

void compute_logprobs(const Model& model, std::span<const SampleRef> samples,
                      std::vector<float> Sample::* into, const ScoringOptions& options,
                      int64_t micro_batch_tokens, const Heartbeat& heartbeat) {
  const c10::NoGradGuard no_gradients;
  int64_t done = 0;
  for (const MicroBatch& batch : pack_micro_batches(samples, micro_batch_tokens)) {
    heartbeat(done, std::ssize(samples));
    RoutingTrace trace = new_trace(model, batch, options);
    LogprobReader reader(model.logprobs(lay_out(batch), options, trace.empty() ? nullptr : &trace));
    for (const auto& [group, sample] : batch) {
      const std::span<const float> values = reader.next(*sample).filtered;
      (sample->*into).assign(values.begin(), values.end());
    }
    done += std::ssize(batch);
  }
}

BatchTotals accumulate_gradient(const Model& model, std::span<const SampleRef> samples,
                                const TrainerConfig& config, const Heartbeat& heartbeat) {
  RouterLedger routers(model, samples, config, heartbeat);
  const auto has_gradient = [&](const Sample& sample) {
    return routers.has_loss() ? sample.counts_in_loss() : needs_backward(sample, config.loss);
  };
  LossTotals totals;
  int64_t done = 0;
  // A sample with no gradient to give still runs forward, for the denominators and the metrics.
  for (const bool backward : {true, false}) {
    std::vector<SampleRef> chosen;
    for (const SampleRef& ref : samples) {
      if (has_gradient(*ref.sample) == backward) chosen.push_back(ref);
    }
    const c10::AutoGradMode gradients(backward);
    const int64_t budget = backward ? config.train_mb_tokens : config.logprob_mb_tokens;
    for (const MicroBatch& batch : pack_micro_batches(chosen, budget)) {
      heartbeat(done, std::ssize(samples));
      totals += run_micro_batch(model, batch, config, routers);
      done += std::ssize(batch);
    }
  }
  return {totals, routers.totals()};
}

}  // namespace samestep
