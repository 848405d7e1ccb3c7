#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <vector>

namespace samestep {

using Token = int32_t;
using Tokens = std::vector<Token>;

// The experts that some tokens took, as [token][layer with experts][choice].
using RouteRecord = std::vector<int16_t>;

// A number of rows for each rank of a group.
using Counts = std::vector<int64_t>;
inline int64_t total(const Counts& counts) { return std::reduce(counts.begin(), counts.end()); }

// Keyed by full name, such as "train/loss".
using Metrics = std::map<std::string, double>;

// Long work calls this often to say how far it is. It may throw to abandon the work.
using Heartbeat = std::function<void(int64_t done, int64_t total)>;

// Shows the user a message that is not an error.
using Notify = std::function<void(const std::string& line)>;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace samestep
