#pragma once

#include <cstdint>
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

  bool operator==(const Layout&) const = default;

  SAMESTEP_RECIPE_KEYS(tensor, pipeline, expert, expert_tensor, ranks_per_domain,
                       first_stage_layers, last_stage_layers)
};

// A rank's coordinates. Tensor ranks communicate most, so they are adjacent, and pipeline stages
// are furthest apart. Experts are sharded over a stage's ranks independently of the other weights.
struct Place {
  Layout layout;
  int64_t ranks = 1;
  int64_t rank = 0;

  int64_t stage_ranks() const { return ranks / layout.pipeline; }
  int64_t replicas() const { return stage_ranks() / layout.tensor; }

  int64_t stage() const { return rank / stage_ranks(); }
  int64_t replica() const { return rank % stage_ranks() / layout.tensor; }
  int64_t tensor_rank() const { return rank % layout.tensor; }
  int64_t expert_tensor_rank() const { return rank % layout.expert_tensor; }
  int64_t expert_rank() const { return rank / layout.expert_tensor % layout.expert; }

  bool is_first_stage() const { return stage() == 0; }
  bool is_last_stage() const { return stage() == layout.pipeline - 1; }
  Place of(int64_t other) const { return {layout, ranks, other}; }
};

}  // namespace samestep
