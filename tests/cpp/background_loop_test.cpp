#include "run/background_loop.h"

#include <gtest/gtest.h>

#include <atomic>

#include "core/error.h"

namespace samestep {
namespace {

bool never() { return false; }
void no_beat() {}

// Has work until it has been told to wind down three times.
struct Spinner {
  bool iteration(bool winding_down) {
    ++turns;
    wound += winding_down ? 1 : 0;
    return wound < 3;
  }
  void start(BackgroundLoop& loop) const {
    loop.wake();
    loop.wait([&] { return turns > 0; }, no_beat);
  }

  std::atomic<int64_t> turns = 0;
  std::atomic<int64_t> wound = 0;
};

TEST(BackgroundLoop, WorkComesBetweenTwoIterationsOrAfterTheLast) {
  for (const bool wind_down : {false, true}) {
    Spinner spinner;
    BackgroundLoop loop(/*threaded=*/true, std::bind_front(&Spinner::iteration, &spinner));
    spinner.start(loop);
    int64_t turns = 0;
    const auto work = [&] {
      turns = spinner.turns;
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      EXPECT_EQ(spinner.turns, turns);
      EXPECT_EQ(spinner.wound, wind_down ? 3 : 0);
    };
    loop.interrupt(wind_down, work, no_beat);
    loop.wait([&] { return spinner.turns > turns; }, no_beat);
    EXPECT_GT(spinner.turns, turns);
  }
}

TEST(BackgroundLoop, AnEndingAbandonsWhatWouldNeverWindDown) {
  BackgroundLoop loop(/*threaded=*/true, [](bool) { return true; });
  loop.wake();
  bool worked = false;
  loop.interrupt(/*wind_down=*/true, [&] { worked = true; }, [] { throw RunError("no"); });
  EXPECT_TRUE(worked);
  loop.wait(never, no_beat);
  EXPECT_THROW(loop.throw_if_failed(), RunError);
}

TEST(BackgroundLoop, AFailureIsKeptUntilItIsAskedFor) {
  int64_t turns = 0;
  BackgroundLoop loop(/*threaded=*/true,
                      [&](bool) { return ++turns < 3 ? true : throw RunError("no"); });
  for (int attempt = 0; attempt < 2; ++attempt) {
    loop.wake();
    loop.wait(never, no_beat);
  }
  EXPECT_EQ(turns, 3);
  EXPECT_THROW(loop.throw_if_failed(), RunError);
}

TEST(BackgroundLoop, WithoutAThreadWaitingDoesAllTheWork) {
  int64_t turns = 0;
  BackgroundLoop loop(/*threaded=*/false, [&](bool) { return ++turns < 5; });
  loop.wake();
  EXPECT_EQ(turns, 0);
  loop.wait([] { return true; }, no_beat);
  EXPECT_EQ(turns, 5);
}

}  // namespace
}  // namespace samestep
