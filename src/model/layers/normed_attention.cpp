#include "model/layers/normed_attention.h"

#include <ATen/ops/cat.h>

#include "model/layers/attention_heads.h"
#include "model/pass.h"

namespace samestep {
namespace {

class NormedAttentionLayer final : public AttentionHeads {
 public:
  NormedAttentionLayer(Architecture& model, const std::string& prefix,
                       const NormedAttentionOptions& options)
      : AttentionHeads(options.shape), options_(options) {
    std::vector<StoredTensor> modules{
        {"q_proj", queries().size()}, {"k_proj", keys().size()}, {"v_proj", keys().size()}};
    std::vector bands{queries(), keys(), keys()};
    modules.resize(options.takes ? 1 : options.has_v_proj ? 3 : 2);
    bands.resize(modules.size());
    in_ =
        model.table.add_projection(prefix, modules, model.hidden(), options.bias, {.rows = bands});
    query_norm_ = model.add_norm(prefix + "q_norm.weight", options.shape.head_dim);
    if (!options.takes)
      key_norm_ = model.add_norm(prefix + "k_norm.weight", options.shape.head_dim);
    out_ = model.table.add_projection(prefix, {{"o_proj", model.hidden()}}, queries().size(),
                                      options.bias, {.columns = queries()});
  }

  // A layer that takes keys rotates and stores them again, which writes the same bits.
  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& cache) const override {
    const AttentionShape shape = shape_at(pass.place());
    const Tensor projected = pass.project(x, in_);
    const Tensor query =
        norm_heads(pass, projected.narrow(1, 0, shape.query_width()), pass.weight(query_norm_));
    const auto [key, value] = keys_and_values(pass, projected.slice(1, shape.query_width()));
    const Tensor qkv =
        at::cat({query, key.to(query.scalar_type()), value.to(query.scalar_type())}, 1);
    const HeadSteps steps{.rope_table = pass.batch().rope_tables[options_.rope]};
    return pass.project_out(pass.batch().sequences->attention(qkv, shape, steps, cache), out_,
                            residual);
  }

  bool carries() const override { return options_.gives.has_value(); }

  Cost cost(const CostQuery& query) const override {
    const AttentionShape shape = shape_at(query.place);
    const double normalised = options_.takes ? shape.query_width() : shape.width();
    return query.ops.attention(shape, query.rows)
        .then(Cost{1, 2, 2}.times(query.rows * normalised));
  }

 private:
  Tensor norm_heads(const Pass& pass, const Tensor& heads, const Weight& gain) const {
    const Tensor rows = heads.contiguous().view({-1, options_.shape.head_dim});
    return pass.ops()
        .rms_norm(rows, gain, 1, pass.model().architecture().norm_eps)
        .view(heads.sizes());
  }

  std::pair<Tensor, Tensor> keys_and_values(const Pass& pass, const Tensor& projected) const {
    std::vector<Tensor>& carried = pass.carried();
    if (const auto& slots = options_.takes) return {carried[slots->keys], carried[slots->values]};
    const std::vector<Tensor> parts = projected.chunk(options_.has_v_proj ? 2 : 1, 1);
    const Weight& gain = pass.weight(key_norm_);
    const Weight ones{gain.shape, gain.format, gain.values.new_ones(gain.shape), {}, {}};
    std::pair both{norm_heads(pass, parts.front(), gain), norm_heads(pass, parts.back(), ones)};
    if (const auto& slots = options_.gives)
      std::tie(carried[slots->keys], carried[slots->values]) = both;
    return both;
  }

  NormedAttentionOptions options_;
  Projection in_;
  ParameterId query_norm_ = 0;
  ParameterId key_norm_ = 0;
  Projection out_;
};

}  // namespace

LayerPtr add_normed_attention(Architecture& model, const std::string& prefix,
                              const NormedAttentionOptions& options) {
  return std::make_shared<NormedAttentionLayer>(model, prefix, options);
}

}  // namespace samestep
