#include "train/routers.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

namespace samestep {
namespace {

bool counts(const SampleRef& ref) { return ref.sample->counts_in_loss(); }

}  // namespace

Tensor members_of(const MicroBatch& samples, const BatchLayout& batch) {
  Tensor members = at::zeros({std::ranges::count_if(samples, counts), batch.rows()}, at::kFloat);
  float* next = members.data_ptr<float>();
  auto sample = samples.begin();
  for (const SequenceTree& tree : batch.recurrence) {
    int64_t row = tree.row + tree.trunk_rows;
    for (const int64_t rows : tree.branch_rows) {
      if (counts(*sample++)) {
        std::fill_n(next + tree.row, tree.trunk_rows, 1.0F);
        std::fill_n(next + row, rows, 1.0F);
        next += batch.rows();
      }
      row += rows;
    }
  }
  return members;
}

RoutingTrace new_trace(const Model& model, const MicroBatch& samples,
                       const ScoringOptions& options) {
  const auto recorded = [](const SampleRef& ref) { return !ref.group->prompt_routes.empty(); };
  if (!options.replay_routes || std::ranges::none_of(samples, recorded)) return {};
  const int64_t layers = model.architecture().routed_layers();
  const int64_t top_k = model.architecture().experts.routing.top_k;
  return replay_routes(model.backend(), recorded_routes(samples, layers * top_k), layers, top_k);
}

}  // namespace samestep
