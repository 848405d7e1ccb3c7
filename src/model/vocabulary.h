#pragma once

#include <span>
#include <vector>

#include "model/model.h"

// The two ends of a model. Tensor ranks each hold a run of the vocabulary, and all get the same
// results, with the bits that one rank would give.
namespace samestep {

// This tensor rank's term, which is zero for other ranks' ids.
Tensor embed(const Model& model, ParameterId id, const Tensor& ids);

// As Backend::score. Logits exist for a chunk of rows at a time, in backward too.
Tensor score_targets(const Model& model, const Tensor& hidden, const Tensor& targets,
                     const ScoringOptions& options);

// The columns of score_targets, and then minus the row's unfiltered entropy.
Tensor score_with_entropy(const Model& model, const Tensor& hidden, const Tensor& targets,
                          const ScoringOptions& options);

// The columns of score_targets, through which no gradient flows here, and after them: the
// unfiltered logprobs of each row's `ids`, which are distinct, and minus the row's entropy.
Tensor score_with_ids(const Model& model, const Tensor& hidden, const Tensor& targets,
                      const Tensor& ids, const ScoringOptions& options);

// The columns of score_targets, the unfiltered logprobs of the k likeliest of the first `vocab`
// ids, and those ids. It has no gradient.
Tensor score_with_top(const Model& model, const Tensor& hidden, const Tensor& targets, int64_t k,
                      int64_t vocab, const ScoringOptions& options);

// The floats that the logits take on one rank, for each one that it computes. `has_top` is for
// the last three functions.
double logits_cost(const OpCosts& ops, const Architecture& model, const Layout& layout,
                   bool in_backward, bool has_top);

// The three steps of sampling. Each tensor rank draws from its own range of the rows, by which the
// draws are sorted.
int64_t own_logit_rows(const Model& model, int64_t rows);
std::vector<Draw> own_draws(const Model& model, int64_t rows, std::span<const Draw> draws);
Tensor own_logits(const Model& model, const Tensor& hidden);
std::vector<DrawnToken> join_drawn(const Model& model, std::vector<DrawnToken> own);

}  // namespace samestep
