#pragma once

#include "ops/backend.h"
#include "ops/cuda/products.h"
#include "ops/cuda/recent_plans.h"

namespace samestep::cuda {

struct AttentionPlan;
struct MambaPlan;

// The BF16 ops on a GPU. Each op takes a fast path if one is enabled and supports its shape, and
// otherwise runs in its portable form. The constructor checks no path: see check.h.
class CudaBackend final : public Backend {
 public:
  CudaBackend(const Platform& platform, EnabledPaths paths)
      : Backend(Precision::kBfloat16, platform.card.device), platform_(platform), paths_(paths) {}

  std::string_view name() const override { return "cuda"; }
  std::string device_name() const override { return platform_.card.name; }
  ExpertTiles default_tiles(const ExpertShape& shape, WeightFormat format,
                            int64_t tokens) const override;
  std::vector<ExpertTiles> tile_candidates(const ExpertShape& shape,
                                           WeightFormat format) const override;

  Tensor embed(const Tensor& ids, const Weight& table) const override;
  Tensor linear(const Tensor& x, const Weight& weight, const Weight* bias,
                const Tensor& residual) const override;
  Tensor rms_norm(const Tensor& x, const Weight& weight, int64_t groups, float eps) const override;
  Tensor head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                   const Weight& keys, float eps) const override;
  Tensor rope(const Tensor& qkv, const AttentionShape& shape,
              const Tensor& rope_table) const override;
  Tensor head_norm_and_rope(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                            const Weight& keys, float eps, const Tensor& rope_table) const override;
  Tensor activate(const Tensor& x, Activation activation) const override;
  Routes route(const Tensor& logits, const Routing& routing,
               const RouterHints& hints) const override;
  Tensor experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                 const ExpertTiles& tiles, const Tensor& residual) const override;
  void sum_rows(const Tensor& rows, const RowTerms& terms, int64_t experts,
                const Tensor& into) const override;
  Tensor mamba(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
               const RecurrentLayout& layout, const Tensor& state_store) const override;
  Tensor attention(const Tensor& qkv, const AttentionShape& shape, const AttentionLayout& layout,
                   const Tensor& kv_store) const override;
  Tensor score(const Tensor& logits, const Tensor& targets,
               const SamplingFilter& filter) const override;
  void differentiate_score(const Tensor& logits, const Tensor& targets,
                           const SamplingFilter& filter, const Tensor& gradient) const override;
  std::vector<DrawnToken> draw(const Tensor& logits, std::span<const Draw> draws) const override;
  std::unique_ptr<DecodeBuffers> new_decode_buffers(const DecodeLimits& limits) const override;
  void adamw(const AdamWStep& step, const AdamWState& state, const Tensor& gradient) const override;

 private:
  // Returns an undefined tensor if the fused kernel cannot run these experts.
  Tensor fused_experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                       const ExpertTiles& tiles, const Tensor& residual) const;
  bool head_takes(const Tensor& logits) const;
  Logits as_logits(const Tensor& logits) const;

  Platform platform_;
  EnabledPaths paths_;
  Products products_{platform_, paths_};
  mutable RecentPlans<AttentionPlan> attention_plans_;  // Each cache has its own lock.
  mutable RecentPlans<MambaPlan> mamba_plans_;
};

inline std::shared_ptr<const Backend> make_backend(const Platform& platform, EnabledPaths paths) {
  return std::make_shared<CudaBackend>(platform, paths);
}

// The backend of a real GPU. A fast path that fails its check there is reported and disabled.
std::shared_ptr<const Backend> backend_of_card(at::Device device);

}  // namespace samestep::cuda
