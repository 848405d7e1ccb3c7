#pragma once

namespace samestep {

// A value with its derivative with respect to one logprob, so that the loss reads as its formula.
// Where there is no derivative these choose as PyTorch does. NaN in the first argument is kept.
struct Dual {
  double value = 0;
  double slope = 0;
};

inline Dual operator*(double a, Dual b) { return {a * b.value, a * b.slope}; }

inline Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}

inline Dual max(Dual a, Dual b) {
  if (a.value == b.value) return {a.value, (a.slope + b.slope) / 2};
  return a.value < b.value ? b : a;
}

inline Dual min(Dual a, Dual b) { return -1 * max(-1 * a, -1 * b); }

// Flat on the bounds too.
inline Dual clamp(Dual x, double low, double high) {
  if (x.value <= low) return {low, 0};
  return x.value >= high ? Dual{high, 0} : x;
}

}  // namespace samestep
