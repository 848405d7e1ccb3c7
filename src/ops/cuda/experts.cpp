#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/grouped_experts.h"

namespace samestep::cuda {

Routes CudaBackend::route(const Tensor& logits, const Routing& routing,
                          const RouterHints& hints) const {
  if (!paths_.has(Path::kRouting)) return Backend::route(logits, routing, hints);
  const Tensor scores = plain(logits);
  const Tensor replayed = plain(hints.replayed);
  const Tensor ids = platform_.empty({logits.size(0), routing.top_k}, at::kLong);
  Tensor weights = platform_.empty(ids.sizes());
  const RouteArguments arguments{platform_.data(scores),
                                 platform_.data(hints.bias),
                                 platform_.data<int64_t>(replayed),
                                 platform_.data<int64_t>(ids),
                                 platform_.data(weights),
                                 logits.size(0),
                                 logits.size(1),
                                 routing};
  if (!platform_.accepts(supports(arguments))) return Backend::route(logits, routing, hints);
  platform_.kernels.route(arguments, platform_.stream());
  return with_gradient(logits, routing, {ids, std::move(weights)});
}

// The sampler and the trainer share the fused forward kernel. Backward uses grouped products.
Tensor CudaBackend::experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                            const ExpertTiles& tiles, const Tensor& residual) const {
  const bool grouped = paths_.has(Path::kGroupedExperts) &&
                       platform_.accepts(GroupedExperts::takes(routes, weights));
  const auto portable = [&] { return Backend::experts(x, routes, weights, tiles, residual); };
  if (!grouped && c10::GradMode::is_enabled()) return portable();
  const Tensor input = plain(x);
  const Routes chosen{plain(routes.ids), plain(routes.weights), routes.present};
  Tensor y = fused_experts(input, chosen, weights, tiles, plain(residual));
  if (!y.defined()) {
    if (!grouped) return portable();
    const c10::NoGradGuard no_gradients;
    y = GroupedExperts(*this, products_, chosen, weights).forward(input);
    if (residual.defined()) y.add_(residual);
  }
  std::vector inputs{x, routes.weights};
  if (residual.defined()) inputs.push_back(residual);
  auto backward = [this, input, chosen, weights, count = inputs.size()](const Tensor& dy) {
    Gradients gradients = GroupedExperts(*this, products_, chosen, weights).backward(input, dy);
    gradients.resize(count, dy);  // The residual's, if there is one.
    return gradients;
  };
  return record(std::move(y), inputs, std::move(backward));
}

Tensor CudaBackend::fused_experts(const Tensor& x, const Routes& routes,
                                  const ExpertWeights& weights, const ExpertTiles& tiles,
                                  const Tensor& residual) const {
  const WeightFormat format = weights.up.format;
  const Path path = is_quantised(format) ? Path::kFusedEightBitExperts : Path::kFusedExperts;
  if (!paths_.has(path) || format == WeightFormat::kFloat32 || weights.down.format != format ||
      weights.up_adapter || weights.down_adapter) {
    return {};
  }
  const auto matrices = [&](const Weight& weight) {
    return ExpertMatrices{platform_.data<void>(weight.values), platform_.data<void>(weight.scales)};
  };
  const std::vector<int64_t>& down = weights.down.shape;
  Tensor y = platform_.empty(x.sizes());
  ExpertArguments arguments{
      .x = platform_.data(x),
      .ids = platform_.data<int64_t>(routes.ids),
      .weights = platform_.data(routes.weights),
      .residual = platform_.data(residual),
      .y = platform_.data(y),
      .tokens = x.size(0),
      .shape = {down[0], down[1], down[2], {routes.ids.size(1)}, weights.activation},
      .first = weights.first,
      .shares = weights.shares,
      .format = format,
      .up = matrices(weights.up),
      .down = matrices(weights.down)};
  if (!platform_.accepts(supports(arguments))) return {};
  const Tensor scratch = platform_.empty({scratch_bytes(arguments)}, at::kByte);
  arguments.scratch = platform_.data<void>(scratch);
  const int64_t shared_bytes = platform_.card.shared_bytes;
  platform_.kernels.experts(arguments, fit_tiles(tiles, format, shared_bytes), platform_.stream());
  return y;
}

void CudaBackend::sum_rows(const Tensor& rows, const RowTerms& terms, int64_t experts,
                           const Tensor& into) const {
  if (!paths_.has(Path::kSumRows)) return Backend::sum_rows(rows, terms, experts, into);
  const Tensor source = plain(rows);
  const RowTerms packed{plain(terms.rows), plain(terms.ids), plain(terms.weights)};
  const SumRowsArguments arguments{platform_.data(source),
                                   platform_.data<int64_t>(packed.rows),
                                   platform_.data<int64_t>(packed.ids),
                                   platform_.data(packed.weights),
                                   platform_.data(into),
                                   into.size(0),
                                   terms.ids.size(1),
                                   into.size(1),
                                   experts};
  if (!platform_.accepts(supports(arguments))) return Backend::sum_rows(rows, terms, experts, into);
  platform_.kernels.sum_rows(arguments, platform_.stream());
}

}  // namespace samestep::cuda
