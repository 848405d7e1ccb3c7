#include "model/layers/latent_attention.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "model/layers/attention_heads.h"
#include "model/pass.h"

// kv_b_proj would expand a token's latent into every head's key and value. Here it is folded into
// the queries and the results instead, so all heads read one key, which is also their value, and
// the cache holds only that. The trainer does the same, or it could not agree with the sampler.
namespace samestep {
namespace {

constexpr float kLatentNormEps = 1e-6F;  // In transformers, whatever the config says.

class LatentAttentionLayer final : public AttentionHeads {
 public:
  LatentAttentionLayer(Architecture& model, const std::string& prefix,
                       const LatentAttentionOptions& options)
      : AttentionHeads({options.heads, 1, options.latent + options.rotated, options.scale, 0,
                        /*values_are_keys=*/true}),
        sizes_(options) {
    const auto add = [&](const char* name, int64_t outputs, int64_t inputs, bool bias,
                         const Sharding& sharding) {
      return model.table.add_projection(prefix, {{name, outputs}}, inputs, bias, sharding);
    };
    const std::optional<int64_t> rank = options.query_rank;
    if (rank) {
      query_down_ = add("q_a_proj", *rank, model.hidden(), options.bias, {});
      query_norm_ = model.add_norm(prefix + "q_a_layernorm.weight", *rank);
    }
    const Band queries = by_query(options.unrotated + options.rotated);
    query_ = add(rank ? "q_b_proj" : "q_proj", queries.size(), rank.value_or(model.hidden()), false,
                 {.rows = {queries}});
    down_ = add("kv_a_proj_with_mqa", keys().size(), model.hidden(), options.bias, {});
    norm_ = model.add_norm(prefix + "kv_a_layernorm.weight", options.latent);
    const Band expanded = by_query(options.unrotated + options.value_dim);
    up_ = add("kv_b_proj", expanded.size(), options.latent, false, {.rows = {expanded}}).weight;
    model.table.parameters[up_].is_quantisable = false;
    const Band values = by_query(options.value_dim);
    out_ = add("o_proj", model.hidden(), values.size(), options.bias, {.columns = values});
  }

  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& cache) const override {
    const AttentionShape shape = shape_at(pass.place());
    const Tensor narrow =
        query_down_ ? normalise(pass, pass.project(x, *query_down_), query_norm_) : x;
    const auto query = pass.project(narrow, query_)
                           .unflatten(1, {shape.heads, -1})
                           .split_with_sizes({sizes_.unrotated, sizes_.rotated}, 2);
    const auto compressed =
        pass.project(x, down_).split_with_sizes({sizes_.latent, sizes_.rotated}, 1);
    const auto [query_turned, key_turned] = rotate(pass, query[1], compressed[1]);
    // A head's rows of kv_b_proj make its key, then its value. Zeros and a cut pick one of the two.
    const Tensor folded =
        by_head(pass, at::constant_pad_nd(query[0], {0, sizes_.value_dim}), Summed::kOutputs);
    const Tensor key = at::cat({normalise(pass, compressed[0], norm_), key_turned}, 1);
    const Tensor qkv = at::cat({at::cat({folded, query_turned}, 2).flatten(1), key, key}, 1);
    const Tensor mixed = pass.batch().sequences->attention(qkv, shape, {}, cache);
    const Tensor latents = mixed.unflatten(1, {shape.heads, -1}).narrow(2, 0, sizes_.latent);
    const Tensor values = by_head(pass, latents, Summed::kInputs).slice(2, sizes_.unrotated);
    return pass.project_out(values.contiguous().flatten(1), out_, residual);
  }

  Cost cost(const CostQuery& query) const override {
    const AttentionShape shape = shape_at(query.place);
    const double low_rank = sizes_.query_rank.value_or(0) + sizes_.latent;
    const double inputs = shape.heads * (sizes_.unrotated + 2 * sizes_.value_dim + sizes_.latent);
    const Cost products =
        Cost{inputs, 2.0 * shape.width(), 2.0 * shape.width()}.times(query.ops.product_input());
    return query.ops.attention(shape, query.rows)
        .then((products + query.ops.rms_norm().times(low_rank)).times(query.rows));
  }

 private:
  static Tensor normalise(const Pass& pass, const Tensor& x, ParameterId norm) {
    return pass.ops().rms_norm(x.contiguous(), pass.weight(norm), 1, kLatentNormEps);
  }

  // From and to [rows, heads, width].
  Tensor by_head(const Pass& pass, const Tensor& x, Summed summed) const {
    return pass.project_by_head(x.transpose(0, 1), up_, summed).transpose(0, 1);
  }

  // A score does not depend on the order of a head's values, so neighbours can be moved to where
  // Backend::rope pairs them. That op also wants a value, and gets the key again.
  std::pair<Tensor, Tensor> rotate(const Pass& pass, const Tensor& queries,
                                   const Tensor& key) const {
    const int64_t heads = queries.size(1);
    Tensor all = at::cat({queries, key.unsqueeze(1), key.unsqueeze(1)}, 1);
    if (sizes_.interleaved) all = all.unflatten(2, {-1, 2}).transpose(2, 3).contiguous();
    const auto parts = pass.ops()
                           .prepare_heads(all.flatten(1), {heads, 1, sizes_.rotated},
                                          {.rope_table = pass.batch().rope_tables[0]})
                           .unflatten(1, {heads + 2, -1})
                           .split_with_sizes({heads, 1, 1}, 1);
    return {parts[0], parts[1].squeeze(1)};
  }

  LatentAttentionOptions sizes_;
  std::optional<Projection> query_down_;
  ParameterId query_norm_ = 0;
  Projection query_;
  Projection down_;
  ParameterId norm_ = 0;
  ParameterId up_ = 0;
  Projection out_;
};

}  // namespace

LayerPtr add_latent_attention(Architecture& model, const std::string& prefix,
                              const LatentAttentionOptions& options) {
  return std::make_shared<LatentAttentionLayer>(model, prefix, options);
}

}  // namespace samestep
