#include "ops/cpu/backend.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/autograd.h"
#include "ops/backend.h"
#include "ops/buffers.h"
#include "ops/cpu/experts.h"
#include "ops/cpu/mamba.h"
#include "ops/cpu/weights.h"

namespace samestep {
namespace {

using cpu::add_rows_to_gradient;
using cpu::as_logits;
using cpu::data;
using cpu::Gradients;
using cpu::packed;

// A norm over some of the columns of each row.
struct NormPart {
  Weight weight;
  int64_t first_column;
  cpu::NormShape shape;
};

Weight slice_of(const Weight& vector, int64_t first, int64_t size) {
  Weight slice = vector;
  slice.values = vector.values.narrow(0, first, size);
  if (vector.gradient.defined()) slice.gradient = vector.gradient.narrow(0, first, size);
  return slice;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const cpu::Kernels& kernels, Precision precision)
      : Backend(precision), kernels_(kernels) {}

  std::string_view name() const override { return kernels_.name; }

  void pack(const Tensor& master, Precision precision, Weight& weight) const override {
    cpu::pack(kernels_, master, precision, weight);
  }

  void pack(const Quantised& matrix, Weight& weight) const override {
    cpu::pack(kernels_, matrix, weight);
  }

  Quantised quantise(const Tensor& master, WeightFormat format) const override {
    return cpu::quantise(kernels_, master, format);
  }

  Tensor unpack(const Weight& weight) const override { return cpu::unpack(kernels_, weight); }

  Tensor embed(const Tensor& ids, const Weight& table) const override {
    Tensor rows = recycled_tensor({ids.numel(), table.shape[1]});
    cpu::gather(kernels_, packed(table), ids, data(rows));
    return record(std::move(rows), {}, [=](const Tensor& dy) {
      if (table.gradient.defined()) table.gradient.index_add_(0, ids, dy);
      return Gradients{};
    });
  }

  Tensor linear(const Tensor& x, const Weight& weight, const Weight* bias,
                const Tensor& residual) const override {
    const Weight offset = bias != nullptr ? *bias : Weight{};
    const bool has_residual = residual.defined();
    Tensor y = product(x, weight, data(offset.values), data(residual));
    const auto inputs = has_residual ? std::vector{x, residual} : std::vector{x};
    return record(std::move(y), inputs, [this, x, weight, offset, has_residual](const Tensor& dy) {
      add_rows_to_gradient(offset, dy);
      const Tensor dx = recycled_tensor(x.sizes());
      differentiate_product(x, weight, dy, dx);
      return has_residual ? Gradients{dx, dy} : Gradients{dx};
    });
  }

  Tensor rms_norm(const Tensor& x, const Weight& weight, int64_t groups, float eps) const override {
    const int64_t width = x.size(1) / groups;
    std::vector<NormPart> parts;
    for (int64_t column = 0; column < x.size(1); column += width) {
      parts.push_back({groups == 1 ? weight : slice_of(weight, column, width),
                       column,
                       {x.size(0), x.size(1), 1, width, eps}});
    }
    return normalise(x, parts);
  }

  Tensor head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                   const Weight& keys, float eps) const override {
    const auto heads = [&](int64_t count) {
      return cpu::NormShape{qkv.size(0), shape.width(), count, shape.head_dim, eps};
    };
    return normalise(qkv, {{queries, 0, heads(shape.heads)},
                           {keys, shape.query_width(), heads(shape.kv_heads)}});
  }

  Tensor rope(const Tensor& qkv, const AttentionShape& shape,
              const Tensor& rope_table) const override {
    const auto turn = [this, shape, rope_table](const Tensor& x, float direction) {
      Tensor y = recycled_tensor(x.sizes());
      kernels_.rows.rope(data(x), data(rope_table), x.size(0), shape, direction, data(y));
      return y;
    };
    return record(turn(qkv, 1), {qkv},
                  [turn](const Tensor& dy) { return Gradients{turn(dy, -1)}; });
  }

  Tensor activate(const Tensor& x, Activation activation) const override {
    const cpu::RowKernels& rows = kernels_.rows;
    const bool gated = activation == Activation::kSwiGlu;
    Tensor y = recycled_tensor({x.size(0), x.size(1) / first_projections(activation)});
    (gated ? rows.swiglu : rows.squared_relu)(data(x), y.size(0), y.size(1), data(y));
    const auto backward = gated ? rows.swiglu_backward : rows.squared_relu_backward;
    return record(std::move(y), {x}, [backward, x](const Tensor& dy) {
      const Tensor dx = recycled_tensor(x.sizes());
      backward(data(x), data(dy), dy.size(0), dy.size(1), data(dx));
      return Gradients{dx};
    });
  }

  Routes route(const Tensor& logits, const Routing& routing,
               const RouterHints& hints) const override {
    return cpu::route(kernels_, logits, routing, hints);
  }

