#include "moe/balance.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "ops/autograd.h"
#include "parallel/collectives.h"

namespace samestep {
namespace {

// [rows, experts], with a 1 for each choice.
Tensor one_hot(const Tensor& ids, const Tensor& logits) {
  return logits.new_zeros(logits.sizes()).scatter_(1, ids, 1);
}

// `choices_of` gives a layer's choices as one_hot does.
template <class Choices>
ExpertLoad count_choices(const RoutingTrace& trace, const Tensor& members, int64_t experts,
                         const Choices& choices_of) {
  const Tensor readers = members.sum(0, /*keepdim=*/false, at::kDouble);
  const Tensor counts = readers.new_zeros({std::ssize(trace), experts});
  for (int64_t layer = 0; layer < std::ssize(trace); ++layer) {
    if (!trace[layer].logits.defined()) continue;
    counts[layer].copy_(readers.matmul(choices_of(trace[layer]).to(at::kDouble)));
  }
  return {experts, to_vector<double>(counts)};
}

Tensor probabilities(const Tensor& logits, Scoring scoring) {
  if (scoring == Scoring::kSoftmax) return logits.softmax(1);
  const Tensor scores = logits.sigmoid();
  return scores / (scores.sum(1, /*keepdim=*/true) + kRoutingEpsilon);
}

}  // namespace

ExpertLoad load_of(const RoutingTrace& trace, const Tensor& members, int64_t experts) {
  return count_choices(trace, members, experts,
                       [](const LayerRouting& layer) { return one_hot(layer.ids, layer.logits); });
}

// As in Megatron, this is the router's own top-k, ignoring any expert bias or router replay.
Tensor BalanceLoss::choices(const Tensor& logits) const {
  const c10::NoGradGuard no_gradients;
  return one_hot(ops_.route(logits, shape_.routing, {}).ids, logits);
}

ExpertLoad BalanceLoss::router_choices(const RoutingTrace& trace, const Tensor& members) const {
  return count_choices(trace, members, shape_.experts,
                       [&](const LayerRouting& layer) { return choices(layer.logits); });
}

// Given the counts, the loss is linear in the probabilities. These are its [rows, experts] factors.
Tensor BalanceLoss::coefficients(int64_t layer, const Tensor& logits, const Tensor& members) const {
  const bool whole_batch = terms_.scope == BalanceScope::kBatch;
  const auto of_batch = [&] {
    return ops_.upload(at::tensor(
        at::ArrayRef<double>(terms_.router_choices.of_layer(layer).data(), shape_.experts)));
  };
  const Tensor counts =
      whole_batch ? of_batch().expand({members.size(0), -1})
                  : sum_over(context_, members.matmul(choices(logits))).detach().to(at::kDouble);
  const Tensor tokens = counts.sum(1, /*keepdim=*/true) / shape_.routing.top_k;
  const Tensor by_sample = counts * logits.size(1) / (tokens.square() * shape_.routing.top_k);
  return members.t().matmul((by_sample / (whole_batch ? 1 : terms_.samples)).to(at::kFloat));
}

double BalanceLoss::differentiate(RoutingTrace& trace, const Tensor& members) const {
  const c10::AutoGradMode gradients(true);
  std::vector<Tensor> losses;
  for (int64_t layer = 0; layer < std::ssize(trace); ++layer) {
    if (!trace[layer].logits.defined()) continue;
    const Tensor logits = trace[layer].logits.detach().requires_grad_();
    const Tensor loss = (probabilities(logits, shape_.routing.scoring) *
                         coefficients(layer, trace[layer].logits, members))
                            .sum();
    backpropagate(loss * terms_.weight);
    trace[layer].logit_gradient = logits.grad();
    losses.push_back(loss.detach());
  }
  if (losses.empty()) return 0;
  double sum = 0;
  for (const double loss : to_vector<double>(at::stack(losses))) sum += loss;
  return sum / static_cast<double>(trace.size());
}

}  // namespace samestep
