#pragma once

#include <chrono>
#include <string>
#include <utility>

#include "core/types.h"

namespace samestep {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Adds the seconds that it lives to a metric.
class ScopedTimer {
 public:
  ScopedTimer(Metrics& metrics, const std::string& name) : total_(metrics[name]) {}
  ScopedTimer(const ScopedTimer&) = delete;
  ScopedTimer& operator=(const ScopedTimer&) = delete;
  ~ScopedTimer() { total_ += watch_.seconds(); }

 private:
  double& total_;
  Stopwatch watch_;
};

}  // namespace samestep
