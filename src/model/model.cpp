#include "model/model.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "model/forward.h"
#include "model/parameter_files.h"
#include "ops/tuning/look_up.h"

namespace samestep {

Model::Model(std::shared_ptr<const Architecture> architecture,
             std::shared_ptr<const Backend> backend)
    : architecture_(std::move(architecture)),
      backend_(std::move(backend)),
      weights_(architecture_->table.parameters.size()) {}

void Model::load(const std::filesystem::path& folder, EightBit eight_bit) {
  const ParameterReader reader(architecture_->table, folder, kModelStem);
  ++version_;
  for (ParameterId id = 0; id < weights_.size(); ++id) {
    if (eight_bit == EightBit::kKeep && reader.is_quantised(id)) {
      backend_->pack(reader.read_quantised(id), weights_[id]);
    } else {
      set(id, reader.read(id));
    }
  }
}

void Model::refit(const std::function<Tensor(ParameterId)>& master_of) {
  ++version_;
  for (ParameterId id = 0; id < weights_.size(); ++id) set(id, master_of(id));
}

void Model::set(ParameterId id, const Tensor& master) {
  const Parameter& parameter = architecture_->table.parameters[id];
  const Precision precision = parameter.precision_under(backend_->precision());
  if (parameter.is_product()) {
    backend_->pack(master, precision, weights_[id]);
  } else {
    hold(master, precision, weights_[id]);
  }
}

void Model::find_tuned_tiles(const Notify& notify) {
  for (const ExpertMixer* mixer : architecture_->expert_mixers()) {
    const WeightFormat format = weights_[mixer->up].format;
    if (tile_tables_.contains(format)) continue;
    tile_tables_[format] = look_up_tiles(architecture_->experts, format, notify);
  }
}

ExpertTiles Model::tiles(WeightFormat format, int64_t tokens) const {
  const auto found = tile_tables_.find(format);
  return found != tile_tables_.end() ? tiles_for(found->second, architecture_->experts, tokens)
                                     : default_tiles(architecture_->experts, tokens);
}

Cache Model::new_cache(int64_t kv_tiles, int64_t state_slots) const {
  Cache cache{std::vector<Tensor>(architecture_->kv_layers),
              std::vector<Tensor>(architecture_->state_layers)};
  for (Tensor& store : cache.kv) store = backend_->new_kv_store(architecture_->attention, kv_tiles);
  for (Tensor& store : cache.states) {
    store = at::empty({state_slots, architecture_->mamba.slot_values()}, at::kFloat);
  }
  return cache;
}

std::vector<DrawnToken> Model::sample(const Batch& batch, const Cache& cache,
                                      std::span<const Draw> draws, RoutingTrace* trace) const {
  const c10::NoGradGuard no_gradients;
  return backend_->sample(forward(*this, batch, {&cache, trace}), weight(architecture_->head),
                          draws);
}

Tensor Model::logprobs(const ScoringBatch& scored, const ScoringOptions& options,
                       RoutingTrace* trace) const {
  const Tensor hidden =
      forward(*this, scored.batch, {nullptr, trace, options.activation_checkpointing});
  return backend_->logprobs(hidden, weight(architecture_->head), at::tensor(scored.targets),
                            options.filter, options.chunk_size);
}

void Model::trace_routing(const Batch& batch, RoutingTrace& trace) const {
  const c10::NoGradGuard no_gradients;
  forward(*this, batch, {nullptr, &trace});
}

}  // namespace samestep
