#include "run/stop_signals.h"

#include <unistd.h>

#include <atomic>

namespace samestep {
namespace {

constexpr std::array kSignals{SIGINT, SIGTERM};
std::atomic<int> first_signal = 0;

void on_signal(int number) {
  if (first_signal.exchange(number) != 0) _exit(128 + number);
}

}  // namespace

StopSignals::StopSignals() {
  first_signal = 0;
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &previous_[i]);
}

StopSignals::~StopSignals() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_[i], nullptr);
}

int StopSignals::received() { return first_signal; }

}  // namespace samestep
