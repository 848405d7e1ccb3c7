#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/types.h"
#include "objectives/sample.h"
#include "objectives/summary.h"

namespace samestep {

// Unnormalised sums over samples. Adding them up and dividing once, at the end, is what makes the
// result independent of how an optimizer batch is split.
struct LossTotals {
  int64_t samples = 0;  // Those with a valid token.
  int64_t tokens = 0;   // The valid ones.
  int64_t tokens_outside_filter = 0;
  double loss = 0;
  bool has_gradient = false;           // The trainer sets it, if any derivative is not zero.
  std::array<Summary, 12> statistics;  // For an objective's own metrics. It numbers them.

  LossTotals& operator+=(const LossTotals& other);
  bool empty() const { return tokens == 0; }
  // What the summed loss and the summed parameter gradient are divided by.
  double denominator(bool token_level) const;
  // train/loss and the counts, which every objective has.
  Metrics metrics(bool token_level) const;
};

// A sample with the logprobs of its generated tokens under the weights that are being trained.
struct ScoredSample {
  const Sample* sample;
  std::span<const float> logprobs;
  std::span<const float> unfiltered_logprobs;  // Without top-k and top-p.
  // For each token, where a teacher's top k or the entropy are read: the policy's unfiltered
  // logprobs of those k, if any, and then minus its entropy.
  std::span<const float> top = {};
};

// The derivatives of totals.loss with respect to each of those logprobs.
struct SampleLoss {
  std::vector<float> gradient;
  std::vector<float> unfiltered_gradient;
  LossTotals totals;
  std::vector<float> top_gradient = {};  // With a teacher's top k, the other two are zeros.
};

// The forward passes that a step's samples take before they are trained on.
struct LogprobPasses {
  bool old = false;        // Fills Sample::old_logprobs. Otherwise the training pass does.
  bool reference = false;  // Fills Sample::reference_logprobs, of those that count in the loss.
  bool teacher = false;    // Fills Sample::teacher_logprobs and teacher_top, of the same.
};

// What is optimised. The controller makes one for each step, and the Learner calls it in the order
// below. Each trainer rank has one of its own, for `loss`. It sees no tensor and no rank.
class Objective {
 public:
  virtual ~Objective() = default;

  virtual LogprobPasses passes(bool has_several_updates) const = 0;
  // Whether a group's part of the gradient follows from that group alone, so that training can
  // begin before all of a step's groups are there.
  virtual bool is_separable() const = 0;
  // Whether the loss is a mean over tokens, or else over samples.
  virtual bool is_token_level() const = 0;
  // Whether `loss` compares a group's samples, and so needs them in one micro-batch, in order.
  virtual bool needs_whole_groups() const { return false; }
  virtual int64_t teacher_top_k() const { return 0; }
  virtual bool reads_entropy() const { return false; }

  // After the old pass: sets Sample::masked on samples that are to stay out of the loss.
  virtual void mask(std::span<Group> /*groups*/) {}
  // After the other passes: gives the samples whatever else `loss` reads, such as advantages.
  virtual void prepare(std::span<Group> /*groups*/) {}
  // False if the sample's gradient is expected to be zero. If it is not, its pass is run again.
  virtual bool needs_backward(const Sample& sample) const { return sample.counts_in_loss(); }
  // For each sample of a micro-batch, which may hold only a part of a group. It may throw a
  // RunError.
  virtual std::vector<SampleLoss> loss(std::span<const ScoredSample> samples) const = 0;

  // Of one optimizer batch, and of the whole step once it has been trained on.
  virtual Metrics update_metrics(const LossTotals& totals) const = 0;
  virtual Metrics step_metrics(std::span<Group> /*groups*/) { return {}; }
  // Of held-out samples, if the loss means anything there.
  virtual Metrics validation_metrics(const LossTotals& /*totals*/) const { return {}; }

  bool needs_reference() const { return passes(/*has_several_updates=*/false).reference; }
  bool needs_teacher() const { return passes(/*has_several_updates=*/false).teacher; }
};

// Merges the metrics of one step's optimizer batches, given in order: extremes for _min and _max,
// sums for counts, the last train/grad_norm, and means otherwise. A batch without a valid token
// adds to the counts only.
Metrics combine_updates(std::span<const Metrics> updates);

}  // namespace samestep
