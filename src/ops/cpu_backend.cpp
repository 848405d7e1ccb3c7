#include "ops/cpu_backend.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/autograd.h"
#include "ops/backend.h"
#include "ops/buffers.h"

namespace samestep {
namespace {

using Gradients = std::vector<Tensor>;

template <class T = float>
T* data(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_INTERNAL_ASSERT(tensor.is_cpu() && tensor.is_contiguous());
  return tensor.data_ptr<T>();
}

std::span<const int64_t> ids_of(const Tensor& ids) {
  return {data<int64_t>(ids), static_cast<size_t>(ids.numel())};
}

// Adds the rows of `parts` to a vector's gradient.
void add_rows_to_gradient(const Weight& weight, const Tensor& parts) {
  if (weight.gradient.defined()) weight.gradient.add_(parts.sum(0));
}

// A norm over some of the columns of each row.
struct NormPart {
  Weight weight;
  int64_t first_column;
  cpu::NormShape shape;
};

// What a layer of experts keeps for its backward pass.
struct ExpertPass {
  ExpertBuckets buckets;
  Tensor x;
  Tensor weights;
  Weight gate_up;
  Weight down;
  Tensor gates = buffer(gate_up);
  Tensor ups = buffer(gate_up);
  Tensor activations = buffer(gate_up);
  Tensor outputs = buffer(down);

  Tensor buffer(const Weight& of) const { return recycled_tensor({weights.numel(), of.shape[1]}); }
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const cpu::Kernels& kernels, Precision precision)
      : Backend(precision), kernels_(kernels) {}

  std::string_view name() const override { return kernels_.name; }

  void pack(const Tensor& master, Weight& weight) const override {
    weight.shape = master.sizes().vec();
    if (master.dim() == 1) {
      weight.values = master.to(stored_type(), false, /*copy=*/true).to(at::kFloat);
      return;
    }
    const Tensor stack = master.view({-1, master.size(-2), master.size(-1)});
    if (!weight.values.defined()) {
      const int64_t outputs = round_up(master.size(-2), kernels_.matmul.panel_width);
      weight.values = at::empty({stack.size(0), outputs * master.size(-1)}, stored_type());
    }
    for (int64_t i = 0; i < stack.size(0); ++i)
      kernels_.matmul.pack(data(stack[i]), packed(weight, i));
  }

  Tensor unpack(const Weight& weight) const override {
    if (weight.shape.size() == 1) return weight.values.clone();
    Tensor stack = at::empty(weight.shape, at::kFloat);
    const Tensor ids = at::arange(stack.size(-2), at::kLong);
    for (int64_t i = 0; i < weight.values.size(0); ++i) {
      kernels_.matmul.gather(packed(weight, i), ids_of(ids),
                             data(stack) + i * stack.size(-2) * stack.size(-1));
    }
    return stack;
  }

  Tensor embed(const Tensor& ids, const Weight& table) const override {
    Tensor rows = recycled_tensor({ids.numel(), table.shape[1]});
    kernels_.matmul.gather(packed(table), ids_of(ids), data(rows));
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

  Tensor rms_norm(const Tensor& x, const Weight& weight, float eps) const override {
    return normalise(x, {{weight, 0, {x.size(0), x.size(1), 1, x.size(1), eps}}});
  }

  Tensor head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                   const Weight& keys, float eps) const override {
    const auto heads = [&](int64_t count) {
      return cpu::NormShape{qkv.size(0), shape.width(), count, shape.head_dim, eps};
    };
    return normalise(qkv, {{queries, 0, heads(shape.heads)},
                           {keys, shape.query_width(), heads(shape.kv_heads)}});
  }

  Tensor rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& turns) const override {
    const auto turn = [this, shape, turns](const Tensor& x, float direction) {
      Tensor y = recycled_tensor(x.sizes());
      kernels_.rows.rope(data(x), data(turns), x.size(0), shape, direction, data(y));
      return y;
    };
    return record(turn(qkv, 1), {qkv},
                  [turn](const Tensor& dy) { return Gradients{turn(dy, -1)}; });
  }

  Tensor swiglu(const Tensor& gate_up) const override {
    Tensor y = recycled_tensor({gate_up.size(0), gate_up.size(1) / 2});
    kernels_.rows.swiglu(data(gate_up), y.size(0), y.size(1), data(y));
    return record(std::move(y), {gate_up}, [this, gate_up](const Tensor& dy) {
      const Tensor dx = recycled_tensor(gate_up.sizes());
      kernels_.rows.swiglu_backward(data(gate_up), data(dy), dy.size(0), dy.size(1), data(dx));
      return Gradients{dx};
    });
  }

  Routes route(const Tensor& logits, const Routing& routing) const override {
    const Tensor ids = recycled_tensor({logits.size(0), routing.top_k}, at::kLong);
    Tensor weights = recycled_tensor(ids.sizes());
    kernels_.experts.route(view(logits), routing, data<int64_t>(ids), data(weights));
    auto backward = [logits, routing, ids, chosen = weights.detach()](const Tensor& dy) {
      const Tensor direct = logits.new_zeros(logits.sizes()).scatter_(1, ids, chosen.mul(dy));
      const Tensor shares = routing.renormalise
                                ? logits.new_zeros(logits.sizes()).scatter_(1, ids, chosen)
                                : logits.softmax(1);
      return Gradients{direct.sub(shares.mul(direct.sum(1, /*keepdim=*/true)))};
    };
    return {ids, record(std::move(weights), {logits}, std::move(backward))};
  }

