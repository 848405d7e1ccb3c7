#include "ops/cpu/backend.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "ops/autograd.h"
#include "ops/buffers.h"
#include "ops/cpu/tensors.h"

namespace samestep::cpu {
namespace {

// A norm over some of the columns of each row.
struct NormPart {
  Weight weight;
  int64_t first_column;
  NormShape shape;
};

Weight slice_of(const Weight& vector, int64_t first, int64_t size) {
  Weight slice = vector;
  slice.values = vector.values.narrow(0, first, size);
  if (vector.gradient.defined()) slice.gradient = vector.gradient.narrow(0, first, size);
  return slice;
}

// Columns after the last part pass through.
Tensor with_remaining_columns(const Tensor& x, const NormPart& last) {
  Tensor y = recycled_tensor(x.sizes());
  const int64_t end = last.first_column + last.shape.count * last.shape.width;
  if (end < x.size(1)) y.slice(1, end).copy_(x.detach().slice(1, end));
  return y;
}

Tensor normalise(const Kernels& kernels, const Tensor& x, const std::vector<NormPart>& parts) {
  const auto forward = [&kernels, x, parts] {
    Tensor y = with_remaining_columns(x, parts.back());
    for (const auto& [weight, column, shape] : parts) {
      kernels.rows.rms_norm(data(x) + column, data(weight.values), shape, data(y) + column);
    }
    return y;
  };
  const auto backward = [&kernels, x, parts](const Tensor& dy) {
    const Tensor dx = with_remaining_columns(dy, parts.back());
    for (const auto& [weight, column, shape] : parts) {
      const Tensor dw = recycled_tensor({ceil_div(shape.rows, kNormPartialRows), shape.width});
      kernels.rows.rms_norm_backward(data(x) + column, data(weight.values), data(dy) + column,
                                     shape, data(dx) + column, data(dw));
      add_rows_to_gradient(weight, dw);
    }
    return Gradients{dx};
  };
  return record(forward(), {x}, backward, forward);
}

Activations values_of(const Tensor& x) {
  TORCH_INTERNAL_ASSERT(x.is_contiguous());
  return {x.data_ptr(),
          x.scalar_type() == at::kBFloat16 ? Precision::kBfloat16 : Precision::kFloat32};
}

}  // namespace

Tensor CpuBackend::rms_norm(const Tensor& x, const Weight& weight, int64_t groups,
                            float eps) const {
  const int64_t width = x.size(1) / groups;
  std::vector<NormPart> parts;
  for (int64_t column = 0; column < x.size(1); column += width) {
    parts.push_back({groups == 1 ? weight : slice_of(weight, column, width),
                     column,
                     {x.size(0), x.size(1), 1, width, eps}});
  }
  return normalise(kernels_, x, parts);
}

Tensor CpuBackend::head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                             const Weight& keys, float eps) const {
  const auto heads = [&](int64_t count) {
    return NormShape{qkv.size(0), shape.width(), count, shape.head_dim, eps};
  };
  return normalise(
      kernels_, qkv,
      {{queries, 0, heads(shape.heads)}, {keys, shape.query_width(), heads(shape.kv_heads)}});
}

// It is scalar, so a row cannot depend on its neighbours.
Tensor CpuBackend::rope_table(const Tensor& positions, const Tensor& frequencies) const {
  const int64_t pairs = frequencies.size(0);
  Tensor table = at::empty({positions.size(0), 2 * pairs}, at::kFloat);
  const float* frequency = data(frequencies);
  float* row = data(table);
  for (const int64_t position : ids_of(positions)) {
    for (int64_t i = 0; i < pairs; ++i) {
      const double angle = static_cast<float>(position) * frequency[i];
      row[i] = static_cast<float>(std::cos(angle));
      row[pairs + i] = static_cast<float>(std::sin(angle));
    }
    row += 2 * pairs;
  }
  return table;
}

Tensor CpuBackend::rope(const Tensor& qkv, const AttentionShape& shape,
                        const Tensor& rope_table) const {
  const auto rotate = [this, shape, rope_table](const Tensor& x, float direction) {
    Tensor y = recycled_tensor(x.sizes());
    kernels_.rows.rope(data(x), {data(rope_table), x.size(0), rope_table.size(1) / 2}, shape,
                       direction, data(y));
    return y;
  };
  return record(rotate(qkv, 1), {qkv},
                [rotate](const Tensor& dy) { return Gradients{rotate(dy, -1)}; });
}

