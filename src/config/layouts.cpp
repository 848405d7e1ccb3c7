#include "config/layouts.h"

#include <algorithm>
#include <bit>

#include "model/layout_rules.h"
#include "model/shard.h"

namespace samestep {
namespace {

using Obstacle = std::optional<std::string>;

// Whether each of `ranks` parts of the inputs is made of whole segments.
bool segments_nest(const Band& inputs, int64_t ranks, int64_t segments) {
  for (int64_t rank = 0; rank < ranks; ++rank) {
    if (inputs.part(rank, ranks).begin != inputs.part(rank * segments / ranks, segments).begin)
      return false;
  }
  return true;
}

Obstacle share_segments(const Architecture& model, ParallelConfig& parallel) {
  const auto [fewer, more] = std::minmax({parallel.trainer.tensor, parallel.sampler.tensor});
  if (fewer == more) return {};
  if (more % fewer != 0 || !std::has_single_bit(static_cast<uint64_t>(fewer)))
    return "the smaller tensor size is not a power of two that divides the larger";
  for (const Parameter& parameter : model.table.parameters) {
    const Sharding& sharding = parameter.sharding;
    if (sharding.columns && sharding.experts == 0 && !segments_nest(*sharding.columns, fewer, more))
      return concat("the two tensor sizes cut ", parameter.parts[0].name, " into uneven shards");
  }
  parallel.trainer.segments = parallel.sampler.segments = more;
  return {};
}

// An expert's bits depend on how its width is split. Ranks that split every expert by width, as
// they do by default, can hold whole experts instead, in the same memory.
Obstacle split_experts_alike(const Architecture& model, ParallelConfig& parallel) {
  const std::array layouts{&parallel.trainer, &parallel.sampler};
  if (model.routed.empty() || layouts[0]->expert_tensor == layouts[1]->expert_tensor) return {};
  int64_t width_ranks = 1;
  for (const Layout* layout : layouts) {
    if (layout->expert > 1) width_ranks = layout->expert_tensor;
  }
  const auto can_follow = [&](const Layout* layout) {
    return layout->expert_tensor == width_ranks ||
           (layout->expert == 1 && layout->expert_tensor % width_ranks == 0 &&
            model.experts.experts % (layout->expert_tensor / width_ranks) == 0);
  };
  if (!std::ranges::all_of(layouts, can_follow))
    return "they split each expert's width over different numbers of ranks";
  for (Layout* layout : layouts) {
    if (layout->expert_tensor == width_ranks) continue;
    layout->expert = layout->expert_tensor / width_ranks;
    layout->ranks_per_domain = layout->expert_tensor <= layout->domain_ranks ? layout->expert : 1;
    layout->expert_tensor = width_ranks;
  }
  return {};
}

bool has_sharers(const Architecture& model, const Place& place) {
  return std::ranges::any_of(model.table.parameters, [&](const Parameter& each) {
    return sharers_of(each, place).size > 1;
  });
}

}  // namespace

ParallelConfig settle_layouts(const Architecture& model, const RunConfig& config, int64_t ranks,
                              const Notify& notify) {
  ParallelConfig asked = config.parallel;
  const Place trainer{asked.trainer, asked.trainers(ranks).size};
  check_layout(model, trainer, "policy");
  asked.trainer.shard_weights = asked.trainer.shard_weights && has_sharers(model, trainer);
  if (!config.has_sampler()) return asked;
  check_layout(model, {asked.sampler, asked.samplers(ranks).size}, "policy.generation");
  if (config.generation.quantisation.format) return asked;  // It differs in any case.

  ParallelConfig exact = asked;
  Obstacle obstacle = share_segments(model, exact);
  if (!obstacle) obstacle = split_experts_alike(model, exact);
  if (obstacle) {
    notify(concat("The sampler and the trainer will agree only to rounding, because ", *obstacle));
    return asked;
  }
  if (exact.trainer.expert != asked.trainer.expert ||
      exact.sampler.expert != asked.sampler.expert) {
    notify(
        concat("So that sampler and trainer agree to the bit, tensor ranks hold whole experts: the "
               "expert size is ",
               exact.trainer.expert, ", and the sampler's ", exact.sampler.expert));
  }
  return exact;
}

}  // namespace samestep
