#include "train/gradients.h"

#include <algorithm>

#include "ops/buffers.h"

namespace samestep {
namespace {

void reduce_to_owners(const RankGroup& ranks, std::span<const Transfer> transfers) {
  send_all(ranks, transfers, Arrival::kAdd);
  for (const Transfer& transfer : transfers) {
    if (transfer.from.defined()) transfer.from.zero_();
  }
}

}  // namespace

bool has_gradient(const Parameter& parameter, const OptimizerConfig& config) {
  return !parameter.frozen && parameter.role != Role::kSelectionBias &&
         !(parameter.role == Role::kRouter && config.freeze_moe_router);
}

bool is_reduced_each_batch(const Parameter& parameter, const OptimizerConfig& config,
                           bool spans_stages) {
  return !config.defer_grad_sync && parameter.is_product() && !spans_stages;
}

Gradients::Gradients(Model& model, const OptimizerConfig& config, std::span<const Placement> held,
                     std::span<const Placement> owned)
    : model_(model), owned_(held.size()), moves_(held.size()), deferred_(1) {
  const Place& place = model.mesh().place;
  const at::Device device = model.backend().device();
  const auto of_stage = [&](const Placement& placement) {
    return std::span(placement).subspan(place.stage() * place.stage_ranks(), place.stage_ranks());
  };
  std::vector<ParameterId> streamed;
  for (ParameterId id = 0; id < held.size(); ++id) {
    const Parameter& parameter = model.architecture().table.parameters[id];
    if (!has_gradient(parameter, config)) continue;
    const Slice& slice = model.shard().slices[id];
    Tensor& gradient = model.weight(id).gradient;
    owned_[id] = lasting_on(device, {values_in(owned[id][place.rank])});
    if (stores_alike(held[id], owned[id])) {
      if (slice.is_held()) gradient = owned_[id].view(slice.shape);
    } else if (!is_reduced_each_batch(parameter, config,
                                      model.architecture().spans_stages(id, place.layout))) {
      if (slice.is_held()) gradient = buffers_.emplace_back(lasting_on(device, slice.shape));
      moves_[id] = Move(held[id], owned[id], place.rank);
      // Vectors are small enough to go all at once.
      (parameter.is_product() ? deferred_.emplace_back() : deferred_[0]).push_back(transfer_of(id));
    } else if (slice.is_held()) {
      moves_[id] = Move(of_stage(held[id]), of_stage(owned[id]), model.mesh().stage.rank());
      streamed.push_back(id);
    }
  }
  stream(streamed);
}

void Gradients::stream(std::span<const ParameterId> ids) {
  const Shard& shard = model_.shard();
  std::vector<std::vector<ParameterId>> units = shard.units;
  int64_t largest = 0;
  for (std::vector<ParameterId>& unit : units) {
    std::erase_if(unit, [&](ParameterId id) { return !std::ranges::binary_search(ids, id); });
    int64_t values = 0;
    for (const ParameterId id : unit) values += values_in(shard.slices[id].boxes);
    largest = std::max(largest, values);
  }
  const Tensor shared = buffers_.emplace_back(lasting_on(model_.backend().device(), {largest}));
  for (const std::vector<ParameterId>& unit : units) {
    std::vector<Transfer>& transfers = by_unit_.emplace_back();
    int64_t used = 0;
    for (const ParameterId id : unit) {
      const int64_t values = values_in(shard.slices[id].boxes);
      model_.weight(id).gradient =
          shared.narrow(0, std::exchange(used, used + values), values).view(shard.slices[id].shape);
      transfers.push_back(transfer_of(id));
    }
  }
}

Transfer Gradients::transfer_of(ParameterId id) const {
  return {&moves_[id], model_.weight(id).gradient, owned_[id]};
}

int64_t Gradients::bytes() const { return bytes_in(owned_) + bytes_in(buffers_); }

void Gradients::reduce_unit(size_t unit) const {
  reduce_to_owners(model_.mesh().stage, by_unit_[unit]);
}

void Gradients::reduce_deferred() const {
  for (const std::vector<Transfer>& bucket : deferred_)
    reduce_to_owners(model_.mesh().everyone, bucket);
}

}  // namespace samestep
