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

  bool is_held() const { return !boxes.empty(); }
  // How many of these rows of the parameter it holds.
  int64_t rows_within(Interval rows) const;
};

// The part of a model that one rank computes with. How a parameter splits follows from the mixer
// that uses it, so a family says nothing of this. Tensor ranks split heads, groups, widths and the
// vocabulary as evenly as those divide.
struct Shard {
  Shard(const Architecture& model, const Place& place);

  std::vector<Slice> slices;  // By parameter.
  Interval blocks;
  Interval vocab;
  AttentionShape attention;
  MambaShape mamba;
  ExpertShape experts;  // Those held, at the width held.
  int64_t first_expert = 0;

  // The parameters of the embedding, of each block, and of the head. The first and the last are
  // empty on stages that lack them.
  std::vector<std::vector<ParameterId>> units;
};

// By parameter, what each rank holds. Frozen parameters never move, and are left empty.
std::vector<Placement> placements_of(const Architecture& model, const Layout& layout,
                                     int64_t ranks);

}  // namespace samestep
