#include "model/forward.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/tensor.h>

#include "model/families/rope_config.h"
#include "model/vocabulary.h"
#include "ops/autograd.h"
#include "ops/buffers.h"
#include "ops/decode_buffers.h"
#include "parallel/collectives.h"

namespace samestep {

Tensor rope_table(const Architecture& architecture, const Batch& batch) {
  if (architecture.rope_frequencies.empty()) return {};
  const int64_t width = architecture.attention.head_dim;
  Tensor table = at::empty({batch.rows(), width}, at::kFloat);
  for (const Segment& segment : batch.attention.segments) {
    for (int64_t i = 0; i < segment.rows; ++i) {
      write_rope_row(architecture.rope_frequencies, segment.position + i,
                     table.data_ptr<float>() + (segment.row + i) * width);
    }
  }
  return table;
}

namespace {

Tensor uploaded_rope_table(const Model& model, const Batch& batch) {
  const Tensor table = rope_table(model.architecture(), batch);
  return table.defined() ? model.backend().upload(table) : table;
}

// A lone product or sum rounds the same in ATen's vector and tail code, so it may stand in forward.
Tensor scaled(const Tensor& x, float scale) { return scale == 1 ? x : x.mul(scale); }

// Side by side, in recycled memory. malloc would lose one such block in every layer, between the
// small tensors that backward keeps.
Tensor joined(const std::vector<Tensor>& terms) {
  Counts widths;
  std::vector<Tensor> values;
  for (const Tensor& term : terms) {
    widths.push_back(term.size(1));
    values.push_back(term.detach());
  }
  Tensor all = recycled_beside(terms[0], {terms[0].size(0), total(widths)});
  at::cat_out(all, values, 1);
  return record(std::move(all), terms,
                [widths](const Tensor& dy) { return dy.split_with_sizes(widths, 1); });
}

// Runs blocks over one batch. Cheap to copy, so that a checkpoint can keep it for backward. Each
// tensor rank computes a term of a mixer's output, and only the first adds the bias and residual.
class Pass {
 public:
  Pass(const Model& model, const Batch& batch, const PassSettings& settings)
      : model_(model),
        ops_(model.backend()),
        shard_(model.shard()),
        place_(model.mesh().place),
        batch_(batch),
        cache_(settings.cache),
        trace_(settings.trace),
        as_reference_(settings.as_reference),
        staged_(settings.staged),
        rope_table_(staged_ != nullptr ? staged_->rope_table() : uploaded_rope_table(model, batch)) {}

  Tensor norm(const Tensor& x, ParameterId weight, int64_t groups = 1) const {
    return ops_.rms_norm(x, model_.weight(weight), groups, model_.architecture().norm_eps);
  }

  Tensor run(const Block& block, const Tensor& x) const {
    const auto mix = [&](const Tensor& residual) {
      const auto term = [&](const auto& mixer) {
        return add_mixed(mixer, norm(x, block.norm), residual);
      };
      return sum_over(model_.mesh().tensor, std::visit(term, block.mixer));
    };
    const float scale = model_.architecture().branch_scale;
    return scale == 1 ? mix(place_.tensor_rank() == 0 ? x : Tensor()) : x.add(mix({}).mul(scale));
  }

 private:
  Tensor project(const Tensor& x, const Projection& projection, const Tensor& residual = {}) const {
    const Weight* bias = projection.bias ? &model_.weight(*projection.bias) : nullptr;
    return ops_.linear(x, model_.weight(projection.weight), bias,
                       add_adapters(projection.weight, x, residual));
  }

  std::span<const Adapter> adapters_of(ParameterId id) const {
    const Parameter& parameter = model_.architecture().table.parameters[id];
    return as_reference_ ? parameter.reference_adapters : parameter.adapters;
  }

