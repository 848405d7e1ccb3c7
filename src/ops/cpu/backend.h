#pragma once

#include "kernels/cpu/kernels.h"
#include "ops/backend.h"

namespace samestep::cpu {

// The ops on one instruction set's kernels. This is the backend that keeps the parity contract.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, Precision precision) : Backend(precision), kernels_(kernels) {}

  std::string_view name() const override { return kernels_.name; }
  bool rounds_attention_gradients() const override {
    return precision() == Precision::kBfloat16 &&
           kernels_.attention.backward_products == Precision::kBfloat16;
  }

  void pack(const Tensor& master, Precision precision, Weight& weight) const override;
  void pack(const Quantised& matrix, Weight& weight) const override;
  Quantised quantise(const Tensor& master, WeightFormat format) const override;
  Tensor unpack(const Weight& weight) const override;
  Tensor embed(const Tensor& ids, const Weight& table) const override;
  Tensor linear(const Tensor& x, const Weight& weight, const Weight* bias,
                const Tensor& residual) const override;
  Tensor linear_by_head(const Tensor& x, const Weight& weight, Summed summed) const override;
  Tensor project(const Tensor& x, const Linear& layer, const Tensor& residual,
                 at::ScalarType type) const override;
  Tensor rms_norm(const Tensor& x, const Weight& weight, int64_t groups, float eps) const override;
  Tensor head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                   const Weight& keys, float eps) const override;
  Tensor rope_table(const Tensor& positions, const Tensor& frequencies) const override;
  Tensor rope(const Tensor& qkv, const AttentionShape& shape,
              const Tensor& rope_table) const override;
  Tensor activate(const Tensor& x, Activation activation) const override;
  Tensor gate(const Tensor& x, const Tensor& logits, Gate kind) const override;
  Tensor soft_cap(const Tensor& logits, float cap) const override;
  Routes route(const Tensor& logits, const Routing& routing,
               const RouterHints& hints) const override;
  Tensor experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                 const ExpertTiles& tiles, const Tensor& residual) const override;
  void sum_rows(const Tensor& rows, const RowTerms& terms, int64_t experts,
                const Tensor& into) const override;
  Tensor mamba(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
               const RecurrentLayout& layout, const Tensor& state_store) const override;
  Tensor delta_rule(const Tensor& qkv, const Tensor& gates, const DeltaShape& shape,
                    const DeltaWeights& weights, const RecurrentLayout& layout,
                    const Tensor& state_store) const override;
  Tensor new_kv_store(const AttentionShape& shape, int64_t tiles) const override;
  Tensor attention(const Tensor& qkv, const AttentionShape& shape, const AttentionLayout& layout,
                   const Tensor& kv_store, const Weight& sinks) const override;
  Tensor score(const Tensor& logits, const Tensor& targets,
               const SamplingFilter& filter) const override;
  void differentiate_score(const Tensor& logits, const Tensor& targets,
                           const SamplingFilter& filter, const Tensor& gradient) const override;
  std::vector<DrawnToken> draw(const Tensor& logits, std::span<const Draw> draws) const override;
  double sum_of_squares(const Tensor& values) const override;
  void adamw(const AdamWStep& step, const AdamWState& state, const Tensor& gradient) const override;

 private:
  Kernels kernels_;
};

}  // namespace samestep::cpu
