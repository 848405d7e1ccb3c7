#include "model/layers/per_layer_inputs.h"

#include <cmath>
#include <numbers>

#include "model/pass.h"
#include "model/vocabulary.h"
#include "parallel/collectives.h"

namespace samestep {
namespace {

class PerLayerEmbedding final : public Layer {
 public:
  PerLayerEmbedding(Architecture& model, const std::string& root, int64_t vocab,
                    std::vector<size_t> inputs)
      : inputs_(std::move(inputs)),
        width_(model.carried[inputs_[0]]),
        table_(model.table.add({{root + "embed_tokens_per_layer.weight", vocab}}, all_widths(),
                               {.rows = {Band{vocab}}})),
        projection_(model.table.add_projection(root, {{"per_layer_model_projection", all_widths()}},
                                               model.hidden(), false)),
        norm_(model.add_norm(root + "per_layer_projection_norm.weight", width_.size())) {}

  // `x` is the token's ordinary embedding.
  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& /*cache*/) const override {
    const Model& model = pass.model();
    const auto root_of = [](int64_t size) { return std::sqrt(static_cast<float>(size)); };
    const Tensor projected = scaled(pass.logits(x, projection_), 1 / root_of(x.size(1)));
    const Tensor of_context = pass.norm(projected.view({-1, width_.size()}), norm_);
    const Tensor of_token =
        sum_over(model.mesh().tensor, embed(model, table_, pass.batch().tokens));
    const Tensor sum = scaled(of_token, root_of(width_.size())).add(of_context.view_as(of_token));
    const Interval own = width_.part(pass.place().tensor_rank(), pass.place().layout.tensor);
    const std::vector<Tensor> by_layer = scaled(sum, 1 / std::numbers::sqrt2_v<float>)
                                             .to(pass.ops().activation_type())
                                             .unflatten(1, {std::ssize(inputs_), -1})
                                             .narrow(2, own.begin, own.size)
                                             .unbind(1);
    for (size_t i = 0; i < inputs_.size(); ++i)
      pass.carried()[inputs_[i]] = by_layer[i].contiguous();
    return residual;
  }

  bool carries() const override { return true; }
  void check_layout(const LayoutCheck& /*check*/) const override {}

  // The inputs and their gradients last through the whole pass.
  Cost cost(const CostQuery& query) const override {
    const double carried = 2 * query.ops.product_input() / query.place.layout.tensor;
    return Cost{1 + carried, 4, 4, carried}.times(query.rows * all_widths());
  }

 private:
  int64_t all_widths() const { return std::ssize(inputs_) * width_.size(); }

  std::vector<size_t> inputs_;
  Band width_;
  ParameterId table_;
  Projection projection_;
  ParameterId norm_;
};

class PerLayerGate final : public Layer {
 public:
  PerLayerGate(Architecture& model, const std::string& prefix, size_t input)
      : input_(input),
        width_(model.carried[input]),
        gate_(model.table.add_projection(prefix, {{"per_layer_input_gate", width_.size()}},
                                         model.hidden(), false, {.rows = {width_}})),
        out_(model.table.add_projection(prefix, {{"per_layer_projection", model.hidden()}},
                                        width_.size(), false, {.columns = width_})) {}

  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& /*cache*/) const override {
    const Tensor gated =
        pass.ops().gate(pass.carried()[input_], pass.project(x, gate_), Gate::kGelu);
    return pass.project_out(gated, out_, residual);
  }

  void check_layout(const LayoutCheck& check) const override { check.require_width(width_.size()); }

  Cost cost(const CostQuery& query) const override {
    return query.ops.gate().times(query.rows * width_.size() / query.place.layout.tensor);
  }

 private:
  size_t input_;
  Band width_;
  Projection gate_;
  Projection out_;
};

}  // namespace

LayerPtr add_per_layer_embedding(Architecture& model, const std::string& root, int64_t vocab,
                                 const std::vector<size_t>& inputs) {
  return std::make_shared<PerLayerEmbedding>(model, root, vocab, inputs);
}

LayerPtr add_per_layer_gate(Architecture& model, const std::string& prefix, size_t input) {
  return std::make_shared<PerLayerGate>(model, prefix, input);
}

}  // namespace samestep
