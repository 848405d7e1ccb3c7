#include "workers/stop_signals.h"

#include <gtest/gtest.h>

#include <chrono>
#include <thread>

namespace samestep {
namespace {

TEST(StopSignals, OneSignalAndItsEchoOnlyAskToStop) {
  const StopSignals signals;
  EXPECT_EQ(StopSignals::received(), 0);
  std::raise(SIGTERM);
  std::raise(SIGTERM);
  EXPECT_EQ(StopSignals::received(), SIGTERM);
}

void signal_twice() {
  const StopSignals signals;
  std::raise(SIGTERM);
  std::this_thread::sleep_for(std::chrono::milliseconds(600));
  std::raise(SIGINT);
}

TEST(StopSignalsDeathTest, ASecondSignalExitsAtOnce) {
  EXPECT_EXIT(signal_twice(), testing::ExitedWithCode(128 + SIGINT), "");
}

}  // namespace
}  // namespace samestep
