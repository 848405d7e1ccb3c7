#include "moe/dispatch_costs.h"

#include <cmath>

namespace samestep {
namespace {

constexpr double kFloatBytes = sizeof(float);

// Of held experts, among the choices of so many tokens.
double held_choices(const ExpertLayerLoad& load, double tokens) {
  const int64_t top_k = load.whole.routing.top_k;
  return load.spread == Spread::kEven ? tokens * top_k / load.layout.expert
                                      : tokens * std::min(top_k, load.held.experts);
}

// A row arrives for each choice, and one returns for each that was sent.
Cost all_to_all_cost(const OpCosts& ops, const ExpertLayerLoad& load) {
  const double sent = load.own_rows() * load.whole.routing.top_k;
  const double choices = held_choices(load, load.own_rows() * load.layout.expert);
  const Cost messages{ops.product_input() * choices + sent,
                      (1 + 2 * ops.rounded_copy()) * choices + Cost::kHalf * (choices + sent),
                      2 * choices - sent};
  return ops.experts(load.held, choices) + messages.times(load.whole.hidden);
}

// Every token arrives and is kept. Two chunks are in flight, each with sums that leave and arrive.
Cost hybrid_cost(const OpCosts& ops, const DispatchConfig& config, const ExpertLayerLoad& load) {
  const int64_t ranks = load.layout.expert;
  const double all = load.own_rows() * ranks;
  const double chunks = std::ceil(load.own_rows() / config.chunk_tokens_among(ranks));
  const double chunk = all / std::max(chunks, 1.0);
  Cost experts = ops.some_experts(load.held, chunk, held_choices(load, chunk));
  experts.kept *= chunks;
  const double in_flight = (chunks > 1 ? 2 : 1) * (2 + Cost::kHalf) * chunk;
  const double choices = all * load.whole.routing.top_k;
  return experts + Cost{ops.product_input() * all, in_flight, 3 * chunk}.times(load.whole.hidden) +
         Cost{1 + Cost::kIndex, 2, 4}.times(choices);
}

}  // namespace

Cost experts_cost(const OpCosts& ops, const DispatchConfig& config, const ExpertLayerLoad& load) {
  if (load.layout.expert == 1)
    return ops.experts(load.held, load.own_rows() * load.whole.routing.top_k);
  if (!load.layout.sends_tokens())
    return ops.some_experts(load.held, load.rows, held_choices(load, load.rows));
  return config.kind == DispatcherKind::kAllToAll ? all_to_all_cost(ops, load)
                                                  : hybrid_cost(ops, config, load);
}

Messages dispatch_messages(const DispatchConfig& config, const ExpertShape& shape,
                           const Layout& layout, double rows, double value_bytes) {
  if (!layout.sends_tokens()) return {};
  const double tokens = rows / layout.token_parts();
  const double near = layout.ranks_per_domain;
  const double domains = layout.expert / near;
  const double top_k = shape.routing.top_k;
  if (config.kind == DispatcherKind::kAllToAll) {
    const double to_each = tokens * top_k / layout.expert * shape.hidden * 2 * value_bytes;
    return {(near - 1) * to_each, (layout.expert - near) * to_each, 3};
  }
  const double there_and_back = tokens * shape.hidden * (value_bytes + kFloatBytes);
  const double map = tokens * 2 * top_k * kFloatBytes;
  const double hops = (near > 1 ? 1 : 0) + (domains > 1 ? 1 : 0);
  return {(near - 1) * (domains * there_and_back + map),
          (domains - 1) * (there_and_back + near * map),
          1 + 2 * hops * std::ceil(tokens / config.chunk_tokens_among(layout.expert))};
}

}  // namespace samestep
