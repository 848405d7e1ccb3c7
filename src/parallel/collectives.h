#pragma once

#include "parallel/rank_group.h"

// Differentiable collectives. When a value is replicated, each rank holds only a partial gradient,
// and the partials sum to the whole. The same holds for weights, so one rule covers any sharding: a
// weight's gradient is the sum over the ranks that hold it.
namespace samestep {

// An all-reduce that always adds in rank order, so a row's bits do not depend on the other rows.
Tensor sum_over(const RankGroup& group, const Tensor& x);

// Every rank's tensor, along a new first dimension.
Tensor gather_over(const RankGroup& group, const Tensor& x);

// Swaps the first dimension with the ranks: block i of rank j becomes block j of rank i.
Tensor transpose_over(const RankGroup& group, const Tensor& blocks);

}  // namespace samestep
