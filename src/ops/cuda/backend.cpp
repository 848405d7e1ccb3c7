#include "ops/cuda/backend.h"

#include <cstring>

#include "ops/cuda/attention.h"
#include "ops/cuda/decode_buffers.h"
#include "ops/cuda/experts.h"
#include "ops/cuda/mamba.h"
#include "ops/cuda/products.h"
#include "ops/cuda/rows.h"
#include "ops/portable/ops.h"

namespace samestep::cuda {
namespace {

// Each op takes a fast path if it has a sound one for its shape, and is otherwise portable.
class CudaBackend final : public PortableBackend, public DecodesInBuffers {
 public:
  CudaBackend(const Platform& platform, Paths paths)
      : PortableBackend(Precision::kBfloat16, platform.card.device),
        platform_(platform),
        paths_(paths),
        products_(platform_, paths),
        experts_(*this, platform_, paths),
        attention_(platform_, paths),
        mamba_(platform_, paths) {}

  std::string_view name() const override { return "cuda"; }
  std::string device_name() const override { return card().name; }

  ExpertTiles default_tiles(const ExpertShape& shape, WeightFormat format,
                            int64_t tokens) const override {
    return fit_tiles(cuda::default_tiles(shape, format, tokens), format, card().shared_bytes);
  }

  std::vector<ExpertTiles> tile_candidates(const ExpertShape& /*shape*/,
                                           WeightFormat format) const override {
    return candidate_tiles(format, card().shared_bytes);
  }

  Tensor embed(const Tensor& ids, const Weight& table) const override {
    if (!paths_.has(Path::kEmbedding)) return PortableBackend::embed(ids, table);
    return cuda::embed(ids, table);
  }

  Tensor linear(const Tensor& x, const Weight& weight, const Weight* bias,
                const Tensor& residual) const override {
    if (!paths_.has(Path::kProducts) || weight.format == WeightFormat::kFloat32) {
      return PortableBackend::linear(x, weight, bias, residual);
    }
    return products_.linear(x, weight, bias != nullptr ? *bias : Weight{}, residual);
  }

  Tensor rms_norm(const Tensor& x, const Weight& weight, int64_t groups, float eps) const override {
    if (!paths_.has(Path::kRmsNorm)) return PortableBackend::rms_norm(x, weight, groups, eps);
    return normalise(platform_, x, weight, groups, eps);
  }

  Tensor head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                   const Weight& keys, float eps) const override {
    if (!paths_.has(Path::kHeadNormRope)) {
      return PortableBackend::head_norm(qkv, shape, queries, keys, eps);
    }
    return prepare_heads(platform_, qkv, shape, {queries, keys, eps, {}});
  }

  Tensor rope(const Tensor& qkv, const AttentionShape& shape,
              const Tensor& rope_table) const override {
    if (!paths_.has(Path::kHeadNormRope)) return PortableBackend::rope(qkv, shape, rope_table);
    return prepare_heads(platform_, qkv, shape, {{}, {}, 0, rope_table});
  }

  Tensor head_norm_and_rope(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                            const Weight& keys, float eps,
                            const Tensor& rope_table) const override {
    if (!paths_.has(Path::kHeadNormRope)) {
      return PortableBackend::head_norm_and_rope(qkv, shape, queries, keys, eps, rope_table);
    }
    return prepare_heads(platform_, qkv, shape, {queries, keys, eps, rope_table});
  }

  Tensor activate(const Tensor& x, Activation activation) const override {
    if (!paths_.has(Path::kActivation)) return PortableBackend::activate(x, activation);
    return apply_activation(platform_, x, activation);
  }

  Routes route(const Tensor& logits, const Routing& routing,
               const RouterHints& hints) const override {
    const std::optional<Routes> routes = experts_.route(logits, routing, hints);
    return routes ? *routes : PortableBackend::route(logits, routing, hints);
  }

  Tensor experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                 const ExpertTiles& tiles, const Tensor& residual) const override {
    const Tensor y = experts_.run(x, routes, weights, tiles, residual);
    return y.defined() ? y : PortableBackend::experts(x, routes, weights, tiles, residual);
  }

