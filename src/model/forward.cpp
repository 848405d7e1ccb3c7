#include "model/forward.h"

#include <bit>

#include "model/pass.h"
#include "model/vocabulary.h"
#include "ops/autograd.h"

namespace samestep {
namespace {

Tensor run_block(const Pass& pass, const Block& block, const Tensor& x, const Tensor& cache) {
  const Architecture& model = pass.model().architecture();
  const Branch branch =
      block.norm ? pass.ops().branch(x, pass.weight(*block.norm), model.norm_eps) : Branch{x, x};
  // A card that runs the portable norm must still send what the others expect.
  const Tensor input = pass.batch().splits_residual
                           ? pass.all_rows(branch.normalised.to(pass.ops().activation_type()))
                           : branch.normalised;
  if (model.branch_scale == 1 && !block.output_norm)
    return block.layer->forward(pass, input, branch.residual, cache);
  const Tensor y = block.layer->forward(pass, input, {}, cache);
  return branch.residual.add(
      scaled(block.output_norm ? pass.norm(y, *block.output_norm) : y, model.branch_scale));
}

// Backward gets here after everything that the unit computed from `x`, and before the unit before.
// The embedding's backward pass reads no weight.
Tensor begin_unit(const Model& model, const Tensor& x, size_t unit, const PassSettings& settings) {
  const bool is_last = unit + 1 == model.shard().units.size();
  model.use_unit(unit, is_last ? std::nullopt : std::optional(unit + 1));
  if (!settings.on_unit_done) return x;
  return record(x.detach(), {x}, [&model, unit, done = settings.on_unit_done](const Tensor& dy) {
    done(unit);
    if (unit > 1) model.use_unit(unit - 1, unit > 2 ? std::optional(unit - 2) : std::nullopt);
    return std::vector{dy};
  });
}

Cost adapters_cost(const Architecture& model, const Shard& shard, size_t unit, const OpCosts& ops) {
  Cost cost;
  for (const ParameterId id : shard.units[unit]) {
    const Parameter& parameter = model.table.parameters[id];
    if (parameter.adapters.empty()) continue;
    const int64_t rank = model.table.parameters[parameter.adapters[0].b].columns;
    cost = cost.then(ops.adapters(rank * std::ssize(parameter.adapters),
                                  parameter.stack > 0 ? model.experts.routing.top_k : 0));
  }
  return cost;
}

// For each value of the residual stream. A sum has terms to send and to receive, and a product
// keeps the rows that were gathered or traded for it.
Cost exchange_cost(const Layer& layer, const CostQuery& query) {
  const Layout& layout = query.place.layout;
  const double terms = layout.tensor == 1 ? 0 : layout.tensor == 2 ? 4 : 3;
  const double copies =
      terms + std::bit_width(static_cast<uint64_t>(layout.segments_per_rank() - 1));
  Cost cost{residual_share(layout) < 1 ? query.ops.product_input() : 0, copies, copies};
  const auto [keys_and_values, state_values] = layer.cache_entry(query.place);
  if (layout.context == 1 || (!keys_and_values && state_values == 0)) return cost;
  return cost.then(Cost{1, 6, 6}.times(query.ops.product_input() / layout.tensor));
}

}  // namespace

Tensor forward(const Model& model, const Batch& batch, const PassSettings& settings) {
  const Architecture& architecture = model.architecture();
  const Place& place = model.mesh().place;
  if (settings.trace != nullptr) settings.trace->resize(architecture.routed_layers());
  const Pass pass(model, batch, settings.trace, settings.as_reference);

  model.use_unit(0, 1);
  Tensor x = place.is_first_stage()
                 ? scaled(pass.sum(embed(model, batch.tokens)), architecture.embedding_scale)
                 : settings.residual;
  size_t unit = 0;
  const Interval blocks = model.shard().blocks;
  for (int64_t index = blocks.begin; index < blocks.end(); ++index) {
    const Tensor cache = settings.cache != nullptr ? (*settings.cache)[index] : Tensor();
    const auto run = [pass, &block = architecture.blocks[index], cache](const Tensor& input) {
      return run_block(pass, block, input, cache);
    };
    x = begin_unit(model, x, ++unit, settings);
    x = settings.checkpointing ? checkpoint(run, x) : run(x);
  }
  x = begin_unit(model, x, ++unit, settings);
  if (!place.is_last_stage()) return x;
  if (batch.head_rows.defined()) x = take_rows(pass.all_rows(x), batch.head_rows);
  return scaled(pass.norm(x, architecture.final_norm), architecture.logit_scale);
}

Cost block_cost(const Architecture& model, const Shard& shard, size_t unit,
                const CostQuery& query) {
  const Block& block = model.blocks[shard.blocks.begin + unit - 1];
  const Layer& layer = *block.layer;
  const double stream = query.rows * model.hidden();
  const Cost before = block.norm ? query.ops.rms_norm() : Cost{query.ops.product_input()};
  const Cost after = block.output_norm ? Cost{1, 1, 1} : Cost();
  return (before + after + Cost{0, 1, 2}).times(stream * residual_share(query.place.layout)) +
         layer.cost(query).then(exchange_cost(layer, query).times(stream)) +
         adapters_cost(model, shard, unit, query.ops).times(query.rows);
}

}  // namespace samestep
