#include "ops/checks/self_check.h"

#include "core/error.h"
#include "ops/checks/trial.h"

namespace samestep {
namespace {

constexpr double kTolerance = 2e-5;  // Of a result's largest magnitude.
// In BF16, experts and adapters round what they have themselves computed, and so may attention's
// backward pass. A last-bit difference before that rounding can become a whole BF16 step after it.
constexpr double kToleranceAfterRounding = 0x1p-7;

bool agree(const Tensor& actual, const Tensor& expected, double tolerance) {
  const auto magnitude = expected.masked_fill(expected.isinf(), 0).abs().max().item<double>();
  const double rounding = actual.scalar_type() == at::kBFloat16 ? 0x1p-8 : 0;
  return actual.sizes() == expected.sizes() &&
         actual.to(expected.scalar_type()).allclose(expected, rounding, tolerance * magnitude);
}

std::string compare(const Backend& backend, std::span<const CheckedOp> ops, const CheckSizes& sizes,
                    const std::function<double(const std::string& name)>& tolerance_of) {
  const Results actual = Trial(backend, sizes, backend.activation_type()).run(ops);
  const Backend portable(backend.precision());
  std::string faults;
  for (const auto& [name, expected] : Trial(portable, sizes, backend.activation_type()).run(ops)) {
    if (!agree(actual.at(name), expected, tolerance_of(name))) {
      faults += concat("\n  ", name, " differs");
    }
  }
  return faults;
}

}  // namespace

std::string compare_with_portable(const Backend& backend, const CheckSizes& sizes) {
  std::vector<CheckedOp> ops;
  for (int op = 0; op <= static_cast<int>(CheckedOp::kGeluGateAndCap); ++op) {
    ops.push_back(static_cast<CheckedOp>(op));
  }
  return compare(backend, ops, sizes, [&](const std::string& name) {
    const bool has_two_products = name.starts_with("experts") || name.starts_with("projection");
    const bool rounds_twice =
        (has_two_products && backend.precision() == Precision::kBfloat16) ||
        (name.starts_with("attention") && name.find(" gradient") != std::string::npos &&
         backend.rounds_attention_gradients());
    return rounds_twice ? kToleranceAfterRounding : kTolerance;
  });
}

std::string compare_with_portable(const Backend& backend, CheckedOp op, const CheckSizes& sizes,
                                  double tolerance) {
  return compare(backend, {&op, 1}, sizes, [=](const std::string& /*name*/) { return tolerance; });
}

}  // namespace samestep