  // Adapters are never merged: a small change would be lost in a BF16 weight's rounding.
  Tensor add_adapters(ParameterId id, const Tensor& x, const Tensor& residual) const {
    const std::span<const Adapter> adapters = adapters_of(id);
    if (adapters.empty()) return residual;
    const Slice& slice = shard_.slices[id];
    std::vector<Tensor> terms;
    int64_t filled = 0;
    const auto skip_to = [&](int64_t column) {
      if (column > filled) terms.push_back(x.new_zeros({x.size(0), column - filled}));
    };
    for (const Adapter& adapter : adapters) {
      const Interval columns{slice.rows_within({0, adapter.rows.begin}),
                             slice.rows_within(adapter.rows)};
      const Tensor narrow =
          scaled(ops_.linear(x, model_.weight(adapter.a), nullptr, {}), adapter.scale);
      if (columns.size == slice.shape[0])
        return ops_.linear(narrow, model_.weight(adapter.b), nullptr, residual);
      skip_to(columns.begin);
      terms.push_back(ops_.linear(narrow, model_.weight(adapter.b), nullptr, {}));
      filled = columns.end();
    }
    skip_to(slice.shape[0]);
    return residual.defined() ? joined(terms).add(residual) : joined(terms);
  }

  std::optional<ExpertAdapter> expert_adapter(ParameterId id) const {
    const std::span<const Adapter> adapters = adapters_of(id);
    if (adapters.empty()) return std::nullopt;
    return ExpertAdapter{model_.weight(adapters[0].a), model_.weight(adapters[0].b),
                         adapters[0].scale};
  }

  Tensor project_out(const Tensor& x, Projection projection, const Tensor& residual) const {
    if (place_.tensor_rank() != 0) projection.bias.reset();
    return project(x, projection, residual);
  }

  Tensor norm_and_turn(const AttentionMixer& mixer, const Tensor& qkv) const {
    const AttentionShape& shape = shard_.attention;
    if (!mixer.head_norms) return rope_table_.defined() ? ops_.rope(qkv, shape, rope_table_) : qkv;
    const Weight& queries = model_.weight(mixer.head_norms->queries);
    const Weight& keys = model_.weight(mixer.head_norms->keys);
    const float eps = model_.architecture().norm_eps;
    return rope_table_.defined()
               ? ops_.head_norm_and_rope(qkv, shape, queries, keys, eps, rope_table_)
               : ops_.head_norm(qkv, shape, queries, keys, eps);
  }

  Tensor add_mixed(const AttentionMixer& mixer, const Tensor& x, const Tensor& residual) const {
    const AttentionShape& shape = shard_.attention;
    const Tensor qkv = norm_and_turn(mixer, project(x, mixer.qkv));
    const Tensor store = cache_ != nullptr ? cache_->kv[mixer.kv_layer] : Tensor();
    const Tensor mixed = staged_ != nullptr ? staged_->attention(qkv, store)
                                            : ops_.attention(qkv, shape, batch_.attention, store);
    return project_out(mixed, mixer.out, residual);
  }

  Tensor add_mixed(const MlpMixer& mixer, const Tensor& x, const Tensor& residual) const {
    return project_out(ops_.activate(project(x, mixer.up), mixer.activation), mixer.down, residual);
  }

  Tensor add_mixed(const ExpertMixer& mixer, const Tensor& x, const Tensor& residual) const {
    const Routes routes =
        own_routes(route_tokens(ops_, project(x, mixer.router), shard_.experts.routing,
                                optional_weight(mixer.selection_bias).values,
                                trace_ != nullptr ? &(*trace_)[mixer.routed_layer] : nullptr));
    const Tensor rest = mixer.shared ? add_shared(*mixer.shared, x, residual) : residual;
    if (!mixer.latent) return add_experts(mixer, x, routes, rest);
    return project_out(add_experts(mixer, project(x, mixer.latent->in), routes, {}),
                       mixer.latent->out, rest);
  }

  // Where tensor ranks split the tokens, the rank that adds a token's routed experts depends on the
  // batch. So that its bits do not, the shared expert's terms are joined first, on the first rank.
  Tensor add_shared(const MlpMixer& mixer, const Tensor& x, const Tensor& residual) const {
    Tensor term = add_mixed(mixer, x, residual);
    if (place_.layout.tensor == place_.layout.expert_tensor) return term;
    // The others keep it in their graphs, for the sum's backward pass.
    return sum_over(model_.mesh().tensor, term).mul(place_.tensor_rank() == 0 ? 1 : 0);
  }

