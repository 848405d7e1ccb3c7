#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <gtest/gtest.h>

#include <span>
#include <string>
#include <vector>

#include "dice.h"
#include "ops/backends.h"

namespace samestep {

// Every set but the portable one.
inline std::vector<std::string> kernel_names() {
  std::vector<std::string> names = backend_names();
  names.pop_back();
  return names;
}

#define SAMESTEP_FOR_EACH_KERNEL_SET(suite)                                    \
  INSTANTIATE_TEST_SUITE_P(Runnable, suite, testing::ValuesIn(kernel_names()), \
                           [](const auto& test) { return test.param; })

inline at::Tensor random_tensor(Dice& dice, at::IntArrayRef shape) {
  at::Tensor values = at::empty(shape, at::kFloat);
  for (float& value : std::span(values.data_ptr<float>(), values.numel())) {
    value = static_cast<float>(dice.uniform(-1, 1));
  }
  return values;
}

}  // namespace samestep
