#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace samestep {

// Calls an iteration repeatedly: on its own thread while the caller trains, or else inside `wait`.
// All its methods must be called from one thread.
class BackgroundLoop {
 public:
  // Does a little work, and returns false if there was none. While `winding_down` it must only
  // finish what it has begun.
  using Iteration = std::function<bool(bool winding_down)>;
  using Condition = std::function<bool()>;
  using Action = std::function<void()>;

  BackgroundLoop(bool threaded, Iteration iteration);
  BackgroundLoop(const BackgroundLoop&) = delete;
  BackgroundLoop& operator=(const BackgroundLoop&) = delete;
  ~BackgroundLoop() { stop(); }

  // Tells the loop that there may be new work.
  void wake();
  // Returns when no work is left or, with a thread, as soon as `is_enough`. It calls `heartbeat` at
  // once, and then often.
  void wait(const Condition& is_enough, const Action& heartbeat);
  // An iteration that throws on the loop's thread ends the loop. This rethrows its exception.
  void throw_if_failed();

  // Runs `work` between two iterations or, with `wind_down`, after the last. If `heartbeat` throws
  // meanwhile, that counts as a failed iteration, and the work is still done.
  void interrupt(bool wind_down, const Action& work, const Action& heartbeat);
  // Ends the thread, which cannot be restarted.
  void stop();

 private:
  enum class Mode : uint8_t { kRunning, kWindingDown, kPaused };
  static constexpr std::chrono::milliseconds kHeartbeatPeriod{100};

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
