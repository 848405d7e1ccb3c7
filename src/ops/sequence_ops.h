#pragma once

#include "ops/backend.h"

namespace samestep {

// Backend's ops that look across rows, bound to where one batch's sequences lie. A layer calls
// these, and so need not know whether that layout is on the host or already on a device.
class SequenceOps {
 public:
  virtual ~SequenceOps() = default;

  // With Backend::prepare_heads before it, so that keys can be rotated on their way to the store.
  virtual Tensor attention(const Tensor& qkv, const AttentionShape& shape, const HeadSteps& steps,
                           const Tensor& kv_store) const = 0;
  virtual Tensor mamba(const Tensor& projected, const MambaShape& shape,
                       const MambaWeights& weights, const Tensor& state_store) const = 0;
  virtual Tensor delta_rule(const Tensor& qkv, const Tensor& gates, const DeltaShape& shape,
                            const DeltaWeights& weights, const Tensor& state_store) const = 0;
};

class HostLayoutOps final : public SequenceOps {
 public:
  HostLayoutOps(const Backend& ops, const AttentionLayout& attention,
                const AttentionLayout& windowed, const RecurrentLayout& recurrence)
      : ops_(ops), attention_(attention), windowed_(windowed), recurrence_(recurrence) {}

  Tensor attention(const Tensor& qkv, const AttentionShape& shape, const HeadSteps& steps,
                   const Tensor& kv_store) const override {
    return ops_.attention(ops_.prepare_heads(qkv, shape, steps), shape,
                          shape.window > 0 ? windowed_ : attention_, kv_store, steps.sinks);
  }
  Tensor mamba(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
               const Tensor& state_store) const override {
    return ops_.mamba(projected, shape, weights, recurrence_, state_store);
  }
  Tensor delta_rule(const Tensor& qkv, const Tensor& gates, const DeltaShape& shape,
                    const DeltaWeights& weights, const Tensor& state_store) const override {
    return ops_.delta_rule(qkv, gates, shape, weights, recurrence_, state_store);
  }

 private:
  const Backend& ops_;
  const AttentionLayout& attention_;
  const AttentionLayout& windowed_;
  const RecurrentLayout& recurrence_;
};

}  // namespace samestep
