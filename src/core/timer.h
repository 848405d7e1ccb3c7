#pragma once

#include <chrono>
#include <string>
#include <utility>

#include "core/types.h"

namespace samestep {

// Seconds on a monotonic clock, so only differences mean anything.
inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Stopwatch {
 public:
  double seconds() const { return seconds_now() - start_; }

 private:
  double start_ = seconds_now();
};

// Adds the duration of its scope, in seconds, to a metric.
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
