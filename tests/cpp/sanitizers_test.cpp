// In a sanitized build, shows that the faults which it is meant to find do fail a test.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <limits>
#include <thread>

#ifdef __SANITIZE_ADDRESS__
#include "core/types.h"
#include "ops/buffers.h"
#endif

namespace samestep {
namespace {

#ifdef __SANITIZE_ADDRESS__
TEST(SanitizerDeathTest, FindsAWritePastATensorThatTheEngineMade) {
  for (const auto make : {recycled_tensor, lasting_tensor}) {
    const at::Tensor values = make({5}, at::kFloat);
    EXPECT_DEATH(values.data_ptr<float>()[5] = 1, "heap-buffer-overflow");
  }
}

TEST(SanitizerDeathTest, FindsUndefinedArithmeticInTheEnginesCode) {
  EXPECT_DEATH(round_up(std::numeric_limits<int64_t>::max(), 2), "signed integer overflow");
}
#endif

#ifdef __SANITIZE_THREAD__
TEST(SanitizerDeathTest, FindsARace) {
  const auto race = [] {
    int64_t value = 0;  // A whole word, for which the sanitizer remembers only four accesses.
    std::atomic<bool> has_written = false;  // Relaxed, it times the two writes but orders nothing.
    std::thread other([&] {
      value = 1;
      has_written.store(true, std::memory_order_relaxed);
    });
    while (!has_written.load(std::memory_order_relaxed)) std::this_thread::yield();
    value = 2;
    other.join();
    std::exit(value == 2 ? 0 : 1);
  };
  EXPECT_DEATH(race(), "data race");
}
#endif

}  // namespace
}  // namespace samestep
