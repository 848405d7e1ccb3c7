#pragma once

#include "kernels/arguments.h"
#include "kernels/cpu/isa/simd.h"

namespace samestep::cpu::SAMESTEP_ISA {

SAMESTEP_INLINE Vec sigmoid(Vec x) { return Vec(1) / (Vec(1) + exp(Vec(0) - x)); }

SAMESTEP_INLINE Vec gated_silu(Vec gate, Vec up) { return gate * sigmoid(gate) * up; }

SAMESTEP_INLINE Vec gelu_share(Vec x) {
  return sigmoid(x * fma(x * x, Vec(kGeluCubic), Vec(kGeluLinear)));
}

SAMESTEP_INLINE Vec clamped_gate(Vec gate) { return at::vec::clamp_max(gate, Vec(kClampedLimit)); }
SAMESTEP_INLINE Vec clamped_up(Vec up) {
  return at::vec::clamp(up, Vec(-kClampedLimit), Vec(kClampedLimit)) + Vec(1);
}

// For any activation that has gates.
SAMESTEP_INLINE Vec glu(Activation activation, Vec gate, Vec up) {
  if (activation == Activation::kSwiGlu) return gated_silu(gate, up);
  if (activation == Activation::kGeGlu) return gate * gelu_share(gate) * up;
  return clamped_gate(gate) * sigmoid(clamped_gate(gate) * Vec(kClampedSlope)) * clamped_up(up);
}

SAMESTEP_INLINE Vec gate_value(Gate kind, Vec logit) {
  if (kind == Gate::kGelu) return logit * gelu_share(logit);
  return kind == Gate::kSilu ? logit * sigmoid(logit) : sigmoid(logit);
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

SAMESTEP_INLINE Vec zero_above_limit(Vec x, Vec gradient) {
  const Bits is_above = bits_of(Vec(kClampedLimit) - x) >> Bits(31);
  return from_bits(bits_of(gradient) & (Bits(-1) - is_above));
}

SAMESTEP_INLINE GatedGradient clamped_gradient(Vec gate, Vec up, Vec gradient) {
  const Vec slope(kClampedSlope);
  const GatedGradient parts =
      gated_silu_gradient(clamped_gate(gate) * slope, clamped_up(up), gradient);
  return {zero_above_limit(gate, parts.gate), zero_above_limit(up.abs(), parts.up / slope)};
}

SAMESTEP_INLINE GatedGradient glu_gradient(Activation activation, Vec gate, Vec up, Vec gradient) {
  if (activation == Activation::kSwiGlu) return gated_silu_gradient(gate, up, gradient);
  if (activation == Activation::kClampedSwiGlu) return clamped_gradient(gate, up, gradient);
  const Vec open = gelu_share(gate);
  const Vec steepness = gate * fma(gate * gate, Vec(3 * kGeluCubic), Vec(kGeluLinear));
  return {gradient * up * (open * fma(steepness, Vec(1) - open, Vec(1))), gradient * gate * open};
}

}  // namespace samestep::cpu::SAMESTEP_ISA
