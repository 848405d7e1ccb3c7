#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/interval.h"
#include "core/types.h"

// Plans HybridEP's messages from every rank's routes. It uses no tensors.
//
// A domain is a set of ranks with fast links, and a rail is the ranks at one index of each domain.
// A token makes up to two hops: along its rail to each domain that needs it, and from there to each
// rank of that domain that needs it. Sums return the same way.
namespace samestep {

// The ids that every rank's tokens chose, as [ranks, tokens, top_k]. Padding is -1.
struct RoutingMap {
  std::span<const int64_t> ids;
  int64_t tokens;
  int64_t top_k;
};

struct Topology {
  int64_t experts;
  int64_t domains;
  int64_t ranks_per_domain;
  int64_t rank;
  int64_t chunk_tokens;
};

// The rows that return over a hop, and how their receiver sums them.
struct CombinePlan {
  Counts sent;
  Counts received;
  std::vector<int64_t> rows;  // This and the next are [sums, top_k], as in RowTerms.
  std::vector<int64_t> ids;
};

// One chunk's passage through one group of ranks.
struct Hop {
  std::vector<int64_t> rows;  // The chunk's rows that this rank sends, peer by peer.
  Counts sent;
  Counts received;
  CombinePlan outputs;    // One row for each largest subtree of expert ids that the sender owns.
  CombinePlan gradients;  // One row for each row sent, as gradients need not match across layouts.
};

struct HybridPlan {
  int64_t tokens = 0;                    // This rank's own.
  std::vector<std::vector<Hop>> chunks;  // Each has the hop across domains first, if there is one.
  int64_t arrivals = 0;                  // The rows that reach this rank's experts.
  // The experts here compute one output for each subtree of each arrival.
  std::vector<int64_t> arrival_of_output;
  std::vector<int64_t> ids;      // [outputs, top_k]
  std::vector<int64_t> choices;  // Where each of those is in the map, or 0.
};

HybridPlan plan_hybrid(const RoutingMap& map, const Topology& topology, int64_t own_tokens);

// For each expert, the first id of the largest subtree around it that lies within its share. Shares
// are equal runs of `share` ids.
std::vector<int64_t> subtree_leaders(int64_t experts, int64_t share);

}  // namespace samestep
