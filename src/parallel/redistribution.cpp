#include "parallel/redistribution.h"

#include <algorithm>

#include "ops/buffers.h"

namespace samestep {

Redistribution::Redistribution(RankGroup group, std::span<const Placement> from,
                               std::span<const Placement> to)
    : group_(std::move(group)), buckets_(1) {
  Counts loads(group_.size());
  for (size_t matrix = 0; matrix < to.size(); ++matrix) {
    Item item{matrix, coalesced(to[matrix][group_.rank()]), std::nullopt};
    if (!stores_alike(from[matrix], to[matrix]))
      item.move.emplace(from[matrix], to[matrix], group_.rank());
    Counts more(loads.size());  // What stays in place counts too, as a source may be a copy.
    std::ranges::transform(to[matrix], more.begin(), values_in);
    if (!std::ranges::equal(loads, more, fits_bucket)) {
      buckets_.emplace_back();
      std::ranges::fill(loads, 0);
    }
    std::ranges::transform(loads, more, loads.begin(), std::plus());
    buckets_.back().push_back(std::move(item));
  }
}

std::vector<std::pair<size_t, Tensor>> Redistribution::fetch(size_t bucket, const Source& source,
                                                             at::Device device) const {
  std::vector<std::pair<size_t, Tensor>> arrived;
  std::vector<Transfer> transfers;
  std::vector<std::pair<size_t, Boxes>> moved;
  for (const Item& item : buckets_[bucket]) {
    const auto [from, wire] = source(item.matrix);
    const Tensor to = item.move ? recycled_on(device, {values_in(item.boxes)}) : from;
    if (to.defined()) arrived.emplace_back(item.matrix, to.view(-1));
    if (!item.move) continue;
    transfers.push_back({&*item.move, from, to, wire});
    moved.emplace_back(item.matrix, item.boxes);
  }
  if (transfers.empty()) return arrived;
  send_all(group_, transfers, Arrival::kCopy);
  verify_copies(group_, transfers, moved);
  return arrived;
}

}  // namespace samestep
