#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

namespace samestep {

// Running statistics. They are 0 when there are no values, and NaN if any value was:
// std::min and std::max alone would lose the very value that a metric is there to show.
class Summary {
 public:
  Summary() = default;
  explicit Summary(std::span<const double> values) {
    for (const double value : values) add(value);
  }

  void add(double value) { merge(1, value, value, value); }

  Summary& operator+=(const Summary& other) {
    merge(other.count_, other.sum_, other.min_, other.max_);
    return *this;
  }

  int64_t count() const { return count_; }
  double sum() const { return sum_; }
  double min() const { return count_ > 0 ? min_ : 0; }
  double max() const { return count_ > 0 ? max_ : 0; }
  // Exact when all values are equal, which their rounded sum would not be.
  double mean() const { return min() == max() ? min() : sum_ / static_cast<double>(count_); }
  // Values this close, relatively, are one number reached by two sums, such as 0.1 + 0.2 and 0.3.
  bool is_constant() const { return max() - min() <= 1e-14 * std::abs(max()); }

 private:
  void merge(int64_t count, double sum, double low, double high) {
    count_ += count;
    sum_ += sum;
    min_ = std::isnan(low) ? low : std::min(min_, low);
    max_ = std::isnan(high) ? high : std::max(max_, high);
  }

  int64_t count_ = 0;
  double sum_ = 0;
  double min_ = std::numeric_limits<double>::infinity();
  double max_ = -std::numeric_limits<double>::infinity();
};

// The sample standard deviation, or 0 for one value. It takes two passes, as the mean square less
// the squared mean leaves noise that passes for variance.
inline double deviation_of(std::span<const double> values) {
  const Summary summary(values);
  if (summary.is_constant()) return 0;
  double squares = 0;
  for (const double value : values) squares += (value - summary.mean()) * (value - summary.mean());
  return std::sqrt(squares / static_cast<double>(summary.count() - 1));
}

}  // namespace samestep
