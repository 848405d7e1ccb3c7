#pragma once

#include <array>
#include <csignal>

namespace samestep {

// While it lives, SIGINT and SIGTERM ask the run to stop, and a second signal exits at once.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  // The signal's number, or 0.
  static int received();
  // Acts on a signal that another rank received, unless there has been one here.
  static void pass_on(int number);

 private:
  std::array<struct sigaction, 2> previous_{};
};

}  // namespace samestep
