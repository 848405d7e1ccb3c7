#include "model/layers/attention.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "model/layers/attention_heads.h"
#include "model/pass.h"
#include "parallel/collectives.h"

namespace samestep {
namespace {

// The queries, keys and values of a gated projection, and its gates.
std::pair<Tensor, Tensor> split_off_gates(const Tensor& projected, const AttentionShape& shape) {
  const auto parts = projected.split_with_sizes({2 * shape.query_width(), 2 * shape.kv_width()}, 1);
  const auto halves = parts[0].unflatten(1, {shape.heads, 2, shape.head_dim}).unbind(2);
  return {at::cat({halves[0].flatten(1), parts[1]}, 1), halves[1].contiguous().flatten(1)};
}

// Tensor ranks pool their heads for it. Where several have the same head, the first gives it.
Tensor norm_of_all_heads(const Pass& pass, const Tensor& own, const Band& heads, ParameterId norm) {
  const RankGroup& ranks = pass.model().mesh().tensor;
  if (ranks.size() == 1) return pass.norm(own.contiguous(), norm);
  const Interval part = heads.part(ranks.rank(), ranks.size());
  const bool is_copy =
      ranks.rank() > 0 && heads.part(ranks.rank() - 1, ranks.size()).begin == part.begin;
  const Tensor term = at::constant_pad_nd(scaled(own.to(at::kFloat), is_copy ? 0 : 1),
                                          {part.begin, heads.size() - part.end()});
  return pass.norm(sum_over(ranks, term), norm).narrow(1, part.begin, part.size);
}

class AttentionLayer final : public AttentionHeads {
 public:
  AttentionLayer(Architecture& model, const std::string& prefix, const AttentionOptions& options)
      : AttentionHeads(options.shape),
        rope_(options.rope),
        gated_(options.gated),
        norms_each_head_(options.qk_norm == QkNorm::kOfEachHead) {
    ParameterTable& table = model.table;
    const int64_t head_dim = options.shape.head_dim;
    const Band rows = by_query((gated_ ? 2 : 1) * head_dim);
    qkv_ = table.add_projection(
        prefix, {{"q_proj", rows.size()}, {"k_proj", keys().size()}, {"v_proj", keys().size()}},
        model.hidden(), options.qkv_bias, {.rows = {rows, keys(), keys()}});
    if (options.qk_norm != QkNorm::kNone) {
      query_norm_ =
          model.add_norm(prefix + "q_norm.weight", norms_each_head_ ? head_dim : queries().size());
      key_norm_ =
          model.add_norm(prefix + "k_norm.weight", norms_each_head_ ? head_dim : keys().size());
    }
    if (options.has_sinks)
      sinks_ = table.add({{prefix + "sinks", options.shape.heads}}, 0, {.rows = {by_query(1)}});
    out_ = table.add_projection(prefix, {{"o_proj", model.hidden()}}, queries().size(),
                                options.out_bias, {.columns = queries()});
  }

  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& cache) const override {
    const AttentionShape shape = shape_at(pass.place());
    auto [qkv, gates] = gated_ ? split_off_gates(pass.project(x, qkv_), shape)
                               : std::pair(pass.project(x, qkv_), Tensor());
    HeadSteps steps{.eps = pass.model().architecture().norm_eps,
                    .rope_table = rope_ ? pass.batch().rope_tables[*rope_] : Tensor(),
                    .sinks = pass.weight_or_empty(sinks_)};
    if (norms_each_head_) {
      steps.query_norm = pass.weight_or_empty(query_norm_);
      steps.key_norm = pass.weight_or_empty(key_norm_);
    } else if (query_norm_ && key_norm_) {
      const auto parts =
          qkv.split_with_sizes({shape.query_width(), shape.kv_width(), shape.kv_width()}, 1);
      qkv = at::cat({norm_of_all_heads(pass, parts[0], queries(), *query_norm_),
                     norm_of_all_heads(pass, parts[1], keys(), *key_norm_), parts[2]},
                    1);
    }
    const Tensor heads = pass.batch().sequences->attention(qkv, shape, steps, cache);
    return pass.project_out(gated_ ? pass.ops().gate(heads, gates, Gate::kSigmoid) : heads, out_,
                            residual);
  }

  Cost cost(const CostQuery& query) const override {
    const AttentionShape shape = shape_at(query.place);
    Cost cost = query.ops.attention(shape, query.rows) +
                query.ops.head_norm_and_rope(shape, norms_each_head_).times(query.rows);
    if (query_norm_ && !norms_each_head_)
      cost = cost.then(Cost{1, 2, 2}.times(query.rows * (queries().size() + keys().size())));
    return gated_ ? cost.then(query.ops.gate().times(query.rows * shape.query_width())) : cost;
  }

 private:
  std::optional<size_t> rope_;
  bool gated_;
  bool norms_each_head_;
  Projection qkv_;
  std::optional<ParameterId> query_norm_;
  std::optional<ParameterId> key_norm_;
  std::optional<ParameterId> sinks_;
  Projection out_;
};

}  // namespace

LayerPtr add_attention(Architecture& model, const std::string& prefix,
                       const AttentionOptions& options) {
  return std::make_shared<AttentionLayer>(model, prefix, options);
}

}  // namespace samestep
