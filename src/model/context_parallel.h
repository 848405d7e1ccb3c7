#pragma once

#include "model/batch_layout.h"
#include "ops/sequence_ops.h"
#include "parallel/rank_group.h"

namespace samestep {

// The ops that look across rows, for ranks that each have a block of a micro-batch's rows. As in
// DeepSpeed-Ulysses, they trade their rows of all heads for all rows of some heads, run the usual
// kernel, and trade back. So every bit is one rank's, however the batch is packed. Ranks beyond the
// number of heads wait meanwhile.
class ContextParallelOps final : public SequenceOps {
 public:
  ContextParallelOps(const Backend& ops, RankGroup ranks, const BatchLayout& layout)
      : ops_(ops), ranks_(std::move(ranks)), layout_(layout) {}

  // None takes a store.
  Tensor attention(const Tensor& qkv, const AttentionShape& shape, const HeadSteps& steps,
                   const Tensor& kv_store) const override;
  Tensor mamba(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
               const Tensor& state_store) const override;
  Tensor delta_rule(const Tensor& qkv, const Tensor& gates, const DeltaShape& shape,
                    const DeltaWeights& weights, const Tensor& state_store) const override;

 private:
  const Backend& ops_;
  RankGroup ranks_;
  const BatchLayout& layout_;
};

}  // namespace samestep
