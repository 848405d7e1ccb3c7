#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"

namespace samestep {
namespace {

double value_in(const Phase& phase, int64_t t) {
  if (phase.shape == Shape::kConstant || phase.from == phase.to) return phase.from;
  if (phase.steps <= 0) return phase.to;  // A ramp of no length is over as it begins.

  const double progress = static_cast<double>(t) / static_cast<double>(phase.steps);
  const double ramp = std::min(progress, 1.0);
  // std::lerp is exact at both ends, so a warm-up ends on the very rate that the recipe names.
  switch (phase.shape) {
    case Shape::kLinear:
      return std::lerp(phase.from, phase.to, ramp);
    case Shape::kCosine:
      return std::lerp(phase.to, phase.from, (1 + std::cos(std::numbers::pi * ramp)) / 2);
    case Shape::kInverseSqrt:
      return std::max(phase.to, phase.from / std::sqrt(1 + progress));
    case Shape::kExponential:
      return phase.from * std::pow(phase.to / phase.from, progress);
    case Shape::kConstant:
      break;
  }
  return phase.from;
}

}  // namespace

double value_at(const Schedule& schedule, int64_t n) {
  const auto phase = std::find_if(schedule.rbegin(), schedule.rend(),
                                  [n](const Phase& candidate) { return candidate.start <= n; });
  if (phase == schedule.rend()) throw InputError("the schedule has no phase for step ", n);
  return value_in(*phase, n - phase->start);
}

}  // namespace samestep
