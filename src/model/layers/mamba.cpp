#include "model/layers/mamba.h"

#include "model/pass.h"
#include "ops/decode_buffers.h"

namespace samestep {
namespace {

// Tensor ranks split the groups, since a group's heads share B and C, and one norm.
class Mamba2Layer final : public Layer {
 public:
  Mamba2Layer(Architecture& model, const std::string& prefix, const MambaOptions& options)
      : shape_(options.shape) {
    const Band heads{shape_.groups, shape_.heads / shape_.groups};
    const Band inner{heads.groups, heads.heads_per_group, shape_.head_dim};
    const Band shared{shape_.groups, 1, shape_.state};
    ParameterTable& table = model.table;
    in_ = table.add_projection(prefix, {{"in_proj", shape_.width()}}, model.hidden(), options.bias,
                               {.rows = {inner, inner, shared, shared, heads}});
    const std::vector channels{inner, shared, shared};
    taps_ = table.add_convolution(prefix + "conv1d.weight", shape_.taps, channels);
    if (options.conv_bias)
      conv_bias_ = table.add({{prefix + "conv1d.bias", shape_.channels()}}, 0, {channels});
    dt_bias_ = table.add_unrounded(prefix + "dt_bias", heads);
    a_log_ = table.add_unrounded(prefix + "A_log", heads);
    skip_ = table.add_unrounded(prefix + "D", heads);
    norm_ = table.add({{prefix + "norm.weight", shape_.inner()}}, 0, {.rows = {inner}});
    out_ = table.add_projection(prefix, {{"out_proj", model.hidden()}}, shape_.inner(),
                                options.bias, {.columns = inner});
    // PEFT refuses an adapter here, because transformers' fused kernel would skip it.
    table.parameters[out_.weight].is_default_lora_target = false;
  }

  Tensor forward(const Pass& pass, const Tensor& x, const Tensor& residual,
                 const Tensor& cache) const override {
    const MambaShape shape = shape_at(pass.place());
    const MambaWeights weights{pass.weight(taps_), pass.weight_or_empty(conv_bias_),
                               pass.weight(dt_bias_), pass.weight(a_log_), pass.weight(skip_)};
    const Tensor gated = pass.batch().sequences->mamba(pass.project(x, in_), shape, weights, cache);
    return pass.project_out(pass.norm(gated, norm_, shape.groups), out_, residual);
  }

  void check_layout(const LayoutCheck& check) const override {
    if (check.layout.tensor <= shape_.groups) return;
    check.refuse("tensor", check.layout.tensor, "the model's Mamba layers have only ",
                 shape_.groups, " groups to share out");
  }

  Cost cost(const CostQuery& query) const override {
    return query.ops.mamba(shape_at(query.place), query.rows);
  }

  CacheEntry cache_entry(const Place& place) const override {
    return {.state_values = shape_at(place).slot_values()};
  }

  bool can_decode_in(const DecodeBuffers& buffers, const Place& place) const override {
    return buffers.supports(shape_at(place));
  }

 private:
  MambaShape shape_at(const Place& place) const {
    MambaShape shape = shape_;
    shape.groups = Band{shape_.groups}.part(place.tensor_rank(), place.layout.tensor).size;
    shape.heads = shape.groups * (shape_.heads / shape_.groups);
    return shape;
  }

  MambaShape shape_;
  Projection in_;
  ParameterId taps_ = 0;
  std::optional<ParameterId> conv_bias_;
  ParameterId dt_bias_ = 0;
  ParameterId a_log_ = 0;
  ParameterId skip_ = 0;
  ParameterId norm_ = 0;
  Projection out_;
};

}  // namespace

LayerPtr add_mamba(Architecture& model, const std::string& prefix, const MambaOptions& options) {
  return std::make_shared<Mamba2Layer>(model, prefix, options);
}

}  // namespace samestep
