#include "commands/plan/activations.h"

#include <algorithm>
#include <cmath>

#include "model/forward.h"
#include "model/vocabulary.h"
#include "rollout/decoder.h"
#include "train/pipeline.h"

namespace samestep {
namespace {

OpCosts op_costs(const Job& job) { return {job.on_cpu(), job.config.precision}; }

int64_t as_bytes(double floats) { return std::llround(floats * sizeof(float)); }

PassSize own_part(const RankState& rank, const PassSize& size) {
  const int64_t rows = ceil_div(size.rows, rank.place.layout.context);
  return {rows, std::min(rows, size.head_rows), size.count};
}

std::vector<Cost> own_costs(const Job& job, const RankState& rank, const PassSize& size,
                            Spread spread) {
  const CostQuery query{op_costs(job),
                        rank.place,
                        static_cast<double>(size.rows),
                        job.config.parallel.dispatch,
                        spread,
                        job.trainer_config().balance.has_loss()};
  std::vector<Cost> costs;
  for (int64_t unit = 1; unit <= rank.shard.blocks.size; ++unit)
    costs.push_back(block_cost(*job.model, rank.shard, unit, query));
  return costs;
}

int64_t logit_bytes(const Job& job, const RankState& rank, int64_t rows, bool in_backward) {
  const std::unique_ptr<Objective> objective = job.config.objective();
  const bool has_top = objective->teacher_top_k() > 0 || objective->reads_entropy();
  return as_bytes(logits_cost(op_costs(job), *job.model, rank.place.layout, in_backward, has_top) *
                  rows * rank.shard.vocab.size);
}

void keep_larger(Working& most, const Working& other) {
  if (other.total() > most.total()) most = other;
}

}  // namespace

std::vector<Cost> block_costs(const Job& job, const RankState& rank, int64_t rows, Spread spread) {
  return own_costs(job, rank, own_part(rank, {rows}), spread);
}

Working forward_pass(const Job& job, const RankState& rank, const PassSize& whole,
                     int64_t logit_rows, Spread spread) {
  const PassSize size = own_part(rank, whole);
  Working most;
  for (const Cost& cost : own_costs(job, rank, size, spread))
    keep_larger(most, {as_bytes(cost.kept + cost.forward)});
  if (rank.place.is_last_stage()) {
    keep_larger(most, {as_bytes(size.head_rows * job.model->hidden()),
                       logit_bytes(job, rank, std::min(logit_rows, size.head_rows), false)});
  }
  most.messages = gather_unit_bytes(job, rank);
  return most;
}

int64_t decode_graph_bytes(const Job& job, const RankState& rank) {
  if (rank.place.layout.sends_tokens() && !job.config.parallel.dispatch.has_fixed_messages())
    return 0;
  const DecodeLimits limits = decode_limits(*job.model, rank.place, job.config.generation.limits);
  return as_bytes(op_costs(job).decode_graphs(limits));
}

Working training_pass(const Job& job, const RankState& rank, const PassSize& whole, Spread spread) {
  const ScoringOptions& options = job.trainer_config().scoring;
  const PassSize size = own_part(rank, whole);
  const double residual = size.rows * job.model->hidden() * residual_share(rank.place.layout);
  Working most{as_bytes(residual)};
  double kept = 0;
  for (const Cost& cost : own_costs(job, rank, size, spread)) {
    keep_larger(most, {as_bytes(kept + cost.kept + std::max(cost.forward, cost.backward))});
    kept += options.activation_checkpointing ? residual + cost.traced : cost.kept;
  }
  if (rank.place.is_last_stage()) {
    // The head's rows, their norm and its gradient.
    keep_larger(most, {as_bytes(kept + 3.0 * size.head_rows * job.model->hidden()),
                       logit_bytes(job, rank, std::min(options.chunk_size, size.head_rows), true)});
  }
  most.messages = reduce_unit_bytes(job, rank) + gather_unit_bytes(job, rank);
  const int64_t later_stages = rank.place.layout.pipeline - 1 - rank.place.stage();
  most.activations +=
      as_bytes(kept) * std::min(batches_awaiting_backward(later_stages), size.count - 1);
  return most;
}

}  // namespace samestep
