#pragma once

#include "kernels/arguments.h"
#include "kernels/cpu/isa/simd.h"

namespace samestep::cpu::SAMESTEP_ISA {

SAMESTEP_INLINE Vec sigmoid(Vec x) { return Vec(1) / (Vec(1) + exp(Vec(0) - x)); }

SAMESTEP_INLINE Vec gated_silu(Vec gate, Vec up) { return gate * sigmoid(gate) * up; }

SAMESTEP_INLINE Vec gelu_share(Vec x) {
  return sigmoid(x * fma(x * x, Vec(kGeluCubic), Vec(kGeluLinear)));
}

// For either activation that has gates.
SAMESTEP_INLINE Vec glu(Activation activation, Vec gate, Vec up) {
  return activation == Activation::kGeGlu ? gate * gelu_share(gate) * up : gated_silu(gate, up);
}

SAMESTEP_INLINE Vec relu(Vec x) { return at::vec::clamp_min(x, Vec(0)); }
SAMESTEP_INLINE Vec relu_squared(Vec x) { return relu(x) * relu(x); }
SAMESTEP_INLINE Vec relu_squared_gradient(Vec x, Vec gradient) {
  return Vec(2) * relu(x) * gradient;
}

struct GatedGradient {
  Vec gate;
  Vec up;
};

SAMESTEP_INLINE GatedGradient gated_silu_gradient(Vec gate, Vec up, Vec gradient) {
  const Vec open = sigmoid(gate);
  return {gradient * up * (open * fma(gate, Vec(1) - open, Vec(1))), gradient * gate * open};
}

SAMESTEP_INLINE GatedGradient glu_gradient(Activation activation, Vec gate, Vec up, Vec gradient) {
  if (activation != Activation::kGeGlu) return gated_silu_gradient(gate, up, gradient);
  const Vec open = gelu_share(gate);
  const Vec steepness = gate * fma(gate * gate, Vec(3 * kGeluCubic), Vec(kGeluLinear));
  return {gradient * up * (open * fma(steepness, Vec(1) - open, Vec(1))), gradient * gate * open};
}

}  // namespace samestep::cpu::SAMESTEP_ISA
