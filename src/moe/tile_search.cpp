#include "moe/tile_search.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace samestep {
namespace {

constexpr int64_t kMostRounds = 3;
constexpr double kStepGain = 0.01;  // The speed-up that moves the search to a candidate.
constexpr double kKeptGain = 0.02;  // The speed-up for which the result is kept.

struct Axis {
  int64_t ExpertTiles::* field;
  std::vector<int64_t> values;
};

std::vector<int64_t> doublings(int64_t first, int64_t enough, int64_t last) {
  std::vector<int64_t> values{first};
  while (values.back() < std::min(enough, last)) values.push_back(2 * values.back());
  return values;
}

// The fields that matter most come first, in case time runs out.
std::vector<Axis> axes_within(const TileBounds& bounds) {
  return {{&ExpertTiles::columns, doublings(32, bounds.columns, 4096)},
          {&ExpertTiles::depth, doublings(128, bounds.depth, 4096)},
          {&ExpertTiles::stages, {1, 2, 3, 4, 5}},
          {&ExpertTiles::rows, doublings(16, bounds.rows, 512)},
          {&ExpertTiles::group, {1, 4, 16}}};
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// A candidate must win twice, the second time against a fresh timing, as a machine's speed drifts.
bool beats(const TimeTiles& time, const ExpertTiles& candidate, const ExpertTiles& best,
           double& best_seconds) {
  const double first = time(candidate);
  if (first > best_seconds * (1 - kStepGain)) return false;
  best_seconds = time(best);
  const double slower = std::max(first, time(candidate));
  if (slower > best_seconds * (1 - kStepGain)) return false;
  best_seconds = slower;
  return true;
}

}  // namespace

SearchResult search_tiles(const TimeTiles& time, const ExpertTiles& start, const TileBounds& bounds,
                          const std::function<bool()>& has_time) {
  SearchResult result{start};
  for (int64_t round = 0; round < kMostRounds; ++round) {
    const ExpertTiles before = result.best;
    for (const auto& [field, values] : axes_within(bounds)) {
      if (!has_time()) return result;
      double best_seconds = time(result.best);
      for (const int64_t value : values) {
        ExpertTiles candidate = result.best;
        candidate.*field = value;
        if (candidate == result.best || !has_time()) continue;
        ++result.candidates;
        if (beats(time, candidate, result.best, best_seconds)) result.best = candidate;
      }
    }
    if (result.best == before) break;
  }
  return result;
}

SearchResult search_among(const TimeTiles& time, const ExpertTiles& start,
                          std::span<const ExpertTiles> candidates,
                          const std::function<bool()>& has_time) {
  SearchResult result{start};
  double best_seconds = time(start);
  for (const ExpertTiles& candidate : candidates) {
    if (candidate == start || !has_time()) continue;
    ++result.candidates;
    if (beats(time, candidate, result.best, best_seconds)) result.best = candidate;
  }
  return result;
}

Comparison compare_tiles(const TimeTiles& time, const ExpertTiles& standard,
                         const ExpertTiles& tuned, int64_t pairs) {
  std::vector<double> standard_times;
  std::vector<double> tuned_times;
  double wins = 0;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (pair % 2 == 0) standard_times.push_back(time(standard));
    tuned_times.push_back(time(tuned));
    if (pair % 2 != 0) standard_times.push_back(time(standard));
    wins += tuned_times.back() < standard_times.back() ? 1 : 0;
  }
  Comparison result{median(standard_times), median(tuned_times)};
  // A sign test: equal tiles would win half the pairs, give or take half the root of their number.
  const auto count = static_cast<double>(pairs);
  result.is_gain = tuned != standard && wins >= count / 2 + std::sqrt(count) &&
                   result.tuned_seconds < result.default_seconds * (1 - kKeptGain);
  return result;
}

}  // namespace samestep
