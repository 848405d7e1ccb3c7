#include "objectives/custom_loss.h"

#include "objectives/policy_loss.h"

namespace samestep {
namespace {

void append_columns(const ScoredSample& scored, std::span<const ValidToken> tokens,
                    const CustomLoss& custom, TokenColumns& columns) {
  const int64_t number = columns.sample_index.empty() ? 0 : columns.sample_index.back() + 1;
  for (const auto& [index, sampler, old, current, advantage, weight] : tokens) {
    columns.logprobs.push_back(static_cast<float>(current));
    columns.unfiltered_logprobs.push_back(scored.unfiltered_logprobs[index]);
    if (custom.reads_entropy) columns.entropy.push_back(-scored.top[index]);
    columns.old_logprobs.push_back(static_cast<float>(old));
    columns.sampler_logprobs.push_back(static_cast<float>(sampler));
    if (custom.reads_reference)
      columns.reference_logprobs.push_back(scored.sample->reference_logprobs[index]);
    columns.advantages.push_back(static_cast<float>(advantage));
    columns.sample_index.push_back(number);
    columns.weights.push_back(static_cast<float>(weight));
  }
}

// The sample's tokens begin at row `first`.
void add_custom_term(const TokenLosses& found, size_t first, PartialLoss& partial) {
  SampleLoss& loss = partial.loss;
  for (size_t row = first; const ValidToken& token : partial.tokens) {
    loss.totals.loss += token.weight * found.values.at(row);
    if (!found.d_logprobs.empty()) loss.gradient[token.index] += found.d_logprobs.at(row);
    if (!found.d_unfiltered_logprobs.empty())
      loss.unfiltered_gradient[token.index] += found.d_unfiltered_logprobs.at(row);
    if (!found.d_entropy.empty()) loss.top_gradient[token.index] -= found.d_entropy.at(row);
    ++row;
  }
}

}  // namespace

std::vector<SampleLoss> custom_losses(std::span<const ScoredSample> samples,
                                      const LossConfig& config) {
  std::vector<PartialLoss> partials;
  TokenColumns columns;
  for (const ScoredSample& scored : samples) {
    partials.push_back(without_policy_term(scored, config));
    append_columns(scored, partials.back().tokens, *config.custom, columns);
  }
  const TokenLosses found =
      columns.logprobs.empty() ? TokenLosses{} : config.custom->function(columns);
  std::vector<SampleLoss> losses;
  for (size_t first = 0; PartialLoss& partial : partials) {
    add_custom_term(found, first, partial);
    first += partial.tokens.size();
    losses.push_back(std::move(partial.loss));
  }
  return losses;
}

}  // namespace samestep
