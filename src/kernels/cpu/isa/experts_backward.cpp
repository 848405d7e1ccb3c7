#include "kernels/cpu/isa/activations.h"
#include "kernels/cpu/isa/experts.h"

namespace samestep::cpu::SAMESTEP_ISA {
namespace {

// Gives each row its share of its token's gradient, and each choice its weight's.
void distribute(const ExpertLayer& layer, const ExpertGradient& d) {
  const int64_t width = layer.down.outputs;
  for_each_row(std::ssize(layer.buckets.row_of_choice), 2 * width, [&](int64_t choice) {
    const float* dy = d.y + choice / layer.buckets.top_k * width;
    const int64_t start = layer.buckets.row_of_choice[choice] * width;
    d.weights[choice] = start < 0 ? 0 : dot(dy, layer.outputs + start, width);
    if (start < 0) return;
    const Vec weight(layer.weights[choice]);
    for_each_vector(width, [&](int64_t at, int64_t n) {
      store(load(dy + at, n) * weight, d.rows + start + at, n);
    });
  });
}

void collect(const ExpertBuckets& buckets, const float* rows, int64_t width, float* dx) {
  for_each_row(buckets.tokens(), buckets.top_k * width, [&](int64_t token) {
    const int64_t* own = &buckets.row_of_choice[token * buckets.top_k];
    for_each_vector(width, [&](int64_t at, int64_t n) {
      Vec sum(0);
      for (int64_t i = 0; i < buckets.top_k; ++i) {
        if (own[i] >= 0) sum = sum + load(rows + own[i] * width + at, n);
      }
      store(sum, dx + token * width + at, n);
    });
  });
}

// For each expert, dw += dy^T x over its rows. `dw_stride` floats lie between experts.
template <class Right>
void add_outer_products(const ExpertBuckets& buckets, const TransposedRows& dy, const Right& x,
                        int64_t columns, float* dw, int64_t dw_stride) {
  using Unit = decltype(Right::left(dy))::Unit;
  const int64_t panels = ceil_div(columns, kPanel);
  const int64_t row_parts = ceil_div(dy.stride, Unit::kTaskRows);
  const int64_t column_parts = ceil_div(panels, Unit::kTaskPanels);
  run_tasks(buckets.experts() * column_parts * row_parts, [&](int64_t task) {
    const int64_t expert = task / (column_parts * row_parts);
    const int64_t first = buckets.first_row[expert];
    const int64_t depth = buckets.first_row[expert + 1] - first;
    if (depth == 0) return;
    float* own = dw + expert * dw_stride;
    ProductTask(Right::left({dy.data + first * dy.stride, dy.stride}), x.from_row(first),
                even_part(dy.stride, Unit::kRows, task % row_parts, row_parts),
                even_part(panels, 1, task / row_parts % column_parts, column_parts), depth)
        .run(Result{own, columns, nullptr, own});
  });
}

// The gradients of an expert's outputs: those of the gates and the ups, or of one matrix.
using Parts = std::span<const float* const>;

// dx = dy w, summed over each expert's matrices, and added to dx if it `accumulates`.
void input_gradient(const ExpertBuckets& buckets, Parts dy, const PackedMatrix& stack, float* dx,
                    bool accumulates) {
  with_transposed_weight(stack, [&](const auto& matrices) {
    for (int64_t part = 0; part < std::ssize(dy); ++part) {
      for_each_block(buckets, stack.inputs, {}, [&](int64_t expert, Range rows, Range columns) {
        ProductTask(matrices.left({dy[part], stack.outputs}),
                    matrices.matrix(std::ssize(dy) * expert + part, stack), rows, columns,
                    stack.outputs)
            .run(Result{dx, stack.inputs, nullptr, accumulates || part > 0 ? dx : nullptr});
      });
    }
  });
}

// `dw` is null if the weight is frozen. `gather` is as in Rows.
void add_weight_gradients(const ExpertBuckets& buckets, Parts dy, const float* x,
                          const int64_t* gather, const PackedMatrix& stack, float* dw) {
  if (dw == nullptr) return;
  const int64_t size = stack.outputs * stack.inputs;
  with_columns({x, stack.inputs, precision_of(stack.format), gather}, [&](const auto& right) {
    for (int64_t part = 0; part < std::ssize(dy); ++part) {
      add_outer_products(buckets, {dy[part], stack.outputs}, right, stack.inputs, dw + part * size,
                         std::ssize(dy) * size);
    }
  });
}

// `db` is null if there is no bias to train.
void add_bias_gradients(const ExpertBuckets& buckets, Parts dy, int64_t width, float* db) {
  if (db == nullptr) return;
  run_tasks(buckets.experts() * std::ssize(dy), [&](int64_t matrix) {
    const int64_t expert = matrix / std::ssize(dy);
    float* sums = db + matrix * width;
    for (int64_t row = buckets.first_row[expert]; row < buckets.first_row[expert + 1]; ++row) {
      const float* terms = dy[matrix % std::ssize(dy)] + row * width;
      for_each_vector(width, [&](int64_t at, int64_t n) {
        store(load(sums + at, n) + load(terms + at, n), sums + at, n);
      });
    }
  });
}

// Writes the adapter's term of dx.
void differentiate_adapter(const ExpertBuckets& buckets, const PackedAdapter& adapter,
                           const AdapterGradient& d, Parts dy, const float* x,
                           const int64_t* gather, float* dx) {
  add_weight_gradients(buckets, dy, adapter.narrow, nullptr, adapter.b, d.b);
  input_gradient(buckets, dy, adapter.b, d.narrow, /*accumulates=*/false);
  scale_values(d.narrow, buckets.rows() * adapter.a.outputs, adapter.scale);
  add_weight_gradients(buckets, {&d.narrow, 1}, x, gather, adapter.a, d.a);
  input_gradient(buckets, {&d.narrow, 1}, adapter.a, dx, /*accumulates=*/false);
}

// Also applies the activation's derivative, as it stores the results.
template <class Right>
void differentiate_down(const ExpertLayer& layer, const ExpertGradient& d, const Right& down) {
  const int64_t hidden = layer.down.outputs;
  const int64_t width = layer.down.inputs;
  const Parts dy{&d.rows, 1};
  const bool adapted = layer.down_adapter.exists();
  if (adapted) {
    differentiate_adapter(layer.buckets, layer.down_adapter, d.down_adapter, dy, layer.activations,
                          nullptr, d.ups);
  }
  const auto split = by_vector(width, [&](int64_t at, int64_t n, Vec gradient) {
    if (adapted) gradient = gradient + load(d.ups + at, n);
    const Vec up = load(layer.ups + at, n);
    if (layer.activation == Activation::kSquaredRelu) {
      return store(relu_squared_gradient(up, gradient), d.ups + at, n);
    }
    const GatedGradient parts =
        glu_gradient(layer.activation, load(layer.gates + at, n), up, gradient);
    store(parts.gate, d.gates + at, n);
    store(parts.up, d.ups + at, n);
  });
  for_each_block(layer.buckets, width, {}, [&](int64_t expert, Range rows, Range panels) {
    ProductTask(Right::left({d.rows, hidden}), down.matrix(expert, layer.down), rows, panels,
                hidden)
        .run(split);
  });
  add_weight_gradients(layer.buckets, dy, layer.activations, nullptr, layer.down, d.down);
  add_bias_gradients(layer.buckets, dy, hidden, d.down_bias);
}

void differentiate_up(const ExpertLayer& layer, const ExpertGradient& d) {
  const std::array<const float*, 2> both{d.gates, d.ups};
  const Parts dy = std::span(both).last(first_projections(layer.activation));
  const int64_t* tokens = layer.buckets.token_of_row.data();
  const bool adapted = layer.up_adapter.exists();
  if (adapted) {
    differentiate_adapter(layer.buckets, layer.up_adapter, d.up_adapter, dy, layer.x, tokens,
                          d.rows);
  }
  input_gradient(layer.buckets, dy, layer.up, d.rows, /*accumulates=*/adapted);
  add_weight_gradients(layer.buckets, dy, layer.x, tokens, layer.up, d.up);
  add_bias_gradients(layer.buckets, dy, layer.up.outputs, d.up_bias);
}

}  // namespace

void experts_backward(const ExpertLayer& layer, const ExpertGradient& d) {
  distribute(layer, d);
  with_transposed_weight(layer.down, [&](const auto& down) { differentiate_down(layer, d, down); });
  differentiate_up(layer, d);
  collect(layer.buckets, d.rows, layer.down.outputs, d.x);
}

}  // namespace samestep::cpu::SAMESTEP_ISA
