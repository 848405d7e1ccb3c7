#include <ATen/TensorOperators.h>

#include <cmath>
#include <limits>

#include "core/error.h"
#include "ops/checks/trial.h"

// Routers and experts.
namespace samestep {

void Trial::routes() {
  for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid}) route(scoring);
}

void Trial::route(Scoring scoring) {
  RouterHints hints;
  if (scoring == Scoring::kSigmoid) hints.bias = random({sizes_.experts}).round() * 0.3;
  for (const bool renormalise : {false, true}) {
    const std::string name = concat(hints.bias.defined() ? "sigmoid" : "softmax", " route",
                                    renormalise ? ", renormalised" : "");
    // Few distinct logits, so that there are ties.
    const Tensor logits =
        inputs_.emplace_back((random({rows_, sizes_.experts}) * 3).round().requires_grad_());
    const Routes routes = ops_.route(logits, {sizes_.top_k, renormalise, scoring, 2.5F}, hints);
    results_[name + " ids"] = routes.ids.to(at::kFloat);
    // With one choice renormalised, the weights alone would have only rounding for a gradient.
    differentiate(name, routes.weights + logits.narrow(1, 0, sizes_.top_k));
    hints.replayed = routes.ids.masked_fill(random({rows_, 1}) < 0, -1);
  }
}

void Trial::grouped_route() {
  const Routing routing{sizes_.top_k, true, Scoring::kSigmoid, 1, 5, 2};
  const int64_t experts = routing.groups * (sizes_.top_k + 1);
  const Routes routes = ops_.route(random({rows_, experts}), routing, {random({experts}) / 4});
  results_["grouped route ids"] = routes.ids.to(at::kFloat);
  results_["grouped route"] = routes.weights.detach();
}

// As on the second of two ranks, where tokens have any number of choices, or none.
Tensor Trial::on_second_rank(const Tensor& choices) {
  const Tensor absent = random(choices.sizes()).gt(0.5).cumsum(1) > 0;
  return (choices + sizes_.experts).masked_fill(absent, -1);
}

void Trial::all_experts() {
  experts(Activation::kSwiGlu, "experts with SwiGLU");
  experts(Activation::kSquaredRelu, "experts with squared ReLU");
  held_experts("experts of one rank", on_second_rank(random_choices()));
  held_experts("experts among another rank's", random_choices().add(sizes_.experts / 2));
  adapted_experts();
}

void Trial::experts(Activation activation, const std::string& name) {
  const Routes routes{random_choices(), input(sizes_.top_k)};
  const ExpertWeights weights{
      activation,
      matrix({first_projections(activation) * sizes_.experts, sizes_.expert_width, sizes_.inputs}),
      matrix({sizes_.experts, sizes_.inputs, sizes_.expert_width})};
  results_["unpack a stack"] = ops_.unpack(weights.down);
  const Tensor residual = input(sizes_.inputs);
  differentiate(name,
                ops_.experts(activation_input(sizes_.inputs, 0.5), routes, weights, {}, residual));
}

void Trial::held_experts(const std::string& name, const Tensor& ids) {
  const Routes routes{ids, input(sizes_.top_k)};
  const ExpertWeights weights{
      Activation::kSquaredRelu, matrix({sizes_.experts, sizes_.expert_width, sizes_.inputs}),
      matrix({sizes_.experts, sizes_.inputs, sizes_.expert_width}), sizes_.experts, 2};
  differentiate(name, ops_.experts(input(sizes_.inputs) * 0.5, routes, weights, {}, {}));
}

void Trial::adapted_experts() {
  const int64_t count = sizes_.experts;
  const Routes routes{random_choices(), input(sizes_.top_k)};
  ExpertWeights weights{Activation::kSwiGlu,
                        matrix({2 * count, sizes_.expert_width, sizes_.inputs}),
                        matrix({count, sizes_.inputs, sizes_.expert_width})};
  add_adapters(weights);
  differentiate("experts with adapters",
                ops_.experts(activation_input(sizes_.inputs, 0.5), routes, weights, {}, {}));
}

// Sums are far from the limit, where a rounding would decide whether they have a gradient.
void Trial::clamped_experts() {
  const int64_t count = sizes_.experts;
  const Routes routes{random_choices().add(count / 2), input(sizes_.top_k)};
  ExpertWeights weights{Activation::kClampedSwiGlu,
                        matrix({2 * count, sizes_.expert_width, sizes_.inputs}),
                        matrix({count, sizes_.inputs, sizes_.expert_width}), 0, 2};
  weights.up_bias = held({2 * count, sizes_.expert_width, 1});
  weights.up_bias.values.add_(weights.up_bias.values.mul(0.6).round().mul(12));
  weights.down_bias = held({count, sizes_.inputs, 1});
  weights.down_bias.values.mul_(32);
  const Tensor x = activation_input(sizes_.inputs, 1 / std::sqrt(sizes_.inputs));
  differentiate("experts with biases and clamps", ops_.experts(x, routes, weights, {}, {}));
}

void Trial::sum_rows() {
  const Tensor rows = random_choices();
  const RowTerms terms{rows, on_second_rank(rows), random(rows.sizes())};
  const Tensor sums = results_["sum_rows"] = random({rows_, sizes_.inputs});
  ops_.sum_rows(random({sizes_.experts, sizes_.inputs}), terms, 2 * sizes_.experts, sums);
}

void Trial::bf16_experts() { frozen_experts(WeightFormat::kBfloat16); }

void Trial::eight_bit_experts() {
  frozen_experts(WeightFormat::kBlockFp8);
  frozen_experts(WeightFormat::kMxFp8);
}

Weight Trial::frozen(at::IntArrayRef shape, WeightFormat format) {
  Weight made;
  // Matrices of several sizes, so that their scales differ.
  const Tensor values = random_on_host(shape);
  ops_.pack_as(ops_.upload(values * (random_on_host({shape[0], 1, 1}) + 2) / 16), format, made);
  return made;
}

void Trial::frozen_experts(WeightFormat format) {
  const c10::NoGradGuard no_gradients;
  for (const Activation activation : {Activation::kSwiGlu, Activation::kSquaredRelu}) {
    const bool gated = activation == Activation::kSwiGlu;
    const ExpertShape shape{
        sizes_.experts, sizes_.inputs, sizes_.expert_width, {sizes_.top_k}, activation};
    ExpertWeights weights{
        activation,
        frozen({first_projections(activation) * shape.experts, shape.width, shape.hidden}, format),
        frozen({shape.experts, shape.hidden, shape.width}, format), gated ? 0 : shape.experts,
        gated ? 1 : 2};
    const Tensor choices = random_choices();
    const Routes routes{gated ? choices : on_second_rank(choices), random(choices.sizes())};
    const Tensor x = activations({rows_, shape.hidden});
    const auto run = [&](const ExpertTiles& tiles) {
      return ops_.experts(x, routes, weights, tiles, gated ? x.to(at::kFloat) : Tensor());
    };
    Tensor y = run(ops_.default_tiles(shape, format, rows_));
    for (const ExpertTiles& tiles :
         sizes_.every_tile ? ops_.tile_candidates(shape, format) : std::vector<ExpertTiles>()) {
      // No choice of tiles may change a bit.
      y.masked_fill_(run(tiles) != y, std::numeric_limits<float>::quiet_NaN());
    }
    results_[concat(name_of(format), gated ? " experts" : " experts of one rank")] = y;
    if (!gated) continue;
    add_adapters(weights);
    results_[concat(name_of(format), " experts with adapters")] =
        run(ops_.default_tiles(shape, format, rows_));
  }
}

}  // namespace samestep
