#include "run/background_loop.h"

#include <c10/util/ScopeExit.h>

#include <utility>

namespace samestep {

BackgroundLoop::BackgroundLoop(bool threaded, Iteration iteration)
    : threaded_(threaded), iteration_(std::move(iteration)) {
  if (threaded) thread_ = std::thread(&BackgroundLoop::run_iterations, this);
}

// Runs the action with the lock released, and records its failure.
void BackgroundLoop::attempt(std::unique_lock<std::mutex>& lock, const Action& action) {
  lock.unlock();
  try {
    action();
    lock.lock();
  } catch (...) {
    lock.lock();
    if (!failure_) failure_ = std::current_exception();
    has_ended_ = true;
  }
}

void BackgroundLoop::run_iterations() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return has_ended_ || has_iteration(); });
    if (has_ended_) return;
    const bool winding_down = mode_ == Mode::kWindingDown;
    may_have_work_ = false;  // Cleared first, so that a wake during the iteration is not lost.
    in_iteration_ = true;
    bool has_worked = false;
    attempt(lock, [&] { has_worked = iteration_(winding_down); });
    may_have_work_ |= has_worked;
    in_iteration_ = false;
    changed_.notify_all();
  }
}

void BackgroundLoop::wake() {
  const std::scoped_lock lock(mutex_);
  may_have_work_ = true;
  changed_.notify_all();
}

void BackgroundLoop::wait(const Condition& is_enough, const Action& heartbeat) {
  heartbeat();
  if (!threaded_) {
    while (iteration_(/*winding_down=*/false)) heartbeat();
    return;
  }
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kHeartbeatPeriod, [&] { return is_at_rest() || is_enough(); })) {
    lock.unlock();
    heartbeat();
    lock.lock();
  }
}

void BackgroundLoop::throw_if_failed() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void BackgroundLoop::interrupt(bool wind_down, const Action& work, const Action& heartbeat) {
  if (!threaded_) return work();
  std::unique_lock lock(mutex_);
  mode_ = wind_down ? Mode::kWindingDown : Mode::kPaused;
  while (!changed_.wait_for(lock, kHeartbeatPeriod, [&] { return is_at_rest(); }))
    attempt(lock, heartbeat);
  const auto go_on = c10::make_scope_exit([&] {
    mode_ = Mode::kRunning;
    may_have_work_ = true;
    changed_.notify_all();
  });
  work();
}

void BackgroundLoop::stop() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    has_ended_ = true;
    changed_.notify_all();
  }
  thread_.join();
}

}  // namespace samestep
