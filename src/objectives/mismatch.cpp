#include "objectives/mismatch.h"

#include <cmath>
#include <string>

#include "core/error.h"

namespace samestep {
namespace {

struct Mismatch {
  Summary gaps;    // |sampler - old| of every token.
  Summary errors;  // Its exponential, for the tokens that the loss will see.
};

Mismatch mismatch_of(const Sample& sample) {
  const size_t length = sample.old_logprobs.size();
  if (length != 0 && length != sample.sampler_logprobs.size()) {
    throw RunError("a sample of ", sample.sampler_logprobs.size(), " generated tokens has ", length,
                   " old logprobs");
  }
  Mismatch mismatch;
  for (size_t i = 0; i < length; ++i) {
    const double gap = std::abs(double{sample.sampler_logprobs[i]} - sample.old_logprobs[i]);
    mismatch.gaps.add(gap);
    if (!outside_filter(sample.old_logprobs[i])) mismatch.errors.add(std::exp(gap));
  }
  return mismatch;
}

void report_errors(const Summary& errors, const std::string& suffix, Metrics& metrics) {
  metrics["train/max_seq_mult_prob_error" + suffix] = errors.max();
  metrics["train/mean_seq_mult_prob_error" + suffix] = errors.mean();
  metrics["train/min_seq_mult_prob_error" + suffix] = errors.min();
}

}  // namespace

void MismatchCheck::judge(std::span<Group> groups) {
  for (Group& group : groups) {
    for (Sample& sample : group.samples) {
      const Mismatch mismatch = mismatch_of(sample);
      gaps_ += mismatch.gaps;
      if (!sample.counts_in_loss() || mismatch.errors.count() == 0) continue;

      const double error = mismatch.errors.mean();
      before_.add(error);
      sample.masked = threshold_ && (error > *threshold_ || std::isnan(error));
      if (sample.masked) {
        masked_correct_.add(sample.reward == 1 ? 1 : 0);
      } else {
        after_.add(error);
      }
    }
  }
}

Metrics MismatchCheck::metrics() const {
  Metrics metrics{
      {"train/max_logprob_gap", gaps_.max()},
      {"train/num_masked_seqs_by_logprob_error", static_cast<double>(masked_correct_.count())},
      {"train/masked_correct_pct", masked_correct_.mean()},
  };
  report_errors(before_, "", metrics);
  report_errors(after_, "_after_mask", metrics);
  return metrics;
}

}  // namespace samestep
