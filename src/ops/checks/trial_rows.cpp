#include <ATen/TensorOperators.h>

#include "core/error.h"
#include "ops/checks/trial.h"

// The ops that treat each row by itself.
namespace samestep {

void Trial::embed() {
  const Weight table = projection();
  results_["unpack"] = ops_.unpack(table);
  differentiate("embed", ops_.embed(random_ids(), table));
}

void Trial::linear() {
  const Weight weight = projection();
  const Weight bias = held({sizes_.outputs});
  const Tensor residual = input(sizes_.outputs);
  differentiate("linear", ops_.linear(input(sizes_.inputs), weight, &bias, residual));
}

void Trial::project(const std::string& name, int64_t outputs,
                    std::optional<Activation> activation) {
  const Linear layer = adapted_layer(matrix({outputs, sizes_.inputs}), activation);
  const Tensor residual = activation ? Tensor() : input(outputs);
  differentiate(name, ops_.project(activation_input(sizes_.inputs, 0.5), layer, residual,
                                   activation ? ops_.activation_type() : at::kFloat));
}

void Trial::geglu() { project("projection with GeGLU", 2 * sizes_.outputs, Activation::kGeGlu); }

void Trial::fused_projections() {
  project("projection", sizes_.outputs, {});
  project("projection with SwiGLU", 2 * sizes_.outputs, Activation::kSwiGlu);
  project("projection with squared ReLU", sizes_.outputs, Activation::kSquaredRelu);
}

void Trial::fp32_linear() {
  const Weight router = matrix({sizes_.experts, sizes_.inputs}, Precision::kFloat32);
  differentiate("FP32 linear", ops_.linear(activation_input(sizes_.inputs), router, nullptr, {}));
}

void Trial::linear_by_head() {
  for (const auto& [heads, outputs] : {std::pair{int64_t{2}, kHeadRowMultiple}, {1, 5}}) {
    for (const Summed summed : {Summed::kInputs, Summed::kOutputs}) {
      const bool is_linear = summed == Summed::kInputs;
      const Weight weight = matrix({heads * outputs, sizes_.inputs});
      const Tensor x = inputs_.emplace_back(
          activations({heads, rows_, is_linear ? sizes_.inputs : outputs}).requires_grad_());
      differentiate(concat(is_linear ? "" : "transposed ", "linear of ", heads, " heads"),
                    ops_.linear_by_head(x, weight, summed));
    }
  }
}

void Trial::rms_norm() {
  const Weight gain = held({sizes_.inputs});
  const auto [normalised, residual] = ops_.branch(input(sizes_.inputs), gain, kEps);
  results_["rms_norm"] = normalised.detach();
  // Its value is the residual's, and its gradient reaches both.
  differentiate("branch", residual + (normalised - normalised.detach()));
  const Weight gains = held({3 * sizes_.inputs});
  differentiate("grouped rms_norm", ops_.rms_norm(input(3 * sizes_.inputs), gains, 3, kEps));
}

void Trial::head_norm_and_rope() {
  const AttentionShape& shape = sizes_.attention;
  const Tensor positions = (random({rows_}).abs() * 1e5).to(at::kLong);
  const Tensor table = ops_.rope_table(positions, random({shape.head_dim / 2}));
  results_["rope_table"] = table;
  const auto prepare = [&](const std::string& name, bool has_norm, const Tensor& rope_table) {
    const auto norm = [&] { return has_norm ? held({shape.head_dim}) : Weight{}; };
    const HeadSteps steps{norm(), norm(), kEps, rope_table};
    differentiate(name, ops_.prepare_heads(activation_input(shape.width()), shape, steps));
  };
  prepare("head_norm", true, {});
  prepare("rope", false, table);
  prepare("head_norm and rope", true, table);
  prepare("partial rope", true, ops_.rope_table(positions, random({ceil_div(shape.head_dim, 8)})));
}

void Trial::activate() {
  const auto leaf = [&](int64_t width) {
    return inputs_.emplace_back(representable({rows_, width}).requires_grad_());
  };
  differentiate("swiglu", ops_.activate(leaf(2 * sizes_.outputs) * 8, Activation::kSwiGlu));
  differentiate("squared_relu", ops_.activate(leaf(sizes_.outputs), Activation::kSquaredRelu));
}

void Trial::gates() {
  for (const Gate kind : {Gate::kSigmoid, Gate::kSilu}) {
    for (const int64_t width : {int64_t{1}, sizes_.outputs}) {
      const Tensor x = activation_input(sizes_.outputs);
      differentiate(concat(kind == Gate::kSilu ? "SiLU" : "sigmoid", " gate of width ", width),
                    ops_.gate(x, activation_input(width, 8), kind));
    }
  }
}

void Trial::gelu_gate_and_cap() {
  const Tensor x = activation_input(sizes_.outputs);
  differentiate("GELU gate", ops_.gate(x, activation_input(sizes_.outputs, 8), Gate::kGelu));
  differentiate("soft cap", ops_.soft_cap(input(sizes_.outputs) * 100, 30));
}

void Trial::eight_bit_linear() {
  quantised(WeightFormat::kBlockFp8, "block FP8");
  quantised(WeightFormat::kMxFp8, "MXFP8");
}

void Trial::quantised(WeightFormat format, const std::string& name) {
  const c10::NoGradGuard no_gradients;
  Weight weight;
  // Of several sizes, so that no two scales are alike.
  const Tensor sizes = ops_.upload((random_on_host({sizes_.inputs}).cumsum(0) * 0.2).exp());
  ops_.pack_as(random({sizes_.outputs, sizes_.inputs}) * sizes, format, weight);
  results_[name + " weights"] = ops_.unpack(weight);
  results_[name + " embed"] = ops_.embed(random_ids(), weight);
  for (const int64_t rows : {int64_t{1}, rows_}) {
    results_[concat(name, " linear of ", rows, " rows")] =
        ops_.linear(as_activations(random({rows, sizes_.inputs}) / sizes), weight, nullptr, {});
  }
}

}  // namespace samestep
