#include "train/gradients.h"

#include <algorithm>

#include "ops/buffers.h"
#include "parallel/redistribution.h"

namespace samestep {
namespace {

void zero_sources(std::span<const Transfer> transfers) {
  for (const Transfer& transfer : transfers) {
    if (transfer.from.defined()) transfer.from.zero_();
  }
}

void finish(RankGroup::Wait& wait) {
  if (wait) std::exchange(wait, nullptr)();
}

// What the ranks of `rank`'s group along an axis have.
Placement along(const Axis& axis, int64_t rank, const Placement& all) {
  Placement members;
  for (int64_t i = 0; i < axis.size; ++i)
    members.push_back(all[rank + (i - axis.index_of(rank)) * axis.stride]);
  return members;
}

// Whether every share's owners are all in its group along the axis.
bool is_owned_along(const Axis& axis, const Placement& shares, const Placement& owned) {
  for (int64_t rank = 0; rank < std::ssize(shares); ++rank) {
    if (axis.index_of(rank) != 0) continue;
    int64_t values = 0;
    for (const Boxes& boxes : along(axis, rank, owned)) values += values_in(boxes);
    if (values != values_in(shares[rank])) return false;
  }
  return true;
}

// The first unit that has each parameter, which is the last that backward reaches.
std::vector<size_t> first_units(const Shard& shard) {
  std::vector<size_t> first(shard.slices.size());
  for (size_t unit = shard.units.size(); unit-- > 0;) {
    for (const ParameterId id : shard.units[unit]) first[id] = unit;
  }
  return first;
}

}  // namespace

bool has_gradient(const Parameter& parameter, const OptimizerConfig& config) {
  return !parameter.frozen && parameter.role != Role::kSelectionBias &&
         parameter.role != Role::kConstant &&
         !(parameter.role == Role::kRouter && config.freeze_moe_router);
}

Placements::Placements(const Architecture& model, const Layout& layout, int64_t ranks)
    : held(placements_of(model, layout, ranks)), shares(shares_of(model, layout, held)) {
  std::ranges::transform(shares, std::back_inserter(owned), share_out);
}

Gradients::Gradients(Model& model, const OptimizerConfig& config, const Placements& placements)
    : model_(model),
      defers_(config.defer_grad_sync),
      owned_(placements.held.size()),
      buckets_(model.shard().units.size()),
      irregular_(1) {
  const std::vector<size_t> units = first_units(model.shard());
  std::vector<Tensor> shares(owned_.size());
  int64_t irregular_values = 0;
  for (ParameterId id = 0; id < owned_.size(); ++id) {
    if (!has_gradient(model.architecture().table.parameters[id], config)) continue;
    const int64_t values = values_in(std::ranges::max(placements.shares[id], {}, values_in));
    if (!Redistribution::fits_bucket(irregular_values, values)) {
      irregular_.emplace_back();
      irregular_values = 0;
    }
    const size_t irregular = irregular_.back().size();
    shares[id] = send_to_owners(id, placements, buckets_[units[id]]);
    if (irregular_.back().size() > irregular) irregular_values += values;
  }
  send_to_shares(shares);
}

Tensor Gradients::new_buffer(int64_t values) {
  return buffers_.emplace_back(lasting_on(model_.backend().device(), {values}));
}

Tensor Gradients::send_to_owners(ParameterId id, const Placements& placements, Bucket& bucket) {
  const Place& place = model_.mesh().place;
  const Parameter& parameter = model_.architecture().table.parameters[id];
  const Placement& shares = placements.shares[id];
  const Placement& owned = placements.owned[id];
  owned_[id] = lasting_on(model_.backend().device(), {values_in(owned[place.rank])});
  if (stores_alike(shares, owned)) return owned_[id];
  Tensor share = new_buffer(values_in(shares[place.rank]));
  const Axis across = place.copies(parameter.is_of_experts()).across;
  if (!parameter.is_product() || !is_owned_along(across, shares, owned)) {
    irregular_.back().push_back(
        {&moves_.emplace_back(shares, owned, place.rank), share, owned_[id]});
  } else if (model_.shard().slices[id].is_held()) {
    const Move& move =
        moves_.emplace_back(along(across, place.rank, shares), along(across, place.rank, owned),
                            across.index_of(place.rank));
    bucket.across[parameter.is_of_experts() ? 1 : 0].push_back({&move, share, owned_[id]});
  }
  return share;
}

void Gradients::send_to_shares(std::span<const Tensor> shares) {
  const Shard& shard = model_.shard();
  const Place& place = model_.mesh().place;
  const auto values_of = [&](ParameterId id) {
    const bool travels = shares[id].defined() && model_.domain_shares().is_shared(id);
    return travels ? values_in(shard.slices[id].boxes) : 0;
  };
  // A tied weight is in two units, and has one place for both.
  std::vector<int64_t> offsets(shares.size(), -1);
  int64_t size = 0;
  for (const std::vector<ParameterId>& unit : shard.units) {
    int64_t used = defers_ ? size : 0;
    for (const ParameterId id : unit) {
      if (offsets[id] < 0) offsets[id] = used;
      used = std::max(used, offsets[id] + values_of(id));
    }
    size = std::max(size, used);
  }
  const Tensor buffer = new_buffer(size);
  for (size_t unit = 0; unit < shard.units.size(); ++unit) {
    for (const ParameterId id : shard.units[unit]) {
      if (!shares[id].defined()) continue;
      const Tensor whole =
          values_of(id) > 0 ? buffer.narrow(0, offsets[id], values_of(id)) : shares[id];
      model_.set_gradient(id, whole);
      if (values_of(id) == 0) continue;
      const Parameter& parameter = model_.architecture().table.parameters[id];
      const Axis sharers = sharers_of(parameter, place);
      const Boxes& slice = shard.slices[id].boxes;
      const Move& move =
          moves_.emplace_back(Placement(sharers.size, slice), shares_among(slice, sharers.size),
                              sharers.index_of(place.rank));
      buckets_[unit].in_domain[parameter.is_of_experts() ? 1 : 0].push_back(
          {&move, whole, shares[id]});
    }
  }
}

std::vector<Tensor> Gradients::tensors() const {
  std::vector<Tensor> all = owned_;
  all.insert(all.end(), buffers_.begin(), buffers_.end());
  return all;
}

RankGroup::Wait Gradients::start(const Transfers& transfers, RankGroup CopyGroups::* group) const {
  std::array<RankGroup::Wait, 2> waits;
  for (size_t kind = 0; kind < waits.size(); ++kind) {
    waits[kind] = start_reduce_to_shares(model_.mesh().copies(kind == 1).*group, transfers[kind]);
    zero_sources(transfers[kind]);
  }
  return [waits] { std::ranges::for_each(waits, [](const auto& wait) { wait(); }); };
}

void Gradients::start_across(Bucket& bucket) {
  finish(across_);
  across_ = start(bucket.across, &CopyGroups::across);
  bucket.is_due = false;
}

void Gradients::wait_in_domain() {
  finish(in_domain_);
  if (const auto unit = std::exchange(next_across_, std::nullopt)) start_across(buckets_[*unit]);
}

void Gradients::reduce_unit(size_t unit, bool is_last) {
  wait_in_domain();
  buckets_[unit].is_due = true;
  if (is_last || !defers_) in_domain_ = start(buckets_[unit].in_domain, &CopyGroups::in_domain);
  if (is_last) next_across_ = unit;
}

void Gradients::wait() {
  wait_in_domain();
  finish(across_);
}

void Gradients::reduce_rest() {
  for (size_t unit = buckets_.size(); unit-- > 0;) {
    if (!buckets_[unit].is_due) continue;
    defers_ ? reduce_unit(unit, /*is_last=*/true) : start_across(buckets_[unit]);
  }
  wait();
  for (const std::vector<Transfer>& transfers : irregular_) {
    send_all(model_.mesh().everyone, transfers, Arrival::kAdd);
    zero_sources(transfers);
  }
}

}  // namespace samestep
