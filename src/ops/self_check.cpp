#include "ops/self_check.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>

#include <deque>
#include <map>

#include "core/error.h"
#include "core/random.h"
#include "ops/backend.h"
#include "ops/portable_backend.h"

namespace samestep {
namespace {

constexpr double kTolerance = 2e-5;  // Of a result's largest magnitude.
// In BF16, experts round what they have themselves computed. A last-bit difference before that
// rounding can become a whole BF16 step after it.
constexpr double kExpertToleranceInBf16 = 0x1p-7;
constexpr float kEps = 1e-5F;

// Feeds one backend a fixed series of inputs, and keeps all that comes out.
class Trial {
 public:
  Trial(const Backend& backend, const CheckSizes& sizes)
      : ops_(backend),
        sizes_(sizes),
        rows_(sizes.prompt_rows + 2 * sizes.continuation_rows),
        key_(sizes.seed) {}

  std::map<std::string, Tensor> run() && {
    const c10::InferenceMode off(false);  // Which also turns gradients on.
    products();
    row_ops();
    attention();
    experts();
    head({0.7, 1, 0}, "head");
    head({1.3, 0.8, sizes_.outputs / 2}, "filtered head");
    optimizer();
    return std::move(results_);
  }

 private:
  // Not torch's generator, whose stream belongs to the user.
  Tensor random(at::IntArrayRef shape) {
    Tensor values = at::empty(shape, at::kFloat);
    const RandomKey key = key_.child(draws_++);
    float* data = values.data_ptr<float>();
    for (int64_t i = 0; i < values.numel(); ++i) {
      data[i] = static_cast<float>(2 * key.child(i).uniform() - 1);
    }
    return values;
  }

  Tensor random_ids() { return (random({rows_}).abs() * (sizes_.outputs - 1)).to(at::kLong); }

  Tensor input(int64_t width) {
    return inputs_.emplace_back(random({rows_, width}).requires_grad_());
  }

  const Weight& weight(at::IntArrayRef shape) {
    Weight& made = weights_.emplace_back();
    ops_.pack(random(shape), made);
    made.gradient = random(shape);  // Backward must add to it.
    return made;
  }

  const Weight& matrix() { return weight({sizes_.outputs, sizes_.inputs}); }

  // Keeps an output, and the gradients of all that was made for it.
  void differentiate(const std::string& op, const Tensor& output) {
    output.backward(random(output.sizes()));
    results_[op] = output.detach();
    int64_t index = 0;
    for (const Tensor& x : inputs_) results_[concat(op, " gradient ", index++)] = x.grad();
    for (const Weight& w : weights_) results_[concat(op, " gradient ", index++)] = w.gradient;
    inputs_.clear();
    weights_.clear();
  }

  void products() {
    const Weight& table = matrix();
    results_["unpack"] = ops_.unpack(table);
    differentiate("embed", ops_.embed(random_ids(), table));
    const Weight& projection = matrix();
    const Weight& bias = weight({sizes_.outputs});
    const Tensor residual = input(sizes_.outputs);
    differentiate("linear", ops_.linear(input(sizes_.inputs), projection, &bias, residual));
  }

  void row_ops() {
    const AttentionShape& shape = sizes_.attention;
    const Weight& gain = weight({sizes_.inputs});
    differentiate("rms_norm", ops_.rms_norm(input(sizes_.inputs), gain, kEps));
    const Weight& queries = weight({shape.head_dim});
    const Weight& keys = weight({shape.head_dim});
    differentiate("head_norm", ops_.head_norm(input(shape.width()), shape, queries, keys, kEps));
    const Tensor turns = random({rows_, shape.head_dim});
    differentiate("rope", ops_.rope(input(shape.width()), shape, turns));
    differentiate("swiglu", ops_.swiglu(input(2 * sizes_.outputs) * 8));
  }

  void attention() {
    AttentionLayout layout;
    layout.add_prompt(sizes_.prompt_rows);
    layout.add_continuation(sizes_.continuation_rows);
    layout.add_continuation(sizes_.continuation_rows);
    const Tensor qkv = input(sizes_.attention.width()) * 2;
    differentiate("attention", ops_.attention(qkv, sizes_.attention, layout, {}));
  }

