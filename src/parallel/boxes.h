#pragma once

#include <cstdint>
#include <vector>

#include "core/interval.h"

// Parts of a matrix. A vector is a matrix of one column, and a stack is its matrices' rows.
namespace samestep {

struct Box {
  Interval rows;
  Interval columns;

  int64_t values() const { return rows.size * columns.size; }
  Box overlap(const Box& other) const {
    return {rows.overlap(other.rows), columns.overlap(other.columns)};
  }

  auto operator<=>(const Box&) const = default;
};

// One rank's shard of a matrix. The boxes are stored one after another, each row by row.
using Boxes = std::vector<Box>;
// Every rank's shard, indexed by rank.
using Placement = std::vector<Boxes>;

int64_t values_in(const Boxes& boxes);

// The same values in the same order, in as few boxes as can be.
Boxes coalesced(const Boxes& boxes);
bool stores_alike(const Placement& a, const Placement& b);

// Makes one rank the owner of each value, splitting a replicated box's rows evenly among the ranks
// that hold it. Any two boxes must be equal or disjoint.
Placement share_out(const Placement& held);

}  // namespace samestep
