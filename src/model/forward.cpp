#include "model/forward.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "model/rope.h"
#include "ops/autograd.h"

namespace samestep {
namespace {

Tensor rope_turns(const Architecture& architecture, const Batch& batch) {
  if (architecture.rope_frequencies.empty()) return {};
  const int64_t width = architecture.attention.head_dim;
  Tensor turns = at::empty({batch.rows(), width}, at::kFloat);
  for (const Segment& segment : batch.attention.segments) {
    for (int64_t i = 0; i < segment.rows; ++i) {
      write_rope_turns(architecture.rope_frequencies, segment.position + i,
                       turns.data_ptr<float>() + (segment.row + i) * width);
    }
  }
  return turns;
}

// A lone product or sum rounds the same in ATen's vector and tail code, so it may stand in forward.
Tensor scaled(const Tensor& x, float scale) { return scale == 1 ? x : x.mul(scale); }

// Runs blocks over one batch. Cheap to copy, so that a checkpoint can keep it for backward.
class Pass {
 public:
  Pass(const Model& model, const Batch& batch, const PassSettings& settings)
      : model_(model),
        ops_(model.backend()),
        batch_(batch),
        cache_(settings.cache),
        trace_(settings.trace),
        turns_(rope_turns(model.architecture(), batch)) {}

  Tensor norm(const Tensor& x, ParameterId weight, int64_t groups = 1) const {
    return ops_.rms_norm(x, model_.weight(weight), groups, model_.architecture().norm_eps);
  }

  Tensor run(const Block& block, const Tensor& x) const {
    const auto mix = [&](const Tensor& residual) {
      return std::visit(
          [&](const auto& mixer) { return add_mixed(mixer, norm(x, block.norm), residual); },
          block.mixer);
    };
    const float scale = model_.architecture().branch_scale;
    return scale == 1 ? mix(x) : x.add(mix({}).mul(scale));
  }

 private:
  Tensor project(const Tensor& x, const Projection& projection, const Tensor& residual = {}) const {
    const Weight* bias = projection.bias ? &model_.weight(*projection.bias) : nullptr;
    return ops_.linear(x, model_.weight(projection.weight), bias, residual);
  }

  Tensor add_mixed(const AttentionMixer& mixer, const Tensor& x, const Tensor& residual) const {
    const AttentionShape& shape = model_.architecture().attention;
    Tensor qkv = project(x, mixer.qkv);
    if (mixer.head_norms) {
      qkv = ops_.head_norm(qkv, shape, model_.weight(mixer.head_norms->queries),
                           model_.weight(mixer.head_norms->keys), model_.architecture().norm_eps);
    }
    if (turns_.defined()) qkv = ops_.rope(qkv, shape, turns_);
    const Tensor store = cache_ != nullptr ? cache_->kv[mixer.kv_layer] : Tensor();
    return project(ops_.attention(qkv, shape, batch_.attention, store), mixer.out, residual);
  }

  Tensor add_mixed(const MlpMixer& mixer, const Tensor& x, const Tensor& residual) const {
    return project(ops_.activate(project(x, mixer.up), mixer.activation), mixer.down, residual);
  }

  Tensor add_mixed(const ExpertMixer& mixer, const Tensor& x, const Tensor& residual) const {
    const ExpertShape& shape = model_.architecture().experts;
    const Routes routes = route_tokens(
        ops_, project(x, mixer.router), shape.routing, optional_weight(mixer.selection_bias).values,
        trace_ != nullptr ? &(*trace_)[mixer.routed_layer] : nullptr);
    const ExpertWeights weights{shape.activation, model_.weight(mixer.up),
                                model_.weight(mixer.down)};
    const ExpertTiles tiles = model_.tiles(weights.up.format, x.size(0));
    const Tensor rest = mixer.shared ? add_mixed(*mixer.shared, x, residual) : residual;
    if (!mixer.latent) return ops_.experts(x, routes, weights, tiles, rest);
    return project(ops_.experts(project(x, mixer.latent->in), routes, weights, tiles, {}),
                   mixer.latent->out, rest);
  }

  Tensor add_mixed(const MambaMixer& mixer, const Tensor& x, const Tensor& residual) const {
    const MambaShape& shape = model_.architecture().mamba;
    const MambaWeights weights{model_.weight(mixer.taps), optional_weight(mixer.conv_bias),
                               model_.weight(mixer.dt_bias), model_.weight(mixer.a_log),
                               model_.weight(mixer.skip)};
    const Tensor store = cache_ != nullptr ? cache_->states[mixer.state_layer] : Tensor();
    const Tensor gated = ops_.mamba(project(x, mixer.in), shape, weights, batch_.recurrence, store);
    return project(norm(gated, mixer.norm, shape.groups), mixer.out, residual);
  }

  Weight optional_weight(std::optional<ParameterId> id) const {
    return id ? model_.weight(*id) : Weight{};
  }

  const Model& model_;
  const Backend& ops_;
  const Batch& batch_;
  const Cache* cache_;
  RoutingTrace* trace_;
  Tensor turns_;
};

}  // namespace

Tensor forward(const Model& model, const Batch& batch, const PassSettings& settings) {
  const Architecture& architecture = model.architecture();
  if (settings.trace != nullptr) settings.trace->resize(architecture.routed_layers);
  const Pass pass(model, batch, settings);
  Tensor x = model.backend().embed(at::tensor(batch.tokens), model.weight(architecture.embedding));
  x = scaled(x, architecture.embedding_scale);
  for (const Block& block : architecture.blocks) {
    const auto run = [pass, &block](const Tensor& input) { return pass.run(block, input); };
    x = settings.checkpointing ? checkpoint(run, x) : run(x);
  }
  x = pass.norm(x.index_select(0, at::tensor(batch.head_rows)), architecture.final_norm);
  return scaled(x, architecture.logit_scale);
}

}  // namespace samestep
