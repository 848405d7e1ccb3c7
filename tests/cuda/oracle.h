#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

#include "cpp/dice.h"
#include "ops/backend.h"

// For holding emulated kernels against the portable ops.
namespace samestep::oracle {

inline const Backend& ops() {
  static const Backend kPortable(Precision::kBfloat16);
  return kPortable;
}

inline Tensor normal(at::IntArrayRef shape, Dice& dice) {
  return at::randn(shape, at::detail::createCPUGenerator(dice.between(0, 1 << 30)));
}

// What a kernel forgets to write, or reads too early, stays NaN.
inline Tensor poisoned(at::IntArrayRef shape) { return at::full(shape, NAN, at::kFloat); }

inline float* floats(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

inline Weight weight_of(const Tensor& values) {
  Weight weight;
  if (values.defined()) weight.shape = values.sizes().vec();
  weight.values = values;
  return weight;
}

// Within tolerance * (1 + |expected|). Infinities must be equal, and a NaN fails.
inline testing::AssertionResult close(const Tensor& actual, const Tensor& expected,
                                      double tolerance) {
  if (actual.sizes() != expected.sizes()) return testing::AssertionFailure() << "shapes differ";
  if (actual.to(expected.scalar_type()).allclose(expected, tolerance, tolerance))
    return testing::AssertionSuccess();
  const Tensor errors = actual.sub(expected).abs().masked_fill(actual.eq(expected), 0);
  return testing::AssertionFailure() << "off by " << errors.max().item<double>();
}

}  // namespace samestep::oracle
