#include <algorithm>
#include <cmath>

#include "kernels/cpu/isa/activations.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/threads.h"

// The kernels that see one token at a time: RMS norm, RoPE and the activations.
namespace samestep::cpu::SAMESTEP_ISA {
namespace {

float inverse_rms(const float* x, const NormShape& shape) {
  return 1 / std::sqrt(dot(x, x, shape.width) / static_cast<float>(shape.width) + shape.eps);
}

void rms_norm(const float* x, const float* weight, const NormShape& shape, float* y) {
  for_each_row(shape.rows, shape.count * shape.width, [&](int64_t row) {
    for (int64_t i = 0; i < shape.count; ++i) {
      const int64_t start = row * shape.row_stride + i * shape.width;
      const Vec scale(inverse_rms(x + start, shape));
      for_each_vector(shape.width, [&](int64_t at, int64_t n) {
        store(load(x + start + at, n) * scale * load(weight + at, n), y + start + at, n);
      });
    }
  });
}

void differentiate_norm(const float* x, const float* weight, const float* dy,
                        const NormShape& shape, float* dx, float* dw) {
  const Vec scale(inverse_rms(x, shape));
  const float projection = sum_over(shape.width, [&](int64_t at, int64_t n) {
    return load(dy + at, n) * load(weight + at, n) * (load(x + at, n) * scale);
  });
  const Vec mean_projection(projection / static_cast<float>(shape.width));
  for_each_vector(shape.width, [&](int64_t at, int64_t n) {
    const Vec unit = load(x + at, n) * scale;
    const Vec gradient = load(dy + at, n);
    store((gradient * load(weight + at, n) - unit * mean_projection) * scale, dx + at, n);
    store(fma(gradient, unit, load(dw + at, n)), dw + at, n);
  });
}

void rms_norm_backward(const float* x, const float* weight, const float* dy, const NormShape& shape,
                       float* dx, float* dw_partials) {
  run_tasks(ceil_div(shape.rows, kNormPartialRows), [&](int64_t task) {
    float* dw = dw_partials + task * shape.width;
    std::fill_n(dw, shape.width, 0.0F);
    const int64_t end = std::min(shape.rows, (task + 1) * kNormPartialRows);
    for (int64_t row = task * kNormPartialRows; row < end; ++row) {
      for (int64_t i = 0; i < shape.count; ++i) {
        const int64_t start = row * shape.row_stride + i * shape.width;
        differentiate_norm(x + start, weight, dy + start, shape, dx + start, dw);
      }
    }
  });
}

void rope(const float* qkv, const RopeTable& table, const AttentionShape& shape, float direction,
          float* out) {
  const int64_t half = table.pairs;
  const int64_t rotated = shape.query_width() + shape.kv_width();
  const int64_t first_copied = 2 * half < shape.head_dim ? 0 : rotated;
  for_each_row(table.rows, shape.width(), [&](int64_t row) {
    const float* from = qkv + row * shape.width();
    float* to = out + row * shape.width();
    std::copy(from + first_copied, from + shape.width(), to + first_copied);
    for_each_vector(half, [&](int64_t at, int64_t n) {
      const Vec cos = load(table.data + 2 * row * half + at, n);
      const Vec sin = load(table.data + (2 * row + 1) * half + at, n) * Vec(direction);
      for (int64_t i = at; i < rotated; i += shape.head_dim) {
        const Vec first = load(from + i, n);
        const Vec second = load(from + i + half, n);
        store(first * cos - second * sin, to + i, n);
        store(second * cos + first * sin, to + i + half, n);
      }
    });
  });
}

template <class Body>
void with_values(const Activations& x, const Body& body) {
  if (x.precision == Precision::kBfloat16) return body(static_cast<const uint16_t*>(x.data));
  body(static_cast<const float*>(x.data));
}

void activate(Activation activation, const Activations& x, int64_t rows, int64_t width, float* y) {
  const int64_t stride = first_projections(activation) * width;
  const bool gated = first_projections(activation) == 2;
  with_values(x, [&](const auto* values) {
    for_each_row(rows, stride, [&](int64_t row) {
      for_each_vector(width, [&](int64_t column, int64_t n) {
        const auto* at = values + row * stride + column;
        store(gated ? glu(activation, load(at, n), load(at + width, n)) : relu_squared(load(at, n)),
              y + row * width + column, n);
      });
    });
  });
}

void activate_backward(Activation activation, const Activations& x, const float* dy, int64_t rows,
                       int64_t width, float* dx) {
  const int64_t stride = first_projections(activation) * width;
  with_values(x, [&](const auto* values) {
    for_each_row(rows, stride, [&](int64_t row) {
      for_each_vector(width, [&](int64_t column, int64_t n) {
        const int64_t at = row * stride + column;
        const Vec first = load(values + at, n);
        const Vec gradient = load(dy + row * width + column, n);
        if (activation == Activation::kSquaredRelu)
          return store(relu_squared_gradient(first, gradient), dx + at, n);
        const auto [gate, up] =
            glu_gradient(activation, first, load(values + at + width, n), gradient);
        store(gate, dx + at, n);
        store(up, dx + at + width, n);
      });
    });
  });
}

void gate(const float* x, const Gates& gates, int64_t rows, int64_t width, float* y) {
  for_each_row(rows, width, [&](int64_t row) {
    for_each_vector(width, [&](int64_t column, int64_t n) {
      const int64_t at = row * width + column;
      const Vec logit = gates.is_by_row ? Vec(gates.logits[row]) : load(gates.logits + at, n);
      store(load(x + at, n) * gate_value(gates.kind, logit), y + at, n);
    });
  });
}

}  // namespace

extern const RowKernels kRows{rms_norm, rms_norm_backward, rope, activate, activate_backward, gate};

}  // namespace samestep::cpu::SAMESTEP_ISA
