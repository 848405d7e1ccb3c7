#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace samestep {

// Keeps the samplers at work, a turn at a time: on a thread of its own while the caller trains, or
// else while the caller waits. One thread makes all the calls.
class BackgroundLoop {
 public:
  // Does a little, and returns false if there was nothing to do. While `winding_down` it must only
  // finish what it has begun.
  using Iteration = std::function<bool(bool winding_down)>;
  using Condition = std::function<bool()>;
  using Action = std::function<void()>;

  BackgroundLoop(bool threaded, Iteration iteration);
  BackgroundLoop(const BackgroundLoop&) = delete;
  BackgroundLoop& operator=(const BackgroundLoop&) = delete;
  ~BackgroundLoop() { stop(); }

  // There may be new work.
  void wake();
  // Returns when nothing is left to do, or if it has a thread, as soon as `is_enough`. It calls
  // `beat` at once, and then often.
  void wait(const Condition& is_enough, const Action& beat);
  // A turn that throws on the lane's thread is its last. This passes the exception on.
  void throw_if_failed();

  // Runs `work` between two turns: with `wind_down`, after the last. If `beat` throws meanwhile,
  // that counts as the failure of a turn, and the work is still done.
  void interrupt(bool wind_down, const Action& work, const Action& beat);
  // For good.
  void stop();

 private:
  enum class Mode : uint8_t { kRunning, kWindingDown, kPaused };
  static constexpr std::chrono::milliseconds kPatience{100};

  void run_iterations();
  void attempt(std::unique_lock<std::mutex>& lock, const Action& action);
  bool has_iteration() const { return may_have_work_ && mode_ != Mode::kPaused && !has_ended_; }
  bool is_at_rest() const { return !in_iteration_ && !has_iteration(); }

  const bool threaded_;
  const Iteration iteration_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Mode mode_ = Mode::kRunning;
  bool may_have_work_ = false;
  bool in_iteration_ = false;
  bool has_ended_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace samestep
