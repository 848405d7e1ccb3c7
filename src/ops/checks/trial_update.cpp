#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include "ops/checks/trial.h"

// The head and the optimizer.
namespace samestep {

// A draw within rounding of the border between two ids could rightly fall either way, so one that
// has a border just above it is moved well past.
std::vector<Draw> Trial::clear_draws(const Tensor& logits, const SamplingFilter& filter) {
  constexpr double kMargin = 1e-5;
  std::vector<Draw> probes;
  for (int64_t row = 0; row < rows_; row += ceil_div(rows_, 32)) {
    const double point = uniform() * (1 - 4 * kMargin);
    probes.insert(probes.end(), {{row, filter, point}, {row, filter, point + 2 * kMargin}});
  }
  const auto ends = Backend(ops_.precision()).draw(logits.cpu(), probes);
  std::vector<Draw> draws;
  for (size_t i = 0; i < probes.size(); i += 2) {
    draws.push_back(probes[i]);
    draws.back().uniform += ends[i].token == ends[i + 1].token ? kMargin : 3 * kMargin;
  }
  return draws;
}

void Trial::heads() {
  head({0.7, 1, 0}, "head");
  head({1.3, 0.8, sizes_.outputs / 2}, "filtered head");
}

void Trial::head(const SamplingFilter& filter, const std::string& name) {
  // On a grid, so that there are ties, which a filter must keep.
  const Tensor logits = (random({rows_, sizes_.outputs}) * 512).round() / 128;
  std::vector<Draw> draws = clear_draws(logits, filter);
  draws[0].filter.temperature = 0;
  std::vector<float> drawn;
  for (const auto& [token, logprob] : ops_.draw(logits, draws)) {
    drawn.insert(drawn.end(),
                 {static_cast<float>(token) / static_cast<float>(sizes_.outputs), logprob});
  }
  results_[name + " samples"] = at::tensor(drawn);
  const Tensor targets = random_ids();
  results_[name] = ops_.score(logits, targets, filter);
  ops_.differentiate_score(logits, targets, filter, random({rows_, 2}));
  results_[name + " gradient"] = logits;
}

void Trial::fused_head() {
  const Weight head = projection();
  const Tensor x = activations({rows_, sizes_.inputs}, 0.25);
  const Tensor targets = random_ids();
  results_["head's input gradient"] =
      ops_.differentiate_head(x, head, targets, {0.7}, random({rows_, 2}));
  results_["head's gradient"] = head.gradient;
}

void Trial::optimizer() {
  const std::vector<int64_t> shape{sizes_.outputs, sizes_.inputs};
  const AdamWState state{random(shape), random(shape), random(shape).abs()};
  const Tensor gradient = random(shape);
  results_["sum_of_squares"] = at::tensor(ops_.sum_of_squares(gradient));
  ops_.adamw({0.1, 0.9, 0.99, 1e-3, 0.2, 0.5, 3}, state, gradient);
  results_["adamw master"] = state.master;
  results_["adamw mean"] = state.mean;
  results_["adamw mean square"] = state.mean_square;
  results_["adamw gradient"] = gradient;

  Weight weight;
  const AdamWState halves = AdamWState::on(ops_.device(), gradient.numel(), &weight);
  halves.split(ops_, random(shape));
  ops_.adamw({0.1, 0.9, 0.99, 1e-3, 0.2, 0.5, 3}, halves, random(shape).view(-1));
  results_["adamw split master"] = halves.whole_master(ops_);
}

}  // namespace samestep
