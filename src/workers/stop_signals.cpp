#include "workers/stop_signals.h"

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <ctime>

namespace samestep {
namespace {

constexpr std::array kSignals{SIGINT, SIGTERM};
// `timeout` and some launchers signal a process and then its group. That is one request, not two.
constexpr int64_t kEchoMilliseconds = 500;

std::atomic<int> first_signal = 0;
std::atomic<int64_t> first_signal_time = 0;

void on_signal(int number) {
  timespec clock{};
  clock_gettime(CLOCK_MONOTONIC, &clock);
  const int64_t now = clock.tv_sec * 1000 + clock.tv_nsec / 1'000'000;
  int64_t first = 0;
  if (first_signal_time.compare_exchange_strong(first, now)) {
    first_signal = number;
  } else if (now - first > kEchoMilliseconds) {
    _exit(128 + number);
  }
}

}  // namespace

StopSignals::StopSignals() {
  first_signal = 0;
  first_signal_time = 0;
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &previous_[i]);
}

StopSignals::~StopSignals() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_[i], nullptr);
}

int StopSignals::received() { return first_signal; }

void StopSignals::pass_on(int number) {
  int none = 0;
  first_signal.compare_exchange_strong(none, number);
}

}  // namespace samestep
