#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/interval.h"

namespace samestep {

// Consecutive rows or columns of a parameter that tensor ranks split. They are made of heads, and
// the heads of a group stay together, as query heads stay with the keys and values that they share.
// A plain width is so many groups of one head of size 1.
struct Band {
  int64_t groups = 0;
  int64_t heads_per_group = 1;
  int64_t head_size = 1;

  int64_t size() const { return groups * heads_per_group * head_size; }

  // Ranks that outnumber the groups split a group's heads, or all copy its only head.
  Interval part(int64_t rank, int64_t ranks) const {
    if (ranks <= groups)
      return Interval{0, groups}.part(rank, ranks).times(heads_per_group * head_size);
    const int64_t sharers = ranks / groups;
    const Interval heads = Interval{rank / sharers, 1}.times(heads_per_group);
    return (heads_per_group == 1 ? heads : heads.part(rank % sharers, sharers)).times(head_size);
  }
};

// How ranks split a parameter. By default each rank of its pipeline stage holds all of it.
struct Sharding {
  std::vector<Band> rows = {};  // Column parallelism, in Megatron's terms: the outputs are split.
  std::optional<Band> columns = {};  // Row parallelism: the inputs are split.
  // If not 0, expert ranks share out these experts, and expert-tensor ranks split each matrix.
  int64_t experts = 0;
};

}  // namespace samestep