  // Tensor ranks that do not split the experts split the tokens.
  Routes own_routes(const Routes& all) const {
    const int64_t parts = place_.layout.tensor / place_.layout.expert_tensor;
    if (parts == 1) return all;
    const auto [first, rows] =
        Interval{0, batch_.rows()}.part(place_.tensor_rank() / place_.layout.expert_tensor, parts);
    const Tensor ids = at::full_like(all.ids, -1);
    ids.narrow(0, first, rows).copy_(all.ids.narrow(0, first, rows));
    return {ids, all.weights};
  }

  Tensor add_experts(const ExpertMixer& mixer, const Tensor& x, const Routes& routes,
                     const Tensor& residual) const {
    const ExpertWeights weights{shard_.experts.activation, model_.weight(mixer.up),
                                model_.weight(mixer.down), shard_.first_expert,
                                place_.layout.expert,      expert_adapter(mixer.up),
                                expert_adapter(mixer.down)};
    const ExpertTiles tiles = model_.tiles(weights.up.format, x.size(0));
    if (model_.dispatcher() == nullptr) return ops_.experts(x, routes, weights, tiles, residual);
    const auto run_experts = [&](const Tensor& rows, const Routes& held) {
      return ops_.experts(rows, held, weights, tiles, {});
    };
    const Tensor sums =
        model_.dispatcher()->run({x, routes, run_experts, weights.up.format, batch_.padded_rows});
    return residual.defined() ? sums.add(residual) : sums;
  }

  Tensor add_mixed(const MambaMixer& mixer, const Tensor& x, const Tensor& residual) const {
    const MambaShape& shape = shard_.mamba;
    const MambaWeights weights{model_.weight(mixer.taps), optional_weight(mixer.conv_bias),
                               model_.weight(mixer.dt_bias), model_.weight(mixer.a_log),
                               model_.weight(mixer.skip)};
    const Tensor store = cache_ != nullptr ? cache_->states[mixer.state_layer] : Tensor();
    const Tensor gated = staged_ != nullptr ? staged_->mamba(project(x, mixer.in), weights, store)
                                            : ops_.mamba(project(x, mixer.in), shape, weights,
                                                         batch_.recurrence, store);
    return project_out(norm(gated, mixer.norm, shape.groups), mixer.out, residual);
  }

  Weight optional_weight(std::optional<ParameterId> id) const {
    return id ? model_.weight(*id) : Weight{};
  }

  const Model& model_;
  const Backend& ops_;
  const Shard& shard_;
  const Place& place_;
  const Batch& batch_;
  const Cache* cache_;
  RoutingTrace* trace_;
  bool as_reference_;
  const DecodeBuffers* staged_;
  Tensor rope_table_;
};

// Backward reaches this only after all that the unit computed from `x`.
Tensor begin_unit(const Tensor& x, size_t unit, const PassSettings& settings) {
  if (!settings.on_unit_done) return x;
  return record(x.detach(), {x}, [unit, done = settings.on_unit_done](const Tensor& gradient) {
    done(unit);
    return std::vector{gradient};
  });
}

}  // namespace

Tensor forward(const Model& model, const Batch& batch, const PassSettings& settings) {
  const Architecture& architecture = model.architecture();
  const Place& place = model.mesh().place;
  if (settings.trace != nullptr) settings.trace->resize(architecture.routed_layers);
  const Pass pass(model, batch, settings);
  const auto upload = [&](const std::vector<int64_t>& ids) {
    return model.backend().upload(at::tensor(ids));
  };
  const DecodeBuffers* staged = settings.staged;
  Tensor x = place.is_first_stage()
                 ? scaled(embed(model, staged != nullptr ? staged->tokens() : upload(batch.tokens)),
                          architecture.embedding_scale)
                 : settings.residual;
  size_t unit = 0;
  const auto [first, count] = model.shard().blocks;
  for (const Block& block : std::span(architecture.blocks).subspan(first, count)) {
    x = begin_unit(x, ++unit, settings);
    const auto run = [pass, &block](const Tensor& input) { return pass.run(block, input); };
    x = settings.checkpointing ? checkpoint(run, x) : run(x);
  }
  if (!place.is_last_stage()) return x;
  if (staged == nullptr) x = take_rows(begin_unit(x, ++unit, settings), upload(batch.head_rows));
  return scaled(pass.norm(x, architecture.final_norm), architecture.logit_scale);
}

}  // namespace samestep
