#include "ops/backend.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include <cmath>
#include <limits>

#include "ops/autograd.h"
#include "ops/portable/weights.h"

namespace samestep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

using portable::read;
using portable::round;

Tensor unit_rms(const Tensor& x, float eps) {
  return x * (x.square().mean(-1, /*keepdim=*/true) + eps).rsqrt();
}

// Queries, keys and values, each [rows, its heads, head_dim].
std::vector<Tensor> split_heads(const Tensor& qkv, const AttentionShape& shape) {
  return qkv.to(at::kFloat)
      .unflatten(1, {-1, shape.head_dim})
      .split_with_sizes({shape.heads, shape.kv_heads, shape.kv_heads}, 1);
}

// queries is [rows, heads, head_dim], and context [keys, 2 or 1, kv_heads, head_dim].
Tensor attend(const Tensor& queries, const Tensor& context, const AttentionShape& shape,
              const Tensor& sinks) {
  const Tensor by_head = context.repeat_interleave(shape.group(), 2).permute({1, 2, 0, 3});
  Tensor scores = queries.transpose(0, 1).matmul(by_head[0].transpose(1, 2)) * shape.scale;
  const Tensor all = scores.new_ones({queries.size(0), context.size(0)}, at::kBool);
  const int64_t position = context.size(0) - queries.size(0);
  Tensor hidden = all.triu(position + 1);
  if (shape.window > 0) hidden.logical_or_(all.tril(position - shape.window));
  scores = scores.masked_fill(hidden, -kInfinity);
  if (sinks.defined())
    scores = at::cat({scores, sinks.view({-1, 1, 1}).expand({-1, queries.size(0), 1})}, 2);
  return scores.softmax(-1).narrow(2, 0, context.size(0)).matmul(by_head[-1]).transpose(0, 1);
}

Tensor within_best_groups(const Tensor& merits, const Routing& routing) {
  const Tensor groups = merits.unflatten(1, {routing.groups, -1});
  const Tensor ranked =
      std::get<0>(groups.topk(2)).sum(2).argsort(/*stable=*/true, 1, /*descending=*/true);
  const Tensor is_left_out = ranked.argsort(/*stable=*/true, 1) >= routing.top_groups;
  return groups.masked_fill(is_left_out.unsqueeze(2), -kInfinity).flatten(1);
}

// Logits over the temperature, with -inf for the ids that the filter drops.
Tensor apply_filter(const Tensor& logits, const SamplingFilter& filter) {
  Tensor scaled = logits * filter.inverse_temperature();
  if (filter.greedy()) return scaled;
  const Tensor values = logits.detach();
  if (filter.top_k > 0 && filter.top_k < logits.size(1)) {
    const Tensor last = std::get<0>(values.topk(filter.top_k)).narrow(1, filter.top_k - 1, 1);
    scaled = scaled.masked_fill(values < last, -kInfinity);
  }
  if (filter.top_p < 1) {
    const auto [sorted, order] = values.sort(1, /*descending=*/true);
    const Tensor shares = scaled.detach().gather(1, order).softmax(1, at::kDouble);
    const Tensor surplus = shares.cumsum(1) - shares >= filter.top_p;
    const Tensor last = sorted.masked_fill(surplus, kInfinity).amin(1, /*keepdim=*/true);
    scaled = scaled.masked_fill(values < last, -kInfinity);
  }
  return scaled;
}

// One of the experts' two products, for one expert's rows at a time.
class ExpertProduct {
 public:
  ExpertProduct(const Weight& weight, const Weight& bias,
                const std::optional<AdapterWeights>& adapter, int64_t experts)
      : format_(weight.format), adapter_(adapter), matrices_(by_expert(weight, experts)) {
    if (bias.values.defined()) biases_ = read(bias).view({experts, -1}).unbind();
    if (!adapter) return;
    a_ = by_expert(adapter->a, experts);
    b_ = by_expert(adapter->b, experts);
  }

