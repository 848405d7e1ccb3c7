#include "ops/autograd.h"

#include <ATen/Context.h>
#include <ATen/ops/zeros.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include <utility>

namespace samestep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Closure : torch::CustomClassHolder {
  Tensor output;
  Backward backward;
  Recompute recompute;
};

Closure& closure_of(AutogradContext& context) {
  return static_cast<Closure&>(*context.saved_data["closure"].toCapsule());
}

struct Recorded : torch::autograd::Function<Recorded> {
  static Tensor forward(AutogradContext* context, at::TensorList /*inputs*/,
                        const Tensor& /*anchor*/, const c10::intrusive_ptr<Closure>& closure) {
    context->saved_data["closure"] = c10::IValue::make_capsule(closure);
    return std::move(closure->output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    Closure& closure = closure_of(*context);
    closure.recompute = nullptr;
    variable_list result = std::exchange(closure.backward, nullptr)(gradients[0].contiguous());
    result.resize(result.size() + 2);  // None for the anchor or the closure.
    return result;
  }
};

}  // namespace

Tensor record(Tensor output, at::TensorList inputs, Backward backward, Recompute recompute) {
  if (!c10::GradMode::is_enabled()) return output;
  static const Tensor kAnchor = at::zeros({}).requires_grad_();
  const auto closure = c10::make_intrusive<Closure>();
  closure->output = std::move(output);
  closure->backward = std::move(backward);
  closure->recompute = std::move(recompute);
  return Recorded::apply(inputs, kAnchor, closure);
}

Recompute saved(const Tensor& input) {
  auto* node = dynamic_cast<torch::autograd::CppNode<Recorded>*>(input.grad_fn().get());
  if (node != nullptr && closure_of(node->ctx_).recompute) return closure_of(node->ctx_).recompute;
  return [input] { return input; };
}

void backpropagate(const Tensor& output, const Tensor& gradient) {
  const c10::AutogradState before = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&] { c10::AutogradState::set_tls_state(before); });
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const at::NoTF32Guard exact;
  output.backward(gradient);
}

// index_select's backward adds with atomics on CUDA, and index's does on the CPU.
Tensor take_rows(const Tensor& x, const Tensor& rows) {
  if (x.is_cpu() || !x.requires_grad()) return x.index_select(0, rows);
  return x.index(c10::List<std::optional<Tensor>>{rows});
}

Tensor with_gradient_of(const Differentiable& function, const std::vector<Tensor>& inputs,
                        Tensor output) {
  return record(std::move(output), inputs, [function, inputs](const Tensor& gradient) {
    const c10::AutoGradMode on(true);
    std::vector<Tensor> leaves = inputs;
    for (Tensor& leaf : leaves) leaf = leaf.detach().requires_grad_();
    backpropagate(function(leaves).to(gradient.scalar_type()), gradient);
    for (Tensor& leaf : leaves) leaf = Tensor(leaf.grad());
    return leaves;
  });
}

Tensor checkpoint(const Differentiable& function, const std::vector<Tensor>& inputs) {
  const auto without_graph = [&] {
    const c10::NoGradGuard off;
    return function(inputs);
  };
  return with_gradient_of(function, inputs, without_graph());
}

}  // namespace samestep
