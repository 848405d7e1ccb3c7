#include "model/forward.h"

#include <ATen/ops/cat.h>

#include <bit>

#include "model/pass.h"
#include "model/vocabulary.h"
#include "ops/autograd.h"

namespace samestep {
namespace {

Tensor add_branch(const Pass& pass, const Block& block, const Tensor& x, const Tensor& cache) {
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

Tensor run_block(const Pass& pass, const Block& block, const Tensor& x, const Tensor& cache) {
  const Tensor sum = add_branch(pass, block, x, cache);
  return block.scale ? sum.mul(pass.weight(*block.scale).values) : sum;
}

// What is carried is an input too, since the block may read it.
Tensor run_checkpointed(const Pass& pass, const Block& block, const Tensor& x) {
  std::vector inputs{x};
  for (const Tensor& carried : pass.carried())
    inputs.push_back(carried.defined() ? carried : x.new_empty({0}));
  const auto run = [bare = pass.carrying({}), &block](const std::vector<Tensor>& leaves) {
    return run_block(bare.carrying({leaves.begin() + 1, leaves.end()}), block, leaves[0], {});
  };
  return checkpoint(run, inputs);
}

Tensor embed_tokens(const Pass& pass) {
  const Architecture& model = pass.model().architecture();
  const Tensor x = scaled(pass.sum(embed(pass.model(), model.embedding, pass.batch().tokens)),
                          model.embedding_scale);
  return model.prologue ? run_block(pass, *model.prologue, x, {}) : x;
}

int64_t carried_width(const Band& columns, const Place& place) {
  return columns.part(place.tensor_rank(), place.layout.tensor).size;
}

// Every boundary has the same message: the residual stream, and then all that is carried.
Tensor message_to_next_stage(const Pass& pass, const Tensor& x) {
  std::vector parts{x.flatten()};
  for (size_t i = 0; const Band& columns : pass.model().architecture().carried) {
    const Tensor& own = pass.carried()[i++];
    const int64_t values = pass.batch().rows * carried_width(columns, pass.place());
    parts.push_back(own.defined() ? own.to(at::kFloat).flatten() : x.new_zeros({values}));
  }
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

// Returns the residual stream.
Tensor open_message(const Pass& pass, const Tensor& message) {
  const Architecture& model = pass.model().architecture();
  const int64_t rows = pass.batch().rows;
  Counts sizes{message.numel()};
  for (const Band& columns : model.carried) {
    sizes.push_back(rows * carried_width(columns, pass.place()));
    sizes[0] -= sizes.back();
  }
  const std::vector<Tensor> parts = message.split_with_sizes(sizes);
  for (size_t i = 0; i < model.carried.size(); ++i)
    pass.carried()[i] = parts[i + 1].view({rows, carried_width(model.carried[i], pass.place())});
  return parts[0].view({-1, model.hidden()});
}

// Backward gets here after everything that the unit computed from `x`, and before the unit before.
// The embedding's backward pass reads no weight, but a prologue's may.
Tensor begin_unit(const Model& model, const Tensor& x, size_t unit, const PassSettings& settings) {
  const bool is_last = unit + 1 == model.shard().units.size();
  model.use_unit(unit, is_last ? std::nullopt : std::optional(unit + 1));
  if (!settings.on_unit_done) return x;
  return record(x.detach(), {x}, [&model, unit, done = settings.on_unit_done](const Tensor& dy) {
    done(unit);
    const size_t first = model.architecture().prologue ? 0 : 1;
    if (unit > first)
      model.use_unit(unit - 1, unit > first + 1 ? std::optional(unit - 2) : std::nullopt);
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
  Tensor x = place.is_first_stage() ? embed_tokens(pass) : open_message(pass, settings.message);
  size_t unit = 0;
  const Interval blocks = model.shard().blocks;
  for (int64_t index = blocks.begin; index < blocks.end(); ++index) {
    const Block& block = architecture.blocks[index];
    const Tensor cache =
        settings.cache != nullptr ? (*settings.cache)[block.cache_owner.value_or(index)] : Tensor();
    x = begin_unit(model, x, ++unit, settings);
    x = settings.checkpointing && !block.layer->carries() ? run_checkpointed(pass, block, x)
                                                          : run_block(pass, block, x, cache);
  }
  x = begin_unit(model, x, ++unit, settings);
  if (!place.is_last_stage()) return message_to_next_stage(pass, x);
  if (batch.head_rows.defined()) x = take_rows(pass.all_rows(x), batch.head_rows);
  return scaled(pass.norm(x, architecture.final_norm), architecture.logit_scale);
}

int64_t message_values(const Architecture& model, const Place& place, int64_t rows) {
  int64_t values = residual_rows(place, rows) * model.hidden();
  for (const Band& columns : model.carried)
    values += context_rows(place, rows).size * carried_width(columns, place);
  return values;
}

Cost block_cost(const Architecture& model, const Shard& shard, size_t unit,
                const CostQuery& query) {
  const Block& block = model.blocks[shard.blocks.begin + unit - 1];
  const Layer& layer = *block.layer;
  const double stream = query.rows * model.hidden();
  const Cost before = block.norm ? query.ops.rms_norm() : Cost{query.ops.product_input()};
  const Cost after = block.output_norm ? Cost{1, 1, 1} : Cost();
  const bool has_prologue = model.prologue && shard.blocks.begin + unit == 1;
  return (before + after + Cost{0, 1, 2}).times(stream * residual_share(query.place.layout)) +
         layer.cost(query).then(exchange_cost(layer, query).times(stream)) +
         adapters_cost(model, shard, unit, query.ops).times(query.rows) +
         (has_prologue ? model.prologue->layer->cost(query) : Cost());
}

}  // namespace samestep