  void experts() {
    for (const bool renormalise : {false, true}) {
      // Few distinct logits, so that there are ties.
      const Tensor logits =
          inputs_.emplace_back((random({rows_, sizes_.experts}) * 3).round().requires_grad_());
      const Routes routes = ops_.route(logits, {sizes_.top_k, renormalise});
      results_[concat("route ids ", renormalise)] = routes.ids.to(at::kFloat);
      // With one choice renormalised, the weights alone would have only rounding for a gradient.
      differentiate(concat("route ", renormalise),
                    routes.weights + logits.narrow(1, 0, sizes_.top_k));
    }
    const Routes routes{results_.at("route ids 0").to(at::kLong), input(sizes_.top_k)};
    const Weight& gate_up = weight({2 * sizes_.experts, sizes_.expert_width, sizes_.inputs});
    const Weight& down = weight({sizes_.experts, sizes_.inputs, sizes_.expert_width});
    results_["unpack a stack"] = ops_.unpack(down);
    const Tensor residual = input(sizes_.inputs);
    differentiate("experts",
                  ops_.experts(input(sizes_.inputs) * 0.5, routes, gate_up, down, residual));
  }

  void head(const SamplingFilter& filter, const std::string& name) {
    const Weight& table = matrix();
    const Tensor hidden = input(sizes_.inputs) * 0.25;
    std::vector<Draw> draws(rows_);
    for (int64_t row = 0; row < rows_; ++row)
      draws[row] = {row, filter, key_.child(draws_++).uniform()};
    draws[0].filter.temperature = 0;
    std::vector<float> drawn;
    for (const auto& [token, logprob] : ops_.sample(hidden.detach(), table, draws)) {
      drawn.insert(drawn.end(),
                   {static_cast<float>(token) / static_cast<float>(sizes_.outputs), logprob});
    }
    results_[name + " samples"] = at::tensor(drawn);
    differentiate(name, ops_.logprobs(hidden, table, random_ids(), filter, rows_ / 2 + 1));
  }

  void optimizer() {
    const std::vector<int64_t> shape{sizes_.outputs, sizes_.inputs};
    const AdamWState state{random(shape), random(shape), random(shape).abs()};
    const Tensor gradient = random(shape);
    results_["sum_of_squares"] = at::tensor(ops_.sum_of_squares(gradient));
    ops_.adamw({0.1, 0.9, 0.99, 1e-3, 0.2, 0.5, 3}, state, gradient);
    results_["adamw master"] = state.master;
    results_["adamw mean"] = state.mean;
    results_["adamw mean square"] = state.mean_square;
    results_["adamw gradient"] = gradient;
  }

  const Backend& ops_;
  const CheckSizes& sizes_;
  int64_t rows_;
  RandomKey key_;
  int64_t draws_ = 0;
  std::vector<Tensor> inputs_;
  std::deque<Weight> weights_;
  std::map<std::string, Tensor> results_;
};

bool agree(const Tensor& actual, const Tensor& expected, double tolerance) {
  const auto magnitude = expected.masked_fill(expected.isinf(), 0).abs().max().item<double>();
  return actual.sizes() == expected.sizes() && actual.allclose(expected, 0, tolerance * magnitude);
}

}  // namespace

std::string compare_with_portable(const Backend& backend, const CheckSizes& sizes) {
  const auto actual = Trial(backend, sizes).run();
  const auto portable = make_portable_backend(backend.precision());
  std::string faults;
  for (const auto& [name, expected] : Trial(*portable, sizes).run()) {
    const bool rounds_twice =
        name.starts_with("experts") && backend.precision() == Precision::kBfloat16;
    const double tolerance = rounds_twice ? kExpertToleranceInBf16 : kTolerance;
    if (!agree(actual.at(name), expected, tolerance)) faults += concat("\n  ", name, " differs");
  }
  return faults;
}

}  // namespace samestep