  Tensor experts(const Tensor& x, const Routes& routes, const Weight& gate_up, const Weight& down,
                 const Tensor& residual) const override {
    ExpertPass pass{
        {ids_of(routes.ids), routes.ids.size(1), down.shape[0]}, x, routes.weights, gate_up, down};
    Tensor y = recycled_tensor(x.sizes());
    kernels_.experts.forward(view(pass), data(residual), data(y));
    std::vector inputs{x, routes.weights};
    if (residual.defined()) inputs.push_back(residual);
    auto backward = [this, pass = std::move(pass), count = inputs.size()](const Tensor& dy) {
      Gradients gradients = differentiate_experts(pass, dy);
      gradients.resize(count, dy);  // The residual's, if there is one.
      return gradients;
    };
    return record(std::move(y), inputs, std::move(backward));
  }

  Tensor new_kv_store(const AttentionShape& shape, int64_t tiles) const override {
    return at::empty({tiles, kernels_.attention.values_per_tile(shape)}, stored_type());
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

  Tensor logprobs(const Tensor& hidden, const Weight& head, const Tensor& targets,
                  const SamplingFilter& filter, int64_t chunk) const override {
    const int64_t rows = hidden.size(0);
    const Tensor x = hidden.detach();
    Tensor result = at::empty({rows, 2}, at::kFloat);
    for (int64_t row = 0; row < rows; row += chunk) {
      const Tensor logits = product(x.slice(0, row, row + chunk), head);
      kernels_.head.score(view(logits), filter, data<int64_t>(targets) + row,
                          data(result) + 2 * row);
    }
    return record(std::move(result), {hidden}, [=, this](const Tensor& dy) {
      const Tensor dx = recycled_tensor(x.sizes());
      for (int64_t row = 0; row < rows; row += chunk) {
        const Tensor part = x.slice(0, row, row + chunk);
        const Tensor logits = product(part, head);
        kernels_.head.score_backward(view(logits), filter, data<int64_t>(targets) + row,
                                     data(dy) + 2 * row);
        differentiate_product(part, head, logits, dx.slice(0, row, row + chunk));
      }
      return Gradients{dx};
    });
  }

  std::vector<DrawnToken> sample(const Tensor& hidden, const Weight& head,
                                 std::span<const Draw> draws) const override {
    std::vector<DrawnToken> drawn(draws.size());
    kernels_.head.sample(view(product(hidden, head)), draws, drawn.data());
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
  static cpu::Logits view(const Tensor& logits) {
    return {data(logits), logits.size(0), logits.size(1)};
  }

  cpu::PackedMatrix packed(const Weight& weight, int64_t index = 0) const {
    const int64_t offset = index * weight.values.size(1) * weight.values.element_size();
    return {static_cast<std::byte*>(weight.values.data_ptr()) + offset, weight.shape.end()[-2],
            weight.shape.back(), precision()};
  }

  cpu::ExpertLayer view(const ExpertPass& pass) const {
    return {pass.buckets,         data(pass.x),           data(pass.weights),
            packed(pass.gate_up), packed(pass.down),      data(pass.gates),
            data(pass.ups),       data(pass.activations), data(pass.outputs)};
  }

  Tensor product(const Tensor& x, const Weight& weight, const float* bias = nullptr,
                 const float* residual = nullptr) const {
    TORCH_INTERNAL_ASSERT(x.size(1) == weight.shape[1]);
    Tensor y = recycled_tensor({x.size(0), weight.shape[0]});
    kernels_.matmul.forward(data(x), x.size(0), packed(weight), bias, residual, data(y));
    return y;
  }

  void differentiate_product(const Tensor& x, const Weight& weight, const Tensor& dy,
                             const Tensor& dx) const {
    kernels_.matmul.input_gradient(data(dy), x.size(0), packed(weight), data(dx));
    if (!weight.gradient.defined()) return;
    kernels_.matmul.add_weight_gradient(data(dy), data(x), x.size(0), packed(weight),
                                        data(weight.gradient));
  }

  Gradients differentiate_experts(const ExpertPass& pass, const Tensor& dy) const {
    const Tensor dx = recycled_tensor(pass.x.sizes());
    const Tensor d_weights = recycled_tensor(pass.weights.sizes());
    const Tensor d_gates = pass.buffer(pass.gate_up);
    const Tensor d_ups = pass.buffer(pass.gate_up);
    const Tensor d_rows = pass.buffer(pass.down);
    kernels_.experts.backward(view(pass),
                              {data(dy), data(dx), data(d_weights), data(pass.gate_up.gradient),
                               data(pass.down.gradient), data(d_gates), data(d_ups), data(d_rows)});
    return {dx, d_weights};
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
                           stored_type());
  }

  cpu::Kernels kernels_;
};

}  // namespace

std::shared_ptr<const Backend> make_cpu_backend(const cpu::Kernels& kernels, Precision precision) {
  return std::make_shared<CpuBackend>(kernels, precision);
}

}  // namespace samestep
