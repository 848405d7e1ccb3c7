#include <ATen/ops/constant_pad_nd.h>

#include "ops/cuda/sorted_choices.h"

namespace samestep::cuda {
namespace {

// The backward pass of one of the experts' two products, given its outputs' gradient.
class ProductGradient {
 public:
  ProductGradient(const Platform& platform, const SortedChoices& sorted, const Linear& layer,
                  Rows d_outputs)
      : platform_(platform), sorted_(sorted), layer_(layer), d_outputs_(std::move(d_outputs)) {
    if (layer.adapters.empty()) return;
    d_narrow_.values = multiply(term_of(d_outputs_, adapter().b), {}, adapter().scale);
  }

  Tensor d_inputs() const {
    return multiply(term_of(d_outputs_, layer_.weight),
                    layer_.adapters.empty() ? GradientTerm{} : term_of(d_narrow_, adapter().a), 1);
  }

  // A bias is a weight whose one input is always 1.
  void add_to_bias_gradient() const {
    if (layer_.bias.gradient.defined())
      add_to_gradient(layer_.bias, d_outputs_, {sorted_.new_rows(kRowMultiple).fill_(1)});
  }

  void add_to_gradients(const Rows& inputs) const {
    add_to_gradient(layer_.weight, d_outputs_, inputs);
    if (layer_.adapters.empty()) return;
    add_to_gradient(adapter().a, d_narrow_, inputs);
    add_to_gradient(adapter().b, d_outputs_, {sorted_.products().narrow(inputs, layer_.adapters)});
  }

 private:
  const AdapterWeights& adapter() const { return layer_.adapters[0]; }

  int rows_of_each(const Weight& stack) const {
    return static_cast<int>(stack.shape[0] * stack.shape[1] / sorted_.buckets().experts);
  }

  GradientTerm term_of(const Rows& d_outputs, const Weight& stack) const {
    return {factor_of(d_outputs.values, d_outputs.is_by_token), factor_of(stack.values),
            rows_of_each(stack)};
  }

  Tensor multiply(const GradientTerm& term, const GradientTerm& adapter, float scale) const {
    Tensor results = sorted_.new_rows(term.weights.stride);
    platform_.kernels.multiply_transposed(
        {sorted_.buckets(), term, adapter, scale, platform_.data<uint16_t>(results)},
        platform_.may_use_warpgroups(), platform_.stream());
    return results;
  }

  void add_to_gradient(const Weight& stack, const Rows& d_outputs, const Rows& inputs) const {
    if (!stack.gradient.defined()) return;
    platform_.kernels.add_weight_gradient(
        {sorted_.buckets(), factor_of(d_outputs.values, d_outputs.is_by_token),
         factor_of(inputs.values, inputs.is_by_token), rows_of_each(stack),
         static_cast<int>(stack.shape[2]), platform_.data(stack.gradient)},
        platform_.may_use_warpgroups(), platform_.stream());
  }

  const Platform& platform_;
  const SortedChoices& sorted_;
  const Linear& layer_;
  Rows d_outputs_;
  Rows d_narrow_;
};

// Goes back through the second product and the activation, and returns the first sums' gradient.
// Shares are applied late, so that their own gradient needs no second forward product.
Tensor differentiate_inner(const Platform& platform, const SortedChoices& sorted,
                           const ExpertLayers& layers, const Tensor& preactivations,
                           const Tensor& dy, const Tensor& shares, const Tensor& d_shares) {
  const ProductGradient down(platform, sorted, layers.down, {plain_bf16(dy), true});
  const Tensor d_inner = down.d_inputs();
  const Tensor weighted = sorted.new_rows(d_inner.size(1));
  Tensor d_sums = sorted.new_rows(preactivations.size(1));
  platform.kernels.activate_backward({*layers.up.activation,
                                      d_inner.size(0),
                                      static_cast<int>(d_inner.size(1)),
                                      platform.data<uint16_t>(preactivations),
                                      platform.data<uint16_t>(d_inner),
                                      platform.data<uint16_t>(d_sums),
                                      {sorted.buckets(), platform.data(shares),
                                       platform.data(d_shares), platform.data<uint16_t>(weighted)}},
                                     platform.stream());
  down.add_to_gradients({weighted});
  return d_sums;
}

// The last bias reaches a token times its share, so both gradients are small dense products. The
// choices of other ranks' experts go to one more column.
void differentiate_last_bias(const Routes& routes, const ExpertLayers& layers, const Tensor& dy,
                             const Tensor& d_shares) {
  const Weight& bias = layers.down.bias;
  if (!bias.values.defined()) return;
  const auto [first, experts] = layers.held;
  const Tensor own = routes.ids.sub(first);
  const Tensor columns = own.masked_fill(own.lt(0).logical_or_(own.ge(experts)), experts);
  const Tensor overlaps = dy.mm(bias.values.view({experts, -1}).t());
  d_shares.add_(at::constant_pad_nd(overlaps, {0, 1}).gather(1, columns));
  if (!bias.gradient.defined()) return;
  const Tensor shares =
      dy.new_zeros({dy.size(0), experts + 1}).scatter_(1, columns, routes.weights);
  bias.gradient.view({experts, -1}).addmm_(shares.narrow(1, 0, experts).t(), dy);
}

}  // namespace

// The sort is stable, so the rows are those of the forward pass, in tiles of another size.
Gradients differentiate_experts(const Platform& platform, const Tensor& x, at::ScalarType type,
                                const Routes& routes, const ExpertLayers& layers,
                                const Tensor& preactivations, const Tensor& dy) {
  TORCH_CHECK(!is_quantised(layers.up.weight.format), "8-bit weights have no backward pass.");
  const SortedChoices sorted(platform, routes, layers, square_tiles());
  const Tensor d_shares = routes.weights.new_zeros(routes.weights.sizes());
  const ProductGradient up(platform, sorted, layers.up,
                           {differentiate_inner(platform, sorted, layers, preactivations, dy,
                                                routes.weights, d_shares)});
  up.add_to_gradients({x, true});
  up.add_to_bias_gradient();
  differentiate_last_bias(routes, layers, dy, d_shares);
  return {sorted.sum_by_token(up.d_inputs(), {}, {}, type), d_shares};
}

}  // namespace samestep::cuda
