#include <algorithm>

#include "kernels/cpu/isa/products.h"

namespace samestep::cpu::SAMESTEP_ISA {
namespace {

// Of the outputs.
Range rows_of(const PackedMatrix& weight, int64_t panel) {
  return {panel * kPanel, std::min(kPanel, weight.outputs - panel * kPanel)};
}

template <class Stored>
void pack_panel(const float* from, int64_t row_count, const Panels<Stored>& panels, int64_t panel) {
  alignas(64) Square rows{};
  alignas(64) Square columns;
  for (int64_t input = 0; input < panels.inputs; input += kPanel) {
    const int64_t count = std::min(kPanel, panels.inputs - input);
    for (int64_t row = 0; row < row_count; ++row)
      store_row(load_row(from + row * panels.inputs + input, count), &rows[row * kPanel]);
    transpose(rows.data(), kPanel, kPanel, columns.data(), kPanel);
    panels.narrow(panel, {input, round_up(count, panels.kStep)}, columns.data());
  }
}

template <class Stored>
void unpack_panel(const Panels<Stored>& panels, int64_t panel, int64_t row_count, float* to) {
  alignas(64) Square columns{};
  alignas(64) Square rows;
  for (int64_t input = 0; input < panels.inputs; input += kPanel) {
    const int64_t count = std::min(kPanel, panels.inputs - input);
    panels.widen(panel, {input, round_up(count, panels.kStep)}, columns.data());
    transpose(columns.data(), kPanel, kPanel, rows.data(), kPanel);
    for (int64_t row = 0; row < row_count; ++row)
      store_row(load_row(&rows[row * kPanel]), to + row * panels.inputs + input, count);
  }
}

// Calls body(panels, panel, rows) on all threads.
template <class Body>
void for_each_panel(const PackedMatrix& weight, const Body& body) {
  with_panels(weight, [&](const auto& panels) {
    for_each_row(ceil_div(weight.outputs, kPanel), weight.inputs * kPanel,
                 [&](int64_t panel) { body(panels, panel, rows_of(weight, panel)); });
  });
}

void pack(const float* weight, const PackedMatrix& into) {
  for_each_panel(into, [&](const auto& panels, int64_t panel, Range rows) {
    pack_panel(weight + rows.begin * into.inputs, rows.size, panels, panel);
  });
}

void unpack(const PackedMatrix& weight, float* out) {
  for_each_panel(weight, [&](const auto& panels, int64_t panel, Range rows) {
    unpack_panel(panels, panel, rows.size, out + rows.begin * weight.inputs);
  });
}

void rewrite(const PackedMatrix& weight,
             const std::function<void(int64_t, int64_t, float*)>& change) {
  for_each_panel(weight, [&](const auto& panels, int64_t panel, Range rows) {
    float* values = thread_scratch(kPanel * weight.inputs);
    unpack_panel(panels, panel, rows.size, values);
    change(rows.begin, rows.size, values);
    pack_panel(values, rows.size, panels, panel);
  });
}

void gather(const PackedMatrix& weight, std::span<const int64_t> ids, float* out) {
  with_panels(weight, [&](const auto& panels) {
    for_each_row(std::ssize(ids), weight.inputs * kPanel, [&](int64_t row) {
      for (int64_t k = 0; k < weight.inputs; ++k) {
        out[row * weight.inputs + k] = panels.get(ids[row] / kPanel, k, ids[row] % kPanel);
      }
    });
  });
}

void forward(const float* x, int64_t rows, const PackedMatrix& weight, const float* bias,
             const float* addend, OutputColumns y) {
  with_weight(weight, [&](const auto& right) {
    multiply({rows, weight.outputs, weight.inputs}, right.left({x, weight.inputs, weight.format}),
             right, Result{y.data, weight.outputs, bias, addend, y.stride});
  });
}

void input_gradient(OutputColumns dy, int64_t rows, const PackedMatrix& weight, const float* addend,
                    float* dx) {
  with_transposed_weight(weight, [&](const auto& right) {
    multiply({rows, weight.inputs, weight.outputs}, right.left({dy.data, dy.stride}), right,
             Result{dx, weight.inputs, nullptr, addend});
  });
}

void add_weight_gradient(OutputColumns dy, const float* x, int64_t rows, const PackedMatrix& weight,
                         float* dw) {
  with_columns({x, weight.inputs, precision_of(weight.format)}, [&](const auto& right) {
    multiply({weight.outputs, weight.inputs, rows}, right.left({dy.data, dy.stride}), right,
             Result{dw, weight.inputs, nullptr, dw});
  });
}

}  // namespace

extern const MatmulKernels kMatmul{
    kPanel, kPairStep, pack, unpack, rewrite, gather, forward, input_gradient, add_weight_gradient};

}  // namespace samestep::cpu::SAMESTEP_ISA
