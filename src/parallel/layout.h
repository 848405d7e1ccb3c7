#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <numeric>
#include <optional>

#include "core/recipe_keys.h"

namespace samestep {

// The degrees of model parallelism. Any remaining factor of the ranks is data parallelism.
struct Layout {
  int64_t tensor = 1;
  int64_t pipeline = 1;
  int64_t expert = 1;
  int64_t expert_tensor = 1;     // Ranks that split each expert's width. It divides `tensor`.
  int64_t ranks_per_domain = 1;  // The ranks of an expert group that share a fast link.
  std::optional<int64_t> first_stage_layers = {};
  std::optional<int64_t> last_stage_layers = {};
  int64_t context = 1;             // Ranks that split a micro-batch's rows.
  bool sequence_parallel = false;  // Tensor ranks split the rows of the residual stream.
  bool shard_weights = false;      // A domain keeps one copy, and gathers a layer when it runs.
  int64_t domain_ranks = std::numeric_limits<int32_t>::max();  // Consecutive, with fast links.
  // Products that tensor ranks sum are cut into this many segments, if that is more than `tensor`.
  // Two layouts that have equally many give the same bits.
  int64_t segments = 1;

  int64_t segments_per_rank() const { return std::max<int64_t>(segments / tensor, 1); }
  // Tensor ranks have the same tokens. If they are the whole expert group, each runs its own
  // experts on all of them, and their sum is the top of the experts' own tree.
  bool sends_tokens() const {
    const bool are_tensor_ranks = expert == tensor && expert_tensor == 1;
    return expert > 1 && !(are_tensor_ranks && std::has_single_bit(static_cast<uint64_t>(expert)));
  }
  // Otherwise tensor ranks that do not split the experts' width split the tokens, in so many parts.
  int64_t token_parts() const { return expert > 1 && !sends_tokens() ? 1 : tensor / expert_tensor; }
  // The sampler splits no rows, so it can read the weights of a trainer that does.
  Layout with_whole_rows() const {
    Layout whole = *this;
    whole.context = 1;
    whole.sequence_parallel = false;
    return whole;
  }

  bool operator==(const Layout&) const = default;

  SAMESTEP_RECIPE_KEYS(tensor, pipeline, expert, expert_tensor, ranks_per_domain,
                       first_stage_layers, last_stage_layers, context, sequence_parallel,
                       shard_weights, domain_ranks)
};

// The groups of `size` ranks that lie `stride` apart.
struct Axis {
  int64_t size = 1;
  int64_t stride = 1;

  int64_t index_of(int64_t rank) const { return rank / stride % size; }

  auto operator<=>(const Axis&) const = default;
};

// The ranks that hold the same slice of a weight: those of one domain, and one from each domain.
struct Copies {
  Axis in_domain;
  Axis across;
};

// A rank's coordinates. Tensor ranks communicate most, so they are adjacent. Context ranks come
// next, and pipeline stages are furthest apart. Experts are sharded over a stage's ranks
// independently of the other weights.
struct Place {
  Layout layout;
  int64_t ranks = 1;
  int64_t rank = 0;

  int64_t stage_ranks() const { return ranks / layout.pipeline; }
  int64_t replica_ranks() const { return layout.tensor * layout.context; }  // Of one stage.
  int64_t replicas() const { return stage_ranks() / replica_ranks(); }

  int64_t stage() const { return rank / stage_ranks(); }
  int64_t replica() const { return rank % stage_ranks() / replica_ranks(); }
  int64_t tensor_rank() const { return rank % layout.tensor; }
  int64_t context_rank() const { return rank / layout.tensor % layout.context; }
  int64_t expert_tensor_rank() const { return rank % layout.expert_tensor; }
  int64_t expert_rank() const { return rank / layout.expert_tensor % layout.expert; }

  bool is_first_stage() const { return stage() == 0; }
  bool is_last_stage() const { return stage() == layout.pipeline - 1; }
  Place of(int64_t other) const { return {layout, ranks, other}; }

  Copies copies(bool of_experts) const {
    const int64_t stride = of_experts ? layout.expert * layout.expert_tensor : layout.tensor;
    const int64_t all = stage_ranks() / stride;
    const int64_t room = std::max<int64_t>(layout.domain_ranks / stride, 1);
    const int64_t near = ranks <= layout.domain_ranks ? all : std::gcd(all, room);
    return {{near, stride}, {all / near, near * stride}};
  }
};

}  // namespace samestep