  Tensor experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                 const ExpertTiles& tiles, const Tensor& residual) const override {
    return cpu::experts(kernels_, x, routes, weights, tiles, residual);
  }

  void sum_rows(const Tensor& rows, const RowTerms& terms, int64_t experts,
                const Tensor& into) const override {
    kernels_.experts.sum(
        {data(rows), data<int64_t>(terms.rows), data<int64_t>(terms.ids), data(terms.weights),
         into.size(0), terms.ids.size(1), experts, into.size(1)},
        nullptr, data(into));
  }

  Tensor mamba(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
               const RecurrentLayout& layout, const Tensor& state_store) const override {
    return cpu::mamba(kernels_, projected, shape, weights, layout, state_store);
  }

  Tensor new_kv_store(const AttentionShape& shape, int64_t tiles) const override {
    return at::empty({tiles, kernels_.attention.values_per_tile(shape)}, cache_type());
  }

  Tensor attention(const Tensor& qkv, const AttentionShape& shape, const AttentionLayout& layout,
                   const Tensor& kv_store) const override {
    const Tensor store = kv_store.defined() ? kv_store : temporary_kv_store(shape, layout);
    Tensor out = recycled_tensor({qkv.size(0), shape.query_width()});
    const Tensor log_sums = recycled_tensor({qkv.size(0), shape.heads});
    kernels_.attention.forward(data(qkv), shape, layout, {store.data_ptr(), precision()}, data(out),
                               data(log_sums));
    if (kv_store.defined()) return out;
    auto backward = [this, qkv, shape, &layout, log_sums, y = out.detach()](const Tensor& dy) {
      const Tensor workspace = recycled_tensor({qkv.size(0), 2 * shape.query_width()});
      const Tensor dx = recycled_tensor(qkv.sizes());
      kernels_.attention.backward(
          {data(qkv), data(y), data(log_sums), data(dy), data(workspace), data(dx), precision()},
          shape, layout);
      return Gradients{dx};
    };
    return record(std::move(out), {qkv}, std::move(backward));
  }

  Tensor score(const Tensor& logits, const Tensor& targets,
               const SamplingFilter& filter) const override {
    Tensor scores = at::empty({logits.size(0), 2}, at::kFloat);
    kernels_.head.score(as_logits(logits), filter, data<int64_t>(targets), data(scores));
    return scores;
  }

  void differentiate_score(const Tensor& logits, const Tensor& targets,
                           const SamplingFilter& filter, const Tensor& gradient) const override {
    kernels_.head.score_backward(as_logits(logits), filter, data<int64_t>(targets), data(gradient));
  }

  std::vector<DrawnToken> draw(const Tensor& logits, std::span<const Draw> draws) const override {
    std::vector<DrawnToken> drawn(draws.size());
    kernels_.head.sample(as_logits(logits), draws, drawn.data());
    return drawn;
  }

  double sum_of_squares(const Tensor& values) const override {
    return kernels_.optimizer.sum_of_squares(data(values), values.numel());
  }

  void adamw(const AdamWStep& step, const AdamWState& state,
             const Tensor& gradient) const override {
    kernels_.optimizer.adamw(step, gradient.numel(), data(state.master), data(gradient),
                             data(state.mean), data(state.mean_square));
  }

 private:
  Tensor product(const Tensor& x, const Weight& weight, const float* bias,
                 const float* residual) const {
    TORCH_INTERNAL_ASSERT(x.size(1) == weight.shape[1]);
    Tensor y = recycled_tensor({x.size(0), weight.shape[0]});
    kernels_.matmul.forward(data(x), x.size(0), packed(weight), bias, residual, data(y));
    return y;
  }

  void differentiate_product(const Tensor& x, const Weight& weight, const Tensor& dy,
                             const Tensor& dx) const {
    const cpu::PackedMatrix matrix = cpu::trainable(weight);
    kernels_.matmul.input_gradient(data(dy), x.size(0), matrix, data(dx));
    if (!weight.gradient.defined()) return;
    kernels_.matmul.add_weight_gradient(data(dy), data(x), x.size(0), matrix,
                                        data(weight.gradient));
  }

  // Columns after the last part pass through.
  static Tensor with_remaining_columns(const Tensor& x, const NormPart& last) {
    Tensor y = recycled_tensor(x.sizes());
    const int64_t end = last.first_column + last.shape.count * last.shape.width;
    if (end < x.size(1)) y.slice(1, end).copy_(x.detach().slice(1, end));
    return y;
  }

  Tensor normalise(const Tensor& x, const std::vector<NormPart>& parts) const {
    Tensor y = with_remaining_columns(x, parts.back());
    for (const auto& [weight, column, shape] : parts) {
      kernels_.rows.rms_norm(data(x) + column, data(weight.values), shape, data(y) + column);
    }
    return record(std::move(y), {x}, [this, x, parts](const Tensor& dy) {
      const Tensor dx = with_remaining_columns(dy, parts.back());
      for (const auto& [weight, column, shape] : parts) {
        const Tensor dw =
            recycled_tensor({ceil_div(shape.rows, cpu::kNormPartialRows), shape.width});
        kernels_.rows.rms_norm_backward(data(x) + column, data(weight.values), data(dy) + column,
                                        shape, data(dx) + column, data(dw));
        add_rows_to_gradient(weight, dw);
      }
      return Gradients{dx};
    });
  }

  Tensor temporary_kv_store(const AttentionShape& shape, const AttentionLayout& layout) const {
    return recycled_tensor({layout.tiles_written(), kernels_.attention.values_per_tile(shape)},
                           cache_type());
  }

  cpu::Kernels kernels_;
};

}  // namespace

std::shared_ptr<const Backend> make_cpu_backend(const cpu::Kernels& kernels, Precision precision) {
  return std::make_shared<CpuBackend>(kernels, precision);
}

}  // namespace samestep
