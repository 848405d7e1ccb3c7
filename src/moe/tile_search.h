#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "kernels/arguments.h"

// Finds fast tiles by timing them, and tells a gain from noise.
namespace samestep {

using TimeTiles = std::function<double(const ExpertTiles& tiles)>;

// The problem's size. Tiles that exceed it all behave alike, so only the smallest is tried.
struct TileBounds {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

struct SearchResult {
  ExpertTiles best;
  int64_t candidates = 0;
};

// Varies one field at a time from `start`, round after round, until no change helps.
SearchResult search_tiles(const TimeTiles& time, const ExpertTiles& start, const TileBounds& bounds,
                          const std::function<bool()>& has_time);

// Tries each of a kernel's few tiles once.
SearchResult search_among(const TimeTiles& time, const ExpertTiles& start,
                          std::span<const ExpertTiles> candidates,
                          const std::function<bool()>& has_time);

// The medians of fresh, alternating timings. The search's own are biased towards lucky runs.
struct Comparison {
  double default_seconds = 0;
  double tuned_seconds = 0;
  bool is_gain = false;
};

// It calls `time` twice for each pair, and needs at least kFewestPairs.
constexpr int64_t kFewestPairs = 7;
Comparison compare_tiles(const TimeTiles& time, const ExpertTiles& standard,
                         const ExpertTiles& tuned, int64_t pairs);

}  // namespace samestep
