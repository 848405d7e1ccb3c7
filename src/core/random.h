#pragma once

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace samestep {

// Stateless random numbers. A key is derived from what a number is for (seed, step, sample, turn,
// position), so the order of the draws does not matter and a checkpoint has no generator to save.
class RandomKey {
 public:
  RandomKey() = default;
  explicit RandomKey(int64_t seed) : bits_(mix(seed)) {}

  RandomKey child(int64_t index) const {
    RandomKey key;
    key.bits_ = mix(bits_ ^ mix(~static_cast<uint64_t>(index)));
    return key;
  }

  // In [0, 1).
  double uniform() const { return static_cast<double>(bits_ >> 11) * 0x1p-53; }

  // Written out because std::shuffle differs between standard libraries.
  std::vector<int64_t> permutation(int64_t size) const {
    std::vector<int64_t> order(size);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t i = size - 1; i > 0; --i) std::swap(order[i], order[child(i).bits_ % (i + 1)]);
    return order;
  }

 private:
  // SplitMix64's output function.
  static uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  uint64_t bits_ = 0;
};

}  // namespace samestep
