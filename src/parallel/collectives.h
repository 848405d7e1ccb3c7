#pragma once

#include "core/interval.h"
#include "parallel/rank_group.h"

// Differentiable collectives. When a value is replicated, each rank holds only a partial gradient,
// and the partials sum to the whole. The same holds for weights, so one rule covers any sharding: a
// weight's gradient is the sum over the ranks that hold it.
//
// Forward sums follow a binary tree that halves the ranks, so a row's bits depend neither on the
// other rows nor on the network. Backward sums are in any order.
namespace samestep {

// Adds up term(i) for these indices, in that tree.
template <class Term>
Tensor sum_in_tree(Interval indices, const Term& term) {
  if (indices.size == 1) return term(indices.begin);
  const Tensor low = sum_in_tree(indices.part(0, 2), term);
  const Tensor high = sum_in_tree(indices.part(1, 2), term);
  return low.requires_grad() || high.requires_grad() ? low.add(high) : low.add_(high);
}

// An all-reduce.
Tensor sum_over(const RankGroup& group, const Tensor& x);

// A reduce-scatter: the sum of only this rank's Interval::block of the rows.
Tensor sum_own_rows(const RankGroup& group, const Tensor& x);
// Joins each rank's block of so many rows.
Tensor gather_rows(const RankGroup& group, const Tensor& own, int64_t rows);

// Swaps the first dimension with the ranks: block i of rank j becomes block j of rank i.
Tensor transpose_over(const RankGroup& group, const Tensor& blocks);

}  // namespace samestep
