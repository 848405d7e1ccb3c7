#include "model/domain_shares.h"

#include "ops/buffers.h"

namespace samestep {
namespace {

ParameterValues joined(ParameterValues first, const ParameterValues& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

DomainShares::DomainShares(const ParameterTable& table, const Shard& shard, Mesh mesh,
                           const Backend& ops)
    : mesh_(std::move(mesh)), narrow_type_(ops.activation_type()) {
  for (ParameterId id = 0; id < shard.slices.size(); ++id) {
    const Parameter& parameter = table.parameters[id];
    const Boxes& slice = shard.slices[id].boxes;
    const Axis sharers = sharers_of(parameter, mesh_.place);
    const int64_t own = sharers.index_of(mesh_.place.rank);
    const Placement shares = shares_among(slice, sharers.size);
    const bool is_shared = sharers.size > 1 && !slice.empty();
    entries_.push_back({slice, shares[own],
                        is_shared ? Move(shares, Placement(sharers.size, slice), own) : Move(),
                        stored_type(format_of(parameter.precision_under(ops.precision()))),
                        parameter.is_of_experts()});
  }
}

std::function<ParameterValues()> DomainShares::start(const ParameterValues& shares, bool of_experts,
                                                     bool is_checked) const {
  std::vector<Transfer> transfers;
  std::vector<std::pair<size_t, Boxes>> arriving;
  ParameterValues slices;
  for (const auto& [id, share] : shares) {
    const Entry& entry = entries_[id];
    if (entry.is_of_experts != of_experts) continue;
    const at::ScalarType type = is_checked || entry.type == at::kFloat ? at::kFloat : narrow_type_;
    slices.emplace_back(id, recycled_beside(share, {values_in(entry.slice)}, type));
    transfers.push_back({&entry.join, share, slices.back().second, entry.type});
    if (is_checked) arriving.emplace_back(id, entry.slice);
  }
  const RankGroup& group = mesh_.copies(of_experts).in_domain;
  return [=, &group, wait = start_gather_shares(group, transfers)] {
    wait();
    if (!arriving.empty()) verify_copies(group, transfers, arriving);
    return slices;
  };
}

ParameterValues DomainShares::gather(const ParameterValues& shares) const {
  ParameterValues dense = start(shares, /*of_experts=*/false, /*is_checked=*/true)();
  return joined(std::move(dense), start(shares, /*of_experts=*/true, /*is_checked=*/true)());
}

std::function<ParameterValues()> DomainShares::start_gather(const ParameterValues& shares) const {
  auto dense = start(shares, /*of_experts=*/false, /*is_checked=*/false);
  auto experts = start(shares, /*of_experts=*/true, /*is_checked=*/false);
  return [=] {
    ParameterValues first = dense();
    return joined(std::move(first), experts());
  };
}

}  // namespace samestep
