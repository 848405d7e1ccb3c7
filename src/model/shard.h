#pragma once

#include <cstdint>
#include <vector>

#include "model/architecture.h"
#include "parallel/boxes.h"
#include "parallel/layout.h"

namespace samestep {

// What a rank holds of one parameter. Its boxes, stored in order, make a weight of this shape.
struct Slice {
  Boxes boxes;  // None if the parameter is another stage's.
  std::vector<int64_t> shape;
  // If more than 1, each box is a matrix of its own, with some of the inputs: see Layout::segments.
  int64_t segments = 1;

  bool is_held() const { return !boxes.empty(); }
  // How many of these rows of the parameter it holds.
  int64_t rows_within(Interval rows) const;
};

// The ids of the experts that a rank holds, and their shape at the width that it holds.
Interval expert_ids(int64_t experts, const Place& place);
ExpertShape held_experts(ExpertShape shape, const Place& place);

// The part of a model that one rank computes with, as each parameter's Sharding says.
struct Shard {
  Shard(const Architecture& model, const Place& place);

  std::vector<Slice> slices;  // By parameter.
  Interval blocks;
  Interval vocab;

  // The parameters of the embedding, of each block, and of the head. The first and the last are
  // empty on stages that lack them.
  std::vector<std::vector<ParameterId>> units;
};

// By parameter, what each rank holds. Frozen parameters never move, and are left empty.
std::vector<Placement> placements_of(const Architecture& model, const Layout& layout,
                                     int64_t ranks);

// The ranks of a domain that hold the same slice of a product each have a share of it. Weights
// enter the domain, and gradients leave it, as these shares, so each value crosses the network
// once.
Axis sharers_of(const Parameter& parameter, const Place& place);
Placement shares_among(const Boxes& slice, int64_t sharers);
// Every rank's shares, given placements_of.
std::vector<Placement> shares_of(const Architecture& model, const Layout& layout,
                                 std::vector<Placement> held);

}  // namespace samestep
