#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "objectives/objective.h"

// A user's function in place of the loss's policy term.
namespace samestep {

struct LossConfig;

// The valid tokens of a micro-batch, sample after sample. A column that is not read may be empty.
struct TokenColumns {
  std::vector<float> logprobs;  // This and the next two have a gradient.
  std::vector<float> unfiltered_logprobs;
  std::vector<float> entropy;
  std::vector<float> old_logprobs;
  std::vector<float> sampler_logprobs;
  std::vector<float> reference_logprobs;
  std::vector<float> advantages;
  std::vector<int64_t> sample_index;
  std::vector<float> weights;  // Of each token's loss in the total.
};

// Each token's loss, and the derivatives of their weighted total. An empty column is zeros.
struct TokenLosses {
  std::vector<float> values;
  std::vector<float> d_logprobs;
  std::vector<float> d_unfiltered_logprobs;
  std::vector<float> d_entropy;
};

// A function that reads one of these columns takes over the term that is made from it.
struct CustomLoss {
  bool reads_reference = false;  // The KL penalty.
  bool reads_sampler = false;    // The importance weight.
  bool reads_entropy = false;    // The entropy bonus.
  // It gives the same result on every rank, or throws a RunError.
  std::function<TokenLosses(const TokenColumns&)> function = {};
};

// For each sample of a micro-batch, from one call of config.custom's function.
std::vector<SampleLoss> custom_losses(std::span<const ScoredSample> samples,
                                      const LossConfig& config);

}  // namespace samestep
