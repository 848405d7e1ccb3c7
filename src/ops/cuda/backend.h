#pragma once

#include "ops/backend.h"
#include "ops/cuda/library_products.h"
#include "ops/cuda/recent_plans.h"
#include "ops/cuda/stores.h"

namespace samestep::cuda {

struct UploadedAttention;
struct UploadedRecurrence;

// The BF16 ops on a GPU. Each op takes a fast path if one is enabled and supports its shape, and
// otherwise runs in its portable form. The constructor checks no path: see check.h.
class CudaBackend final : public Backend {
 public:
  CudaBackend(const Platform& platform, EnabledPaths paths)
      : Backend(Precision::kBfloat16, platform.card.device), platform_(platform) {
    platform_.paths = paths;
  }

  std::string_view name() const override { return "cuda"; }
  at::ScalarType activation_type() const override { return at::kBFloat16; }
  std::optional<int64_t> peak_device_memory() const override;
  std::string device_name() const override { return platform_.card.name; }
  ExpertTiles default_tiles(const ExpertShape& shape, WeightFormat format,
                            int64_t tokens) const override;
  std::vector<ExpertTiles> tile_candidates(const ExpertShape& shape,
                                           WeightFormat format) const override;

  // Rows of BF16 weights are padded with zeros, and the weight is a view that leaves those out.
  void pack(const Tensor& master, Precision precision, Weight& weight) const override;
  using Backend::pack;
  Tensor embed(const Tensor& ids, const Weight& table) const override;
  Tensor linear(const Tensor& x, const Weight& weight, const Weight* bias,
                const Tensor& residual) const override;
  Tensor linear_by_head(const Tensor& x, const Weight& weight, Summed summed) const override;
  Tensor rms_norm(const Tensor& x, const Weight& weight, int64_t groups, float eps) const override;
  Tensor project(const Tensor& x, const Linear& layer, const Tensor& residual,
                 at::ScalarType type) const override;
  Branch branch(const Tensor& x, const Weight& weight, float eps) const override;
  Tensor rope_table(const Tensor& positions, const Tensor& frequencies) const override;
  Tensor prepare_heads(const Tensor& qkv, const AttentionShape& shape,
                       const HeadSteps& steps) const override;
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
  Tensor new_store(at::IntArrayRef shape, at::ScalarType type) const override;
  void release_store(const Tensor& store) const override;
  void reclaim_store(const Tensor& store) const override;
  Tensor attention(const Tensor& qkv, const AttentionShape& shape, const AttentionLayout& layout,
                   const Tensor& kv_store, const Weight& sinks) const override;
  Tensor score(const Tensor& logits, const Tensor& targets,
               const SamplingFilter& filter) const override;
  void differentiate_score(const Tensor& logits, const Tensor& targets,
                           const SamplingFilter& filter, const Tensor& gradient) const override;
  Tensor differentiate_head(const Tensor& x, const Weight& head, const Tensor& targets,
                            const SamplingFilter& filter, const Tensor& gradient) const override;
  std::vector<DrawnToken> draw(const Tensor& logits, std::span<const Draw> draws) const override;
  std::unique_ptr<DecodeBuffers> new_decode_buffers(const DecodeLimits& limits) const override;
  void adamw(const AdamWStep& step, const AdamWState& state, const Tensor& gradient) const override;

 private:
  bool takes_product(const Linear& layer) const;
  Tensor fused_product(const Tensor& x, const Linear& layer, const Tensor& residual,
                       at::ScalarType type) const;
  void set_committed(const Tensor& tensor, bool is_committed) const;
  bool head_takes(const Tensor& logits) const;
  Logits as_logits(const Tensor& logits) const;
  void differentiate_score(const Tensor& logits, const Tensor& targets,
                           const SamplingFilter& filter, const Tensor& gradient,
                           const Tensor& d_logits) const;

  Platform platform_;
  std::shared_ptr<StoreMeter> meter_ = std::make_shared<StoreMeter>();
  mutable LibraryProducts library_{platform_};  // These three each have a lock.
  mutable RecentPlans<UploadedAttention> attention_plans_;
  mutable RecentPlans<UploadedRecurrence> recurrent_plans_;
};

inline std::shared_ptr<const Backend> make_backend(const Platform& platform, EnabledPaths paths) {
  return std::make_shared<CudaBackend>(platform, paths);
}

// The backend of a real GPU. A fast path that fails its check there is reported and disabled.
std::shared_ptr<const Backend> backend_of_card(at::Device device);

}  // namespace samestep::cuda
