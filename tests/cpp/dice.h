#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/random.h"
#include "core/types.h"

namespace samestep {

// Seeded choices for property tests.
class Dice {
 public:
  explicit Dice(int64_t seed) : key_(seed) {}

  double uniform(double low, double high) {
    return low + (high - low) * key_.child(rolls_++).uniform();
  }
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(uniform(0, static_cast<double>(high - low + 1)));
  }
  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[between(0, std::ssize(options) - 1)];
  }
  Tokens tokens(int64_t count, int64_t vocab) {
    Tokens ids(count);
    for (Token& id : ids) id = static_cast<Token>(between(0, vocab - 1));
    return ids;
  }

 private:
  RandomKey key_;
  int64_t rolls_ = 0;
};

}  // namespace samestep
