#include "model/layers/mlp.h"

#include "model/pass.h"

namespace samestep {
namespace {

class MlpLayer final : public Layer {
 public:
  MlpLayer(Architecture& model, const std::string& prefix, const MlpOptions& options)
      : activation_(options.activation),
        width_{options.width},
        up_(model.table.add_projection(
            prefix, up_modules(activation_, options.width), model.hidden(), options.bias,
            {.rows = std::vector<Band>(first_projections(activation_), width_)})),
        down_(model.table.add_projection(prefix, {{"down_proj", model.hidden()}}, options.width,
                                         options.bias, {.columns = width_})) {
    if (!options.gate) return;
    gate_ = model.table.add_projection("", {{*options.gate, 1}}, model.hidden(), false);
    model.table.parameters[gate_->weight].is_quantisable = false;
  }

  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& /*cache*/) const override {
    Tensor inner = pass.project(x, up_, activation_);
    // Before the last product, so that tensor ranks' terms and the residual add up as usual.
    if (gate_) inner = pass.ops().gate(inner, pass.project(x, *gate_), Gate::kSigmoid);
    return pass.project_out(inner, down_, residual);
  }

  void check_layout(const LayoutCheck& check) const override { check.require_width(width_.size()); }

  Cost cost(const CostQuery& query) const override {
    const int64_t width = width_.part(query.place.tensor_rank(), query.place.layout.tensor).size;
    const Cost gate = gate_ ? query.ops.gate().times(width) : Cost();
    return query.ops.activate(activation_, width).then(gate).times(query.rows);
  }

 private:
  Activation activation_;
  Band width_;
  Projection up_;
  Projection down_;
  std::optional<Projection> gate_;
};

}  // namespace

LayerPtr add_mlp(Architecture& model, const std::string& prefix, const MlpOptions& options) {
  return std::make_shared<MlpLayer>(model, prefix, options);
}

}  // namespace samestep
