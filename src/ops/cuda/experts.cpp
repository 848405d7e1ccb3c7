#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/sorted_choices.h"

namespace samestep::cuda {
namespace {

Projected project_up(const SortedChoices& sorted, const Tensor& x, const Linear& up) {
  // A block of scales is wider than most tiles, so quantising takes a pass of its own.
  const at::ScalarType type = is_quantised(up.weight.format) ? at::kFloat : at::kBFloat16;
  const Products products = sorted.products();
  return products.project({x, true}, up, {}, sorted.new_rows(products.outputs_of(up), type));
}

Tensor preactivations_of(const Platform& platform, const Tensor& x, const Routes& routes,
                         const ExpertLayers& layers, const ExpertTiles& tiles) {
  const c10::AutoGradMode keeps_them(true);
  const ExpertTiles fitted = Products::fit(platform, tiles, layers.up.weight.format);
  return project_up({platform, routes, layers, fitted}, x, layers.up).preactivations;
}

// The results are the experts' weighted sums.
Projected run_experts(const Platform& platform, const Tensor& x, const Routes& routes,
                      const ExpertLayers& layers, const ExpertTiles& tiles,
                      const Tensor& residual) {
  const WeightFormat format = layers.up.weight.format;
  const SortedChoices sorted(platform, routes, layers, Products::fit(platform, tiles, format));
  const Projected inner = project_up(sorted, x, layers.up);
  const Projected rows =
      sorted.products().project({inner.results}, layers.down, {}, sorted.new_rows(x.size(1)));
  return {sorted.sum_by_token(rows.results, routes.weights, residual, at::kFloat),
          inner.preactivations,
          {}};
}

}  // namespace

Routes CudaBackend::route(const Tensor& logits, const Routing& routing,
                          const RouterHints& hints) const {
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
  if (!platform_.takes(Path::kRouting, supports(arguments)))
    return Backend::route(logits, routing, hints);
  platform_.kernels.route(arguments, platform_.stream());
  return with_gradient(logits, routing, {ids, std::move(weights)});
}

Tensor CudaBackend::experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                            const ExpertTiles& tiles, const Tensor& residual) const {
  const ExpertLayers layers(weights);
  const bool is_eight_bit = is_quantised(weights.up.format);
  if (!platform_.takes(Path::kExperts, is_eight_bit || SortedChoices::take(routes, layers)) ||
      (is_eight_bit &&
       !platform_.takes(Path::kEightBitProducts, SortedChoices::take(routes, layers)))) {
    return Backend::experts(x, routes, weights, tiles, residual);
  }
  const Tensor input = plain_bf16(x);
  const Routes chosen{plain(routes.ids), plain(routes.weights)};
  // The host does not know how many choices are of held experts, so buffers have room for all. They
  // would be mostly empty, and backward runs the first product again rather than keep one.
  const bool recomputes = weights.shares > 1 && routes.ids.size(1) > 1;
  Projected y = [&] {
    const c10::AutoGradMode keeps(c10::GradMode::is_enabled() && !recomputes);
    return run_experts(platform_, input, chosen, layers, tiles, plain(residual));
  }();
  if (!c10::GradMode::is_enabled()) return y.results;
  std::vector sources{x, routes.weights};
  if (residual.defined()) sources.push_back(residual);
  if (!platform_.takes(Path::kExpertGradients)) {
    const auto portable = [=, this](const std::vector<Tensor>& inputs) {
      return Backend::experts(inputs[0], {chosen.ids, inputs[1]}, weights, tiles,
                              inputs.size() > 2 ? inputs[2] : Tensor());
    };
    return with_gradient_of(portable, sources, std::move(y.results));
  }
  auto backward = [=, this, type = x.scalar_type(), sums = y.preactivations,
                   count = sources.size()](const Tensor& dy) {
    Gradients gradients = differentiate_experts(
        platform_, input, type, chosen, layers,
        recomputes ? preactivations_of(platform_, input, chosen, layers, tiles) : sums, dy);
    gradients.resize(count, dy);  // The residual's, if there is one.
    return gradients;
  };
  return record(std::move(y.results), sources, std::move(backward));
}

void CudaBackend::sum_rows(const Tensor& rows, const RowTerms& terms, int64_t experts,
                           const Tensor& into) const {
  const Tensor source = plain(rows);
  const RowTerms packed{plain(terms.rows), plain(terms.ids), plain(terms.weights)};
  const SumRows arguments{.rows = platform_.data(source),
                          .indices = platform_.data<int64_t>(packed.rows),
                          .ids = platform_.data<int64_t>(packed.ids),
                          .weights = platform_.data(packed.weights),
                          .sums = platform_.data(into),
                          .tokens = into.size(0),
                          .top_k = terms.ids.size(1),
                          .width = into.size(1),
                          .experts = experts};
  if (!platform_.takes(Path::kSumRows, supports(arguments)))
    return Backend::sum_rows(rows, terms, experts, into);
  platform_.kernels.sum_rows(arguments, platform_.stream());
}

}  // namespace samestep::cuda
