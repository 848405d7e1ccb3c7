#pragma once

#include <cstdint>
#include <vector>

#include "core/recipe_keys.h"

namespace samestep {

// With t the steps since the phase began:
enum class Shape : uint8_t {
  kConstant,     // `from`.
  kLinear,       // A line that reaches `to` at t = steps, and stays there.
  kCosine,       // Half a cosine wave that does the same.
  kInverseSqrt,  // from * sqrt(steps / (steps + t)), down to `to`.
  kExponential,  // from * (to / from)^(t / steps), which passes through `to` and goes on.
};

struct Phase {
  int64_t start = 0;
  Shape shape = Shape::kConstant;
  double from = 0;
  double to = 0;
  int64_t steps = 0;

  SAMESTEP_RECIPE_KEYS(start, from, to, steps)
};

// Phases in order of their starts, the first at 0. A schedule has no state, so a resumed run cannot
// restart it.
using Schedule = std::vector<Phase>;

// The value after n steps, from the last phase that has begun.
double value_at(const Schedule& schedule, int64_t n);

}  // namespace samestep
