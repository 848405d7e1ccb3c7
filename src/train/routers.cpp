#include "train/routers.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

namespace samestep {
namespace {

bool counts(const SampleRef& ref) { return ref.sample->counts_in_loss(); }

// As moe/balance.h defines it.
Tensor members_of(const MicroBatch& samples, const Batch& batch) {
  Tensor members = at::zeros({std::ranges::count_if(samples, counts), batch.rows()}, at::kFloat);
  float* next = members.data_ptr<float>();
  auto sample = samples.begin();
  for (const Lineage& lineage : batch.recurrence) {
    int64_t row = lineage.row + lineage.trunk_rows;
    for (const int64_t rows : lineage.branch_rows) {
      if (counts(*sample++)) {
        std::fill_n(next + lineage.row, lineage.trunk_rows, 1.0F);
        std::fill_n(next + row, rows, 1.0F);
        next += batch.rows();
      }
      row += rows;
    }
  }
  return members;
}

}  // namespace

RoutingTrace new_trace(const Model& model, const MicroBatch& samples,
                       const ScoringOptions& options) {
  const auto recorded = [](const SampleRef& ref) { return !ref.group->prompt_routes.empty(); };
  if (!options.replay_routes || std::ranges::none_of(samples, recorded)) return {};
  const int64_t layers = model.architecture().routed_layers;
  const int64_t top_k = model.architecture().experts.routing.top_k;
  return replay_routes(recorded_routes(samples, layers * top_k), layers, top_k);
}

RouterLedger::RouterLedger(const Model& model, std::span<const SampleRef> samples,
                           const TrainerConfig& config, const Heartbeat& heartbeat) {
  if (model.architecture().routed_layers == 0 || !config.balance.has_loss()) return;
  std::vector<SampleRef> counted;
  std::ranges::copy_if(samples, std::back_inserter(counted), counts);
  loss_.emplace(model.backend(), model.architecture().experts.routing,
                config.balance.moe_router_load_balancing_type, std::ssize(counted));
  totals_.balance_loss = 0;
  // The optimizer divides the whole gradient by the policy loss's denominator.
  int64_t denominator = 0;
  for (const SampleRef& ref : counted) {
    denominator += config.loss.token_level_loss ? ref.sample->policy_tokens() : 1;
  }
  weight_ = *config.balance.moe_aux_loss_coeff * static_cast<double>(denominator);
  if (!loss_->needs_counts()) return;
  for (const MicroBatch& part : pack_micro_batches(counted, config.logprob_mb_tokens)) {
    heartbeat(0, std::ssize(samples));
    const Batch batch = lay_out(part).batch;
    RoutingTrace trace = new_trace(model, part, config.scoring);
    model.trace_routing(batch, trace);
    loss_->count(trace, members_of(part, batch));
  }
}

void RouterLedger::enter(RoutingTrace& trace, const MicroBatch& samples, const Batch& batch) {
  if (trace.empty() || std::ranges::none_of(samples, counts)) return;
  const Tensor members = members_of(samples, batch);
  totals_.load.add(trace, members);
  if (loss_) *totals_.balance_loss += loss_->differentiate(trace, members, weight_);
}

}  // namespace samestep