  Tensor operator()(const Tensor& x, int64_t expert) const {
    Tensor y = round(x, format_).matmul(matrices_[expert].t());
    if (!biases_.empty()) y = y + biases_[expert];
    if (!adapter_) return y;
    const Tensor narrow = round(x, adapter_->a.format).matmul(a_[expert].t()) * adapter_->scale;
    return y + round(narrow, adapter_->b.format).matmul(b_[expert].t());
  }

 private:
  static std::vector<Tensor> by_expert(const Weight& stack, int64_t experts) {
    return read(stack).view({experts, -1, stack.shape.back()}).unbind();
  }

  WeightFormat format_;
  const std::optional<AdapterWeights>& adapter_;
  std::vector<Tensor> matrices_;
  std::vector<Tensor> biases_;
  std::vector<Tensor> a_;
  std::vector<Tensor> b_;
};

Tensor logprobs_of(const Tensor& logits, const Tensor& targets, const SamplingFilter& filter) {
  const Tensor index = targets.unsqueeze(1);
  const Tensor kept = apply_filter(logits, filter).log_softmax(1).gather(1, index);
  const Tensor all = (logits * filter.inverse_temperature()).log_softmax(1).gather(1, index);
  // The fill changes no value. It stops the gradient of a target outside the filter.
  return at::cat({kept.masked_fill(kept.isneginf(), -kInfinity), all}, 1);
}

}  // namespace

void Backend::pack(const Tensor& master, Precision precision, Weight& weight) const {
  weight.shape = master.sizes().vec();
  weight.format = format_of(precision);
  overwrite(weight.values, master, stored_type(weight.format));
}

void Backend::pack(const Quantised& matrix, Weight& weight) const {
  weight.shape = matrix.codes.sizes().vec();
  weight.format = matrix.format;
  overwrite(weight.values, matrix.codes, matrix.codes.scalar_type());
  overwrite(weight.scales, matrix.scales, matrix.scales.scalar_type());
}

Quantised Backend::quantise(const Tensor& master, WeightFormat format) const {
  if (master.dim() == 3 && master.numel() > 0) return portable::quantise_stack(master, format);
  return portable::quantise(master, format, scale_block(format).outputs);
}

Tensor Backend::unpack(const Weight& weight) const {
  return portable::widened(weight).clone(at::MemoryFormat::Contiguous);
}

Tensor Backend::embed(const Tensor& ids, const Weight& table) const {
  return read(table).index_select(0, ids);
}

Tensor Backend::linear(const Tensor& x, const Weight& weight, const Weight* bias,
                       const Tensor& residual) const {
  Tensor y = round(x.to(at::kFloat), weight.format).matmul(read(weight).t());
  if (bias != nullptr) y = y + read(*bias);
  return residual.defined() ? y + residual : y;
}

Tensor Backend::linear_by_head(const Tensor& x, const Weight& weight, Summed summed) const {
  const Tensor matrices = read(weight).unflatten(0, {x.size(0), -1});
  return round(x.to(at::kFloat), weight.format)
      .bmm(summed == Summed::kInputs ? matrices.mT() : matrices);
}

Tensor Backend::rms_norm(const Tensor& x, const Weight& weight, int64_t groups, float eps) const {
  return unit_rms(x.to(at::kFloat).unflatten(1, {groups, x.size(1) / groups}), eps).flatten(1) *
         read(weight);
}

Tensor Backend::head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                          const Weight& keys, float eps) const {
  const auto parts = split_heads(qkv, shape);
  return at::cat({unit_rms(parts[0], eps) * read(queries), unit_rms(parts[1], eps) * read(keys),
                  parts[2]},
                 1)
      .flatten(1);
}

Tensor Backend::rope_table(const Tensor& positions, const Tensor& frequencies) const {
  const Tensor angles = (positions.to(at::kFloat).unsqueeze(1) * frequencies).to(at::kDouble);
  return at::cat({angles.cos(), angles.sin()}, 1).to(at::kFloat);
}