  void sum_rows(const Tensor& rows, const RowTerms& terms, int64_t experts,
                const Tensor& into) const override {
    if (experts_.sum_rows(rows, terms, experts, into)) return;
    PortableBackend::sum_rows(rows, terms, experts, into);
  }

  Tensor mamba(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
               const RecurrentLayout& layout, const Tensor& state_store) const override {
    const Tensor y = mamba_.run(projected, shape, weights, layout, state_store);
    return y.defined() ? y : PortableBackend::mamba(projected, shape, weights, layout, state_store);
  }

  Tensor attention(const Tensor& qkv, const AttentionShape& shape, const AttentionLayout& layout,
                   const Tensor& kv_store) const override {
    const Tensor y = attention_.run(qkv, shape, layout, kv_store);
    return y.defined() ? y : PortableBackend::attention(qkv, shape, layout, kv_store);
  }

  Tensor score(const Tensor& logits, const Tensor& targets,
               const SamplingFilter& filter) const override {
    if (!head_takes(logits)) return PortableBackend::score(logits, targets, filter);
    const Tensor ids = plain(targets);
    Tensor scores = platform_.empty({logits.size(0), 2});
    platform_.kernels.score(as_logits(logits), filter, platform_.data<int64_t>(ids),
                            platform_.data(scores), platform_.stream());
    return scores;
  }

  void differentiate_score(const Tensor& logits, const Tensor& targets,
                           const SamplingFilter& filter, const Tensor& gradient) const override {
    if (!head_takes(logits)) {
      return PortableBackend::differentiate_score(logits, targets, filter, gradient);
    }
    const Tensor ids = plain(targets);
    const Tensor d_scores = plain(gradient);
    platform_.kernels.differentiate_score(as_logits(logits), filter, platform_.data<int64_t>(ids),
                                          platform_.data(d_scores), platform_.stream());
  }

  std::vector<DrawnToken> draw(const Tensor& logits, std::span<const Draw> draws) const override {
    if (!head_takes(logits) || draws.empty()) return PortableBackend::draw(logits, draws);
    std::vector<DrawnToken> drawn(draws.size());
    const auto bytes = std::as_writable_bytes(std::span(drawn));
    const Tensor asked = platform_.upload_bytes(std::as_bytes(draws));
    const Tensor answers = platform_.empty({std::ssize(bytes)}, at::kByte);
    platform_.kernels.draw(as_logits(logits), platform_.data<Draw>(asked), std::ssize(draws),
                           platform_.data<DrawnToken>(answers), platform_.stream());
    const Tensor on_host = answers.cpu();
    std::memcpy(bytes.data(), on_host.data_ptr(), bytes.size());
    return drawn;
  }

  std::unique_ptr<DecodeBuffers> new_decode_buffers(const DecodeLimits& limits) const override {
    return make_decode_buffers(platform_, paths_, limits);
  }

  void adamw(const AdamWStep& step, const AdamWState& state,
             const Tensor& gradient) const override {
    if (!paths_.has(Path::kOptimizer)) return PortableBackend::adamw(step, state, gradient);
    platform_.kernels.adamw(
        step,
        {gradient.numel(), platform_.data(state.master), platform_.data(gradient),
         platform_.data(state.mean), platform_.data(state.mean_square)},
        platform_.stream());
  }

 private:
  const Card& card() const { return platform_.card; }

  bool head_takes(const Tensor& logits) const {
    return paths_.has(Path::kHead) &&
           platform_.accepts(logits.is_contiguous() && supports_vocabulary(logits.size(1)));
  }

  Logits as_logits(const Tensor& logits) const {
    return {platform_.data(logits), logits.size(0), logits.size(1)};
  }

  Platform platform_;
  Paths paths_;
  Products products_;
  Experts experts_;
  mutable Attention attention_;  // These two keep their recent layouts, under locks of their own.
  mutable Mamba mamba_;
};

}  // namespace

std::shared_ptr<const Backend> make_backend(const Platform& platform, Paths paths) {
  return std::make_shared<CudaBackend>(platform, paths);
}

}  // namespace samestep::cuda
