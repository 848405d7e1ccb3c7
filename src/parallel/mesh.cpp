#include "parallel/mesh.h"

namespace samestep {

std::array<Axis, 11> axes_of(const Place& place) {
  const Layout& layout = place.layout;
  const int64_t near = layout.ranks_per_domain;
  const Copies dense = place.copies(/*of_experts=*/false);
  const Copies experts = place.copies(/*of_experts=*/true);
  return {{{place.ranks, 1},
           {layout.tensor, 1},
           {layout.context, layout.tensor},
           {layout.pipeline, place.stage_ranks()},
           {layout.expert, layout.expert_tensor},
           {near, layout.expert_tensor},
           {layout.expert / near, near * layout.expert_tensor},
           dense.in_domain,
           dense.across,
           experts.in_domain,
           experts.across}};
}

RankGroup MeshMaker::group_by(const std::function<std::optional<int64_t>(int64_t)>& colour_of) {
  Partition partition;
  std::map<int64_t, size_t> index_of;
  for (int64_t rank = 0; rank < cluster_.ranks; ++rank) {
    const auto [entry, is_new] =
        index_of.try_emplace(colour_of(rank).value_or(-1 - rank), partition.size());
    if (is_new) partition.emplace_back();
    partition[entry->second].push_back(rank);
  }
  if (std::ssize(partition) == cluster_.ranks) return {};
  if (!groups_.contains(partition)) groups_[partition] = RankGroup(cluster_.make_groups(partition));
  return groups_[partition];
}

RankGroup MeshMaker::group_of(const std::function<bool(int64_t)>& is_member) {
  return group_by([&](int64_t rank) { return is_member(rank) ? std::optional(0) : std::nullopt; });
}

std::optional<Mesh> MeshMaker::mesh(const Layout& layout, Interval ranks) {
  const Place place{layout, ranks.size, cluster_.rank - ranks.begin};
  // A group is coloured by its first rank.
  const auto group_along = [&](const Axis& axis) {
    return group_by([=](int64_t rank) {
      const int64_t index = rank - ranks.begin;
      return ranks.contains(rank) ? std::optional(index - axis.index_of(index) * axis.stride)
                                  : std::nullopt;
    });
  };
  const auto axes = axes_of(place);
  size_t made = 0;
  const auto next = [&] { return group_along(axes.at(made++)); };
  const Mesh mesh{place,  next(), next(), next(),           next(),
                  next(), next(), next(), {next(), next()}, {next(), next()}};
  return ranks.contains(cluster_.rank) ? std::optional(mesh) : std::nullopt;
}

}  // namespace samestep