Tensor Backend::rope(const Tensor& qkv, const AttentionShape& shape,
                     const Tensor& rope_table) const {
  const auto parts = split_heads(qkv, shape);
  const int64_t pairs = rope_table.size(1) / 2;
  const auto halves = at::cat({parts[0], parts[1]}, 1)
                          .split_with_sizes({pairs, pairs, shape.head_dim - 2 * pairs}, 2);
  const auto cos_sin = rope_table.unsqueeze(1).chunk(2, 2);
  const Tensor rotated = at::cat({halves[0] * cos_sin[0] - halves[1] * cos_sin[1],
                                  halves[1] * cos_sin[0] + halves[0] * cos_sin[1], halves[2]},
                                 2);
  return at::cat({rotated, parts[2]}, 1).flatten(1);
}

Tensor Backend::activate(const Tensor& x, Activation activation) const {
  if (activation == Activation::kSquaredRelu) return x.to(at::kFloat).relu().square();
  const auto halves = x.to(at::kFloat).chunk(2, 1);
  if (activation == Activation::kClampedSwiGlu) {
    const Tensor gates = halves[0].clamp_max(kClampedLimit);
    return gates * (gates * kClampedSlope).sigmoid() *
           (halves[1].clamp(-kClampedLimit, kClampedLimit) + 1);
  }
  const bool is_gelu = activation == Activation::kGeGlu;
  return (is_gelu ? at::gelu(halves[0], "tanh") : at::silu(halves[0])) * halves[1];
}

Tensor Backend::gate(const Tensor& x, const Tensor& logits, Gate kind) const {
  const Tensor wide = logits.to(at::kFloat);
  if (kind == Gate::kGelu) return x.to(at::kFloat) * at::gelu(wide, "tanh");
  return x.to(at::kFloat) * (kind == Gate::kSilu ? at::silu(wide) : wide.sigmoid());
}

Tensor Backend::soft_cap(const Tensor& logits, float cap) const {
  return (logits / cap).tanh() * cap;
}

Routes Backend::route(const Tensor& logits, const Routing& routing,
                      const RouterHints& hints) const {
  const Tensor scores = routing.scoring == Scoring::kSoftmax ? logits.softmax(1) : logits.sigmoid();
  Tensor merits = (hints.bias.defined() ? scores + hints.bias : logits).detach();
  if (hints.bias.defined() && routing.limits_groups()) merits = within_best_groups(merits, routing);
  const Tensor ranked = merits.argsort(/*stable=*/true, 1, /*descending=*/true);
  Tensor ids = std::get<0>(ranked.narrow(1, 0, routing.top_k).sort(1));
  if (hints.replayed.defined()) ids = at::where(hints.replayed < 0, ids, hints.replayed);
  Tensor weights = scores.gather(1, ids);
  if (routing.renormalise) weights = weights / (weights.sum(1, /*keepdim=*/true) + kRoutingEpsilon);
  return {ids, weights * routing.scale};
}

Tensor Backend::experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                        const ExpertTiles& /*tiles*/, const Tensor& residual) const {
  const auto [first, count] = weights.held();
  const ExpertProduct up(weights.up, weights.up_bias, weights.up_adapter, count);
  const ExpertProduct down(weights.down, weights.down_bias, weights.down_adapter, count);
  const Tensor inputs = x.to(at::kFloat);
  Tensor y = inputs.new_zeros(x.sizes());
  for (int64_t expert = 0; expert < count; ++expert) {
    const Tensor chosen = routes.ids == first + expert;
    const Tensor tokens = chosen.nonzero().select(1, 0);
    const Tensor inner = activate(up(inputs.index_select(0, tokens), expert), weights.activation);
    const Tensor rows = round(down(inner, expert), format_of(precision_of(weights.down.format)));
    y = y.index_add(0, tokens, rows * routes.weights.masked_select(chosen).unsqueeze(1));
  }
  return residual.defined() ? y + residual : y;
}

void Backend::sum_rows(const Tensor& rows, const RowTerms& terms, int64_t /*experts*/,
                       const Tensor& into) const {
  const c10::NoGradGuard no_gradients;
  const Tensor present = terms.ids >= 0;
  Tensor chosen = rows.index_select(0, terms.rows.masked_select(present));
  if (terms.weights.defined()) chosen = chosen * terms.weights.masked_select(present).unsqueeze(1);
  into.zero_().index_add_(0, present.nonzero().select(1, 0), chosen);
}

