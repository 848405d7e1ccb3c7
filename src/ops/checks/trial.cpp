#include "ops/checks/trial.h"

#include <ATen/TensorOperators.h>
#include <c10/core/InferenceMode.h>

#include <array>

#include "core/error.h"
#include "ops/autograd.h"

namespace samestep {

Results Trial::run(std::span<const CheckedOp> ops) && {
  const c10::InferenceMode off(false);  // Which also turns gradients on.
  for (const CheckedOp op : ops) exercise(op);
  for (auto& [name, result] : results_) result = result.cpu();
  return std::move(results_);
}

void Trial::exercise(CheckedOp op) {
  // In the order of CheckedOp.
  static constexpr std::array kExercises{&Trial::embed,
                                         &Trial::linear,
                                         &Trial::rms_norm,
                                         &Trial::head_norm_and_rope,
                                         &Trial::activate,
                                         &Trial::attention,
                                         &Trial::routes,
                                         &Trial::all_experts,
                                         &Trial::sum_rows,
                                         &Trial::mamba,
                                         &Trial::delta_rule,
                                         &Trial::gates,
                                         &Trial::eight_bit_linear,
                                         &Trial::heads,
                                         &Trial::optimizer,
                                         &Trial::fused_projections,
                                         &Trial::cached_attention,
                                         &Trial::geglu,
                                         &Trial::sinks,
                                         &Trial::linear_by_head,
                                         &Trial::grouped_route,
                                         &Trial::clamped_experts,
                                         &Trial::gelu_gate_and_cap,
                                         &Trial::fp32_linear,
                                         &Trial::fused_head,
                                         &Trial::bf16_experts,
                                         &Trial::eight_bit_experts,
                                         &Trial::cached_mamba,
                                         &Trial::released_store};
  if (op != CheckedOp::kDecodeStep) (this->*kExercises.at(static_cast<size_t>(op)))();
}

Tensor Trial::random_ids() { return (random({rows_}).abs() * (sizes_.outputs - 1)).to(at::kLong); }

Tensor Trial::input(int64_t width) {
  return inputs_.emplace_back(random({rows_, width}).requires_grad_());
}

// Values that the precision holds, for what a backend may round on its way back.
Tensor Trial::representable(at::IntArrayRef shape) {
  return random(shape).to(stored_type(format_of(ops_.precision()))).to(at::kFloat);
}

Tensor Trial::activation_input(int64_t width, double size) {
  return inputs_.emplace_back(activations({rows_, width}, size).requires_grad_());
}

Weight Trial::projection() { return matrix({sizes_.outputs, sizes_.inputs}); }

// Keeps an output, and the gradients of all that was made for it.
void Trial::differentiate(const std::string& op, const Tensor& output) {
  backpropagate(output, representable(output.sizes()).to(output.scalar_type()));
  results_[op] = output.detach();
  int64_t index = 0;
  for (const Tensor& x : std::exchange(inputs_, {}))
    results_[concat(op, " gradient ", index++)] = x.grad();
  for (const Tensor& total : std::exchange(gradients_, {}))
    results_[concat(op, " gradient ", index++)] = total;
}

}  // namespace samestep
