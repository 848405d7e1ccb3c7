#include "model/layers/moe.h"

#include <ATen/ops/constant_pad_nd.h>

#include <cmath>

#include "model/pass.h"
#include "ops/autograd.h"
#include "ops/portable/weights.h"

namespace samestep {
namespace {

class MoeLayer final : public Layer {
 public:
  MoeLayer(Architecture& model, const std::string& prefix, const MoeOptions& options)
      : shape_(model.experts), index_(model.routed_layers()) {
    ParameterTable& table = model.table;
    add_router(table, prefix, options, model.hidden());
    if (options.scales) add_scales(model, prefix, *options.scales);
    add_experts(table, prefix, options.stacked);
    if (options.shared) shared_ = add_mlp(model, prefix + options.shared_name, *options.shared);
    if (options.latent) {
      latent_in_ = table.add_projection(prefix, {{"fc1_latent_proj", shape_.hidden}},
                                        model.hidden(), options.latent_bias);
      latent_out_ = table.add_projection(prefix, {{"fc2_latent_proj", model.hidden()}},
                                         shape_.hidden, options.latent_bias);
    }
    model.routed.push_back({up_, selection_bias_});
  }

  Tensor forward(const Pass& pass, const Tensor& input, const Tensor& residual,
                 const Tensor& /*cache*/) const override {
    const Routes routes = scales_ ? route_with_scales(pass, input, *scales_)
                                  : route(pass, pass.logits(input, router_));
    const Tensor x = scales_ ? pass.norm(input, scales_->experts_norm) : input;
    const Tensor rest = shared_ ? shared_->forward(pass, x, residual, {}) : residual;
    if (!latent_in_) return run_experts(pass, x, routes, rest);
    return pass.project_out(run_experts(pass, pass.project(x, *latent_in_), routes, {}),
                            *latent_out_, rest);
  }

  void check_layout(const LayoutCheck& check) const override {
    const Layout& layout = check.layout;
    if (shared_) shared_->check_layout(check);
    if (shape_.experts % layout.expert != 0)
      check.refuse("expert", layout.expert, "must divide the model's ", shape_.experts, " experts");
    if (layout.expert_tensor > shape_.width) {
      check.refuse("expert_tensor", layout.expert_tensor, "an expert is only ", shape_.width,
                   " wide");
    }
  }

  Cost cost(const CostQuery& query) const override {
    Cost cost = OpCosts::route(shape_, query.has_balance_loss).times(query.rows);
    if (shared_) cost = cost.then(shared_->cost(query));
    if (latent_in_) cost.kept += 2 * query.ops.product_input() * query.rows * shape_.hidden;
    const ExpertLayerLoad load{shape_, held_experts(shape_, query.place), query.place.layout,
                               query.rows, query.spread};
    return cost.then(experts_cost(query.ops, query.dispatch, load));
  }

 private:
  struct Scales {
    ParameterId of_input;
    ParameterId of_experts;
    ParameterId experts_norm;
  };

  void add_scales(Architecture& model, const std::string& prefix, const RouterScales& names) {
    scales_ = {model.add_norm(prefix + names.of_input, shape_.hidden),
               model.table.add({{prefix + names.of_experts, shape_.experts}}),
               model.add_norm(prefix + names.experts_norm, shape_.hidden)};
    for (const ParameterId id : {scales_->of_input, scales_->of_experts})
      model.table.parameters[id].role = Role::kRouter;
  }

  void add_router(ParameterTable& table, const std::string& prefix, const MoeOptions& options,
                  int64_t inputs) {
    router_.weight = table.add({{prefix + options.router, shape_.experts}}, inputs);
    table.parameters.back().role = Role::kRouter;
    table.parameters.back().unrounded = options.selection_bias.has_value();
    if (options.router_bias) {
      router_.bias = table.add({{prefix + *options.router_bias, shape_.experts}});
      table.parameters.back().role = Role::kRouter;
    }
    if (!options.selection_bias) return;
    selection_bias_ = table.add({{prefix + *options.selection_bias, shape_.experts}});
    table.parameters.back().role = Role::kSelectionBias;
    table.parameters.back().unrounded = true;
  }

  void add_experts(ParameterTable& table, const std::string& prefix,
                   const std::optional<StackedExperts>& stacked) {
    const auto [experts, hidden, width, routing, activation] = shape_;
    const int64_t matrices = experts * first_projections(activation);
    std::vector<StoredTensor> up;
    std::vector<StoredTensor> down;
    if (stacked) {
      const bool turned = stacked->is_transposed;
      up = {{prefix + stacked->up, matrices * width, experts, turned, turned}};
      down = {{prefix + stacked->down, experts * hidden, experts, false, turned}};
    } else {
      for (int64_t expert = 0; expert < experts; ++expert) {
        const std::string own = concat(prefix, "experts.", expert, ".");
        for (const StoredTensor& module : up_modules(activation, width))
          up.push_back({own + module.name + ".weight", width});
        down.push_back({own + "down_proj.weight", hidden});
      }
    }
    up_ = table.add(up, hidden, {.rows = {Band{width}}, .experts = experts});
    table.parameters[up_].stack = matrices;
    table.parameters[up_].lora_module = prefix + stacked_names(activation).up;
    down_ = table.add(down, width, {.columns = Band{width}, .experts = experts});
    table.parameters[down_].stack = experts;
    table.parameters[down_].lora_module = prefix + stacked_names(activation).down;
    if (!stacked || !stacked->has_biases) return;
    up_bias_ = add_bias(table, up_);
    down_bias_ = add_bias(table, down_);
  }

