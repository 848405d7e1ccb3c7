#pragma once

#include <array>
#include <functional>
#include <map>

#include "core/interval.h"
#include "parallel/cluster.h"
#include "parallel/layout.h"
#include "parallel/rank_group.h"

namespace samestep {

// The groups of a Place's Copies.
struct CopyGroups {
  RankGroup in_domain;
  RankGroup across;
};

// A rank's place in a layout, and its process groups. The default is a single rank.
struct Mesh {
  const CopyGroups& copies(bool of_experts) const {
    return of_experts ? expert_copies : dense_copies;
  }

  Place place;
  RankGroup everyone;  // All the ranks of this layout.
  RankGroup tensor;    // Its tensor-parallel group.
  RankGroup context;   // Its context-parallel group.
  RankGroup pipeline;  // Its pipeline-parallel group: one rank of each stage.
  RankGroup experts;   // Its expert-parallel group.
  RankGroup domain;    // The ranks of `experts` that share a fast link with it, as in a node.
  RankGroup rail;      // The ranks of `experts` that have its index within their domains.
  CopyGroups dense_copies;
  CopyGroups expert_copies;
};

// Of a Mesh's groups, in their order.
std::array<Axis, 11> axes_of(const Place& place);

// Creates process groups. Every rank must make every call, in the same order. Groups with the same
// members share one process group, within a mesh and between meshes.
class MeshMaker {
 public:
  explicit MeshMaker(Cluster cluster) : cluster_(std::move(cluster)) {}

  RankGroup everyone() {
    return group_of([](int64_t) { return true; });
  }
  // A rank that is not a member gets a group of itself alone.
  RankGroup group_of(const std::function<bool(int64_t rank)>& is_member);
  // A mesh over some consecutive ranks. The other ranks get nullopt.
  std::optional<Mesh> mesh(const Layout& layout, Interval ranks);
  void report_lost_contact(const std::string& symptom) const {
    cluster_.report_lost_contact(symptom);
  }

 private:
  // The ranks whose colour is this one's. A rank with no colour is alone.
  RankGroup group_by(const std::function<std::optional<int64_t>(int64_t rank)>& colour_of);

  Cluster cluster_;
  std::map<Partition, RankGroup> groups_;
};

}  // namespace samestep