Tensor Backend::new_kv_store(const AttentionShape& shape, int64_t tiles) const {
  const int64_t parts = shape.stored_width() / shape.kv_width();
  return new_store({tiles * kTileSlots, parts, shape.kv_heads, shape.head_dim}, cache_type());
}

Tensor Backend::attention(const Tensor& qkv, const AttentionShape& shape,
                          const AttentionLayout& layout, const Tensor& kv_store,
                          const Weight& sinks) const {
  const auto parts = split_heads(qkv, shape);
  const Tensor fresh = round(at::stack({parts[1], parts[2]}, 1), format_of(precision()));
  const Tensor store = kv_store.defined() ? kv_store
                                          : fresh.new_zeros({layout.tiles_written() * kTileSlots, 2,
                                                             shape.kv_heads, shape.head_dim});
  store.index_copy_(0, at::tensor(layout.slots).to(qkv.device()),
                    fresh.narrow(1, 0, store.size(1)).to(store.scalar_type()));
  if (layout.segments.empty()) return parts[0].flatten(1);
  const Tensor sink_scores = sinks.values.defined() ? read(sinks) : Tensor();
  std::vector<Tensor> outputs;
  for (const Segment& segment : layout.segments) {
    const Tensor slots = at::tensor(slots_in(layout.context_of(segment)));
    const Tensor context = store.index_select(0, slots.to(qkv.device()));
    outputs.push_back(attend(parts[0].narrow(0, segment.row, segment.rows), context.to(at::kFloat),
                             shape, sink_scores));
  }
  return at::cat(outputs).flatten(1).contiguous();
}

Tensor Backend::score(const Tensor& logits, const Tensor& targets,
                      const SamplingFilter& filter) const {
  return logprobs_of(logits.detach(), targets, filter);
}

void Backend::differentiate_score(const Tensor& logits, const Tensor& targets,
                                  const SamplingFilter& filter, const Tensor& gradient) const {
  const c10::AutoGradMode gradients(true);
  const Tensor leaf = logits.detach().requires_grad_();
  backpropagate(logprobs_of(leaf, targets, filter), gradient);
  logits.detach().copy_(leaf.grad());
}

std::vector<DrawnToken> Backend::draw(const Tensor& logits, std::span<const Draw> draws) const {
  std::vector<DrawnToken> drawn;
  for (const Draw& draw : draws) {
    const Tensor logprobs =
        apply_filter(logits.narrow(0, draw.row, 1), draw.filter).log_softmax(1)[0];
    const Tensor cumulative = logprobs.exp().cumsum(0, at::kDouble);
    const Tensor token = draw.filter.greedy() ? logprobs.argmax()
                                              : (cumulative <= cumulative[-1] * draw.uniform).sum();
    const auto id = token.item<int64_t>();
    drawn.push_back({id, logprobs[id].item<float>()});
  }
  return drawn;
}

double Backend::sum_of_squares(const Tensor& values) const {
  return values.square().sum(at::kDouble).item<double>();
}

void Backend::adamw(const AdamWStep& step, const AdamWState& state, const Tensor& gradient) const {
  if (state.is_split()) {
    const Tensor master = state.whole_master(*this);
    adamw(step, {master, state.mean, state.mean_square.abs_()}, gradient);
    return state.split(*this, master.view(state.weight->shape));
  }
  const auto count = static_cast<double>(step.count);
  gradient.mul_(step.gradient_scale);
  state.mean.lerp_(gradient, 1 - step.beta1);
  state.mean_square.mul_(step.beta2).addcmul_(gradient, gradient, 1 - step.beta2);
  const Tensor spread = (state.mean_square / (1 - std::pow(step.beta2, count))).sqrt() + step.eps;
  state.master.mul_(1 - step.learning_rate * step.weight_decay)
      .addcdiv_(state.mean, spread, -step.learning_rate / (1 - std::pow(step.beta1, count)));
  gradient.zero_();
}

}  // namespace samestep