  static ParameterId add_bias(ParameterTable& table, ParameterId of) {
    Parameter bias{table.parameters[of].parts, 0, table.parameters[of].sharding,
                   table.parameters[of].stack};
    bias.parts[0].name += "_bias";
    bias.parts[0].is_transposed = false;
    bias.sharding.columns.reset();
    table.parameters.push_back(std::move(bias));
    return table.parameters.size() - 1;
  }

  Routes route(const Pass& pass, const Tensor& logits) const {
    LayerRouting* trace = pass.trace() != nullptr ? &(*pass.trace())[index_] : nullptr;
    return route_tokens(pass.ops(), logits, shape_.routing,
                        pass.weight_or_empty(selection_bias_).values, trace);
  }

  Routes route_with_scales(const Pass& pass, const Tensor& x, const Scales& scales) const {
    const Tensor logits = pass.logits(pass.norm(x, scales.of_input), router_);
    const auto [ids, weights] =
        route(pass, scaled(logits, 1 / std::sqrt(static_cast<float>(shape_.hidden))));
    const Tensor chosen = take_rows(portable::read(pass.weight(scales.of_experts)), ids.flatten());
    return {ids, weights.mul(chosen.view_as(weights))};
  }

  // The routed experts' sum, in the residual's rows, plus the residual if it is defined.
  Tensor run_experts(const Pass& pass, const Tensor& x, const Routes& routes,
                     const Tensor& residual) const {
    const Layout& layout = pass.place().layout;
    if (layout.tensor == 1 && layout.expert == 1) return run_held(pass, x, routes, residual);
    const Tensor sums = layout.token_parts() == 1 ? pass.sum(run_rows(pass, x, routes))
                                                  : run_own_tokens(pass, x, routes);
    return residual.defined() ? sums.add(residual) : sums;
  }

  // A token's terms then come from one part of the tensor ranks, and the others add zeros.
  Tensor run_own_tokens(const Pass& pass, const Tensor& x, const Routes& routes) const {
    const Layout& layout = pass.place().layout;
    const Interval own = Interval{0, x.size(0)}.block(
        pass.place().tensor_rank() / layout.expert_tensor, layout.token_parts());
    const auto part = [&](const Tensor& all) { return all.narrow(0, own.begin, own.size); };
    const Tensor sums = run_rows(pass, part(x), {part(routes.ids), part(routes.weights)});
    if (layout.expert_tensor == 1) return pass.join(sums);
    return pass.sum(at::constant_pad_nd(sums, {0, 0, own.begin, x.size(0) - own.end()}));
  }

  Tensor run_rows(const Pass& pass, const Tensor& x, const Routes& routes) const {
    Dispatcher* dispatcher = pass.model().dispatcher();
    if (dispatcher == nullptr) return run_held(pass, x, routes, {});
    const auto run = [&](const Tensor& rows, const Routes& held) {
      return run_held(pass, rows, held, {});
    };
    return dispatcher->run({x, routes, run, pass.weight(up_).format,
                            ceil_div(pass.batch().padded_rows, pass.place().layout.token_parts())});
  }

  Tensor run_held(const Pass& pass, const Tensor& x, const Routes& routes,
                  const Tensor& residual) const {
    const Place& place = pass.place();
    const ExpertWeights weights{
        shape_.activation, pass.weight(up_), pass.weight(down_),
        expert_ids(shape_.experts, place).begin, place.layout.expert, pass.only_adapter(up_),
        pass.only_adapter(down_), pass.weight_or_empty(up_bias_),
        // Ranks that split an expert each have a term of its output, and only one may add the bias.
        place.expert_tensor_rank() == 0 ? pass.weight_or_empty(down_bias_) : Weight{}};
    const ExpertTiles tiles = pass.model().tiles(weights.up.format, pass.batch().rows);
    return pass.ops().experts(x, routes, weights, tiles, residual);
  }

  ExpertShape shape_;
  int64_t index_;  // Among the routed layers.
  Projection router_;
  std::optional<ParameterId> selection_bias_;
  ParameterId up_ = 0;  // As in ExpertWeights.
  ParameterId down_ = 0;
  std::optional<ParameterId> up_bias_;
  std::optional<ParameterId> down_bias_;
  std::optional<Scales> scales_;
  LayerPtr shared_;
  std::optional<Projection> latent_in_;
  std::optional<Projection> latent_out_;
};

}  // namespace

StackedExperts stacked_names(Activation activation) {
  return {first_projections(activation) == 2 ? "experts.gate_up_proj" : "experts.up_proj",
          "experts.down_proj"};
}

LayerPtr add_moe(Architecture& model, const std::string& prefix, const MoeOptions& options) {
  return std::make_shared<MoeLayer>(model, prefix, options);
}

}  // namespace samestep