// Its input is most of what a layer keeps for backward, so that is kept in the run's precision.
Tensor CpuBackend::activate(const Tensor& x, Activation activation) const {
  const int64_t rows = x.size(0);
  const int64_t width = x.size(1) / first_projections(activation);
  const auto forward = [=, this](const Tensor& input) {
    Tensor y = recycled_tensor({rows, width});
    kernels_.rows.activate(activation, values_of(input), rows, width, data(y));
    return y;
  };
  if (!c10::GradMode::is_enabled()) return forward(x);
  const Tensor kept = recycled_as(x, cache_type());
  const auto backward = [=, this](const Tensor& dy) {
    const Tensor dx = recycled_tensor(kept.sizes());
    kernels_.rows.activate_backward(activation, values_of(kept), data(dy), rows, width, data(dx));
    return Gradients{dx};
  };
  return record(forward(x), {x}, backward, std::bind_front(forward, kept));
}

Tensor CpuBackend::gate(const Tensor& x, const Tensor& logits, Gate kind) const {
  Tensor y = recycled_tensor(x.sizes());
  kernels_.rows.gate(data(x), {kind, data(logits), logits.size(1) == 1}, x.size(0), x.size(1),
                     data(y));
  return with_gate_gradient(x, logits, kind, std::move(y));
}

Tensor CpuBackend::soft_cap(const Tensor& logits, float cap) const {
  const auto run = [=, this](const Tensor& dy) {
    Tensor out = recycled_tensor(logits.sizes());
    kernels_.head.soft_cap(as_logits(logits), cap, data(dy), data(out));
    return out;
  };
  return record(run({}), {logits}, [run](const Tensor& dy) { return Gradients{run(dy)}; });
}

Tensor CpuBackend::new_kv_store(const AttentionShape& shape, int64_t tiles) const {
  return at::empty({tiles, kernels_.attention.values_per_tile(shape)}, cache_type());
}

Tensor CpuBackend::attention(const Tensor& qkv, const AttentionShape& shape,
                             const AttentionLayout& layout, const Tensor& kv_store,
                             const Weight& sinks) const {
  const int64_t tile_values = kernels_.attention.values_per_tile(shape);
  const Tensor store = kv_store.defined()
                           ? kv_store
                           : recycled_tensor({layout.tiles_written(), tile_values}, cache_type());
  Tensor out = recycled_tensor({qkv.size(0), shape.query_width()});
  const Tensor log_sums = recycled_tensor({qkv.size(0), shape.heads});
  kernels_.attention.forward(data(qkv), shape, layout, {store.data_ptr(), precision()},
                             data(sinks.values), data(out), data(log_sums));
  if (kv_store.defined()) return out;
  auto backward = [=, this, &layout, y = out.detach()](const Tensor& dy) {
    if (sinks.gradient.defined())
      add_sink_gradient(sinks, log_sums, y.mul(dy).unflatten(1, {shape.heads, -1}).sum(2));
    const Tensor workspace = recycled_tensor({qkv.size(0), 2 * shape.query_width()});
    const Tensor dx = recycled_tensor(qkv.sizes());
    kernels_.attention.backward(
        {data(qkv), data(y), data(log_sums), data(dy), data(workspace), data(dx), precision()},
        shape, layout);
    return Gradients{dx};
  };
  return record(std::move(out), {qkv}, std::move(backward));
}

Tensor CpuBackend::score(const Tensor& logits, const Tensor& targets,
                         const SamplingFilter& filter) const {
  Tensor scores = at::empty({logits.size(0), 2}, at::kFloat);
  kernels_.head.score(as_logits(logits), filter, data<int64_t>(targets), data(scores));
  return scores;
}

void CpuBackend::differentiate_score(const Tensor& logits, const Tensor& targets,
                                     const SamplingFilter& filter, const Tensor& gradient) const {
  kernels_.head.score_backward(as_logits(logits), filter, data<int64_t>(targets), data(gradient));
}

std::vector<DrawnToken> CpuBackend::draw(const Tensor& logits, std::span<const Draw> draws) const {
  std::vector<DrawnToken> drawn(draws.size());
  kernels_.head.sample(as_logits(logits), draws, drawn.data());
  return drawn;
}

}  // namespace samestep::cpu
