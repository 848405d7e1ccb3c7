#include "moe/balance.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

namespace samestep {
namespace {

// [rows, experts], with a 1 for each choice.
Tensor one_hot(const Tensor& ids, const Tensor& logits) {
  return logits.new_zeros(logits.sizes()).scatter_(1, ids, 1);
}

// [layers, experts], from a function that gives each layer's one_hot.
template <class Choices>
Tensor count_choices(const RoutingTrace& trace, const Tensor& members, const Choices& choices_of) {
  const Tensor readers = members.sum(0, /*keepdim=*/false, at::kDouble);
  std::vector<Tensor> counts;
  for (const LayerRouting& layer : trace) {
    counts.push_back(readers.matmul(choices_of(layer).to(at::kDouble)));
  }
  return at::stack(counts);
}

void accumulate(Tensor& total, const Tensor& more) {
  if (more.defined()) total = total.defined() ? total + more : more;
}

Tensor probabilities(const Tensor& logits, Scoring scoring) {
  if (scoring == Scoring::kSoftmax) return logits.softmax(1);
  const Tensor scores = logits.sigmoid();
  return scores / (scores.sum(1, /*keepdim=*/true) + kRoutingEpsilon);
}

}  // namespace

void ExpertLoad::add(const RoutingTrace& trace, const Tensor& members) {
  accumulate(counts_, count_choices(trace, members, [](const LayerRouting& layer) {
               return one_hot(layer.ids, layer.logits);
             }));
}

ExpertLoad& ExpertLoad::operator+=(const ExpertLoad& other) {
  accumulate(counts_, other.counts_);
  return *this;
}

Metrics ExpertLoad::metrics() const {
  if (!counts_.defined()) return {};
  const Tensor loads = counts_ / counts_.mean(1, /*keepdim=*/true);
  return {{"moe/max_expert_load", loads.max().item<double>()},
          {"moe/min_expert_load", loads.min().item<double>()},
          {"moe/idle_expert_fraction", (counts_ == 0).mean(at::kDouble).item<double>()}};
}

Tensor ExpertLoad::shortfall_signs(int64_t layer) const {
  const Tensor counts = counts_[layer];
  return (counts.sum() - counts * counts.numel()).sign().to(at::kFloat);  // Exact, unlike a mean.
}

// As in Megatron, these are the router's own favourites, whatever a bias or a replay made it take.
Tensor BalanceLoss::choices(const Tensor& logits) const {
  const c10::NoGradGuard no_gradients;
  return one_hot(ops_.route(logits, routing_, {}).ids, logits);
}

void BalanceLoss::count(const RoutingTrace& trace, const Tensor& members) {
  accumulate(counts_, count_choices(trace, members, [&](const LayerRouting& layer) {
               return choices(layer.logits);
             }));
}

// Given the counts, the loss is linear in the probabilities. These are its [rows, experts] factors.
Tensor BalanceLoss::prices(int64_t layer, const Tensor& logits, const Tensor& members) const {
  const bool whole_batch = scope_ == BalanceScope::kBatch;
  const Tensor counts = whole_batch ? counts_[layer].expand({members.size(0), -1})
                                    : members.matmul(choices(logits)).to(at::kDouble);
  const Tensor tokens = counts.sum(1, /*keepdim=*/true) / routing_.top_k;
  const Tensor by_sample = counts * logits.size(1) / (tokens.square() * routing_.top_k);
  return members.t().matmul((by_sample / (whole_batch ? 1 : samples_)).to(at::kFloat));
}

double BalanceLoss::differentiate(RoutingTrace& trace, const Tensor& members, double weight) const {
  const c10::AutoGradMode gradients(true);
  double sum = 0;
  for (int64_t layer = 0; layer < std::ssize(trace); ++layer) {
    const Tensor logits = trace[layer].logits.detach().requires_grad_();
    const Tensor loss =
        (probabilities(logits, routing_.scoring) * prices(layer, trace[layer].logits, members))
            .sum();
    (loss * weight).backward();
    trace[layer].logit_gradient = logits.grad();
    sum += loss.item<double>();
  }
  return sum / static_cast<double>(trace.size());
}

}  // namespace samestep
