#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

// Runs CUDA kernels on host memory: one block at a time, its threads as fibers. This is the part
// that tests see.
namespace samestep::emulator {

// What a launch throws if its kernel did something that CUDA refuses or leaves undefined.
class Fault : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Of a grid's blocks, a block's warps and a warp's lanes. Each warp runs as far ahead of the next
// as barriers let it, so a missing barrier shows in one order or another.
enum class Order : uint8_t { kAscending, kDescending, kShuffled };

struct Settings {
  Order order = Order::kShuffled;    // Differently in each block, but alike in every run.
  int64_t shared_bytes = 227 << 10;  // As on sm_90 and sm_100. sm_80 has 163 KiB.
  int architecture = 90;             // Or 80 or 100. It decides which instructions there are.
};

const Settings& settings();

class ScopedSettings {
 public:
  explicit ScopedSettings(const Settings& settings);
  ScopedSettings(const ScopedSettings&) = delete;
  ScopedSettings& operator=(const ScopedSettings&) = delete;
  ~ScopedSettings();

 private:
  Settings before_;
};

template <class Body>
void in_every_order(const Body& body) {
  for (const Order order : {Order::kAscending, Order::kDescending, Order::kShuffled}) {
    Settings changed = settings();
    changed.order = order;
    const ScopedSettings scope(changed);
    body();
  }
}

// Totals since the program began.
struct Counters {
  int64_t launches = 0;
  int64_t mmas = 0;
  int64_t warpgroup_mmas = 0;
  int64_t bank_conflicts = 0;  // Rows of an ldmatrix that share banks with another of their matrix.
};

Counters& counters();

// A grid's three sizes, a block's, and its bytes of dynamic shared memory.
using LaunchShape = std::array<int64_t, 7>;

std::vector<LaunchShape> launches_of(const std::function<void()>& work);

// While a thread has a recorder, a launch is handed to it, with its arguments as they are, and not
// run.
using Recorder = void (*)(std::function<void()> launch);
void set_recorder(Recorder recorder);

}  // namespace samestep::emulator
