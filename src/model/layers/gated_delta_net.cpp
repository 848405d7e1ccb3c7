#include "model/layers/gated_delta_net.h"

#include "model/pass.h"
#include "ops/decode_buffers.h"

namespace samestep {
namespace {

// Tensor ranks split the key heads, each with the value heads that read it.
class GatedDeltaNet final : public Layer {
 public:
  GatedDeltaNet(Architecture& model, const std::string& prefix, const DeltaShape& shape)
      : shape_(shape) {
    const Band heads{shape.key_heads, shape.group()};
    const Band keys{shape.key_heads, 1, shape.key_dim};
    const Band values{shape.key_heads, shape.group(), shape.value_dim};
    ParameterTable& table = model.table;
    const auto add_input = [&](const std::vector<StoredTensor>& modules, std::vector<Band> rows) {
      return table.add_projection(prefix, modules, model.hidden(), false, {std::move(rows)});
    };
    qkv_ = add_input({{"in_proj_qkv", shape.channels()}}, {keys, keys, values});
    output_gates_ = add_input({{"in_proj_z", shape.inner()}}, {values});
    gates_ = add_input({{"in_proj_b", shape.heads}, {"in_proj_a", shape.heads}}, {heads, heads});
    table.parameters[gates_.weight].is_quantisable = false;
    taps_ = table.add_convolution(prefix + "conv1d.weight", shape.taps, {keys, keys, values});
    dt_bias_ = table.add_unrounded(prefix + "dt_bias", heads);
    a_log_ = table.add_unrounded(prefix + "A_log", heads);
    // All heads share it. Published checkpoints keep it in FP32.
    norm_ = table.add({{prefix + "norm.weight", shape.value_dim}});
    table.parameters[norm_].unrounded = true;
    out_ = table.add_projection(prefix, {{"out_proj", model.hidden()}}, shape.inner(), false,
                                {.columns = values});
  }

  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& cache) const override {
    const DeltaShape shape = shape_at(pass.place());
    const Tensor qkv = pass.project(x, qkv_);
    const Tensor heads = pass.batch().sequences->delta_rule(
        qkv, pass.project(x, gates_), shape,
        {pass.weight(taps_), pass.weight(dt_bias_), pass.weight(a_log_)}, cache);
    const Tensor normalised =
        pass.norm(heads.view({x.size(0) * shape.heads, shape.value_dim}), norm_)
            .view(heads.sizes());
    return pass.project_out(
        pass.ops().gate(normalised, pass.project(x, output_gates_), Gate::kSilu), out_, residual);
  }

  void check_layout(const LayoutCheck& check) const override {
    if (check.layout.tensor <= shape_.key_heads) return;
    check.refuse("tensor", check.layout.tensor, "the model's linear attention has only ",
                 shape_.key_heads, " key heads to share out");
  }

  Cost cost(const CostQuery& query) const override {
    return query.ops.delta_rule(shape_at(query.place), query.rows);
  }

  CacheEntry cache_entry(const Place& place) const override {
    return {.state_values = shape_at(place).slot_values()};
  }

  bool can_decode_in(const DecodeBuffers& buffers, const Place& place) const override {
    return buffers.supports(shape_at(place));
  }

 private:
  DeltaShape shape_at(const Place& place) const {
    DeltaShape shape = shape_;
    shape.key_heads = Band{shape_.key_heads}.part(place.tensor_rank(), place.layout.tensor).size;
    shape.heads = shape.key_heads * shape_.group();
    return shape;
  }

  DeltaShape shape_;
  Projection qkv_;
  Projection output_gates_;
  Projection gates_;
  ParameterId taps_ = 0;
  ParameterId dt_bias_ = 0;
  ParameterId a_log_ = 0;
  ParameterId norm_ = 0;
  Projection out_;
};

}  // namespace

LayerPtr add_gated_delta_net(Architecture& model, const std::string& prefix,
                             const DeltaShape& shape) {
  return std::make_shared<GatedDeltaNet>(model, prefix, shape);
}

}  // namespace samestep
