#include <algorithm>
#include <array>

#include "kernels/cpu/isa/blocked_product.h"
#include "kernels/cpu/kernels.h"

namespace samestep::cpu::SAMESTEP_ISA {
namespace {

using Square = std::array<float, kPanel * kPanel>;

// Activations [rows, depth] on the left.
struct Rows {
  static constexpr int64_t kRowStride = kSegment;
  static constexpr int64_t kDepthStride = 1;
  const float* data;
  int64_t stride;
  Precision precision;

  static int64_t tile_offset(int64_t tile, int64_t tile_rows) {
    return tile * tile_rows * kSegment;
  }

  void pack(Range rows, int64_t /*tile_rows*/, Range segment, float* to) const {
    for (int64_t row = 0; row < rows.size; ++row) {
      copy_padded(data + (rows.begin + row) * stride + segment.begin, segment.size, precision,
                  to + row * kSegment, round_up(segment.size, kLanes));
    }
  }
};

// Activations [depth, rows] on the left.
struct TransposedRows {
  static constexpr int64_t kRowStride = 1;
  static constexpr int64_t kDepthStride = kPaddedTileRows;
  const float* data;
  int64_t stride;

  // One step of padding keeps the tiles, which pack fills side by side, out of one cache set.
  static int64_t tile_offset(int64_t tile, int64_t /*tile_rows*/) {
    return tile * (kSegment + 1) * kDepthStride;
  }

  void pack(Range rows, int64_t tile_rows, Range segment, float* to) const {
    for (int64_t k = 0; k < segment.size; ++k) {
      const float* from = data + (segment.begin + k) * stride + rows.begin;
      for (int64_t tile = 0, row = 0; row < rows.size; ++tile, row += tile_rows) {
        copy_padded(from + row, rows.size - row, Precision::kFloat32,
                    to + tile_offset(tile, tile_rows) + k * kDepthStride, kDepthStride);
      }
    }
  }
};

template <class Stored>
struct Panels {
  Stored* data;
  int64_t inputs;

  Stored* at(int64_t panel, int64_t input) const {
    return data + (panel * inputs + input) * kPanel;
  }

  void widen(int64_t panel, Range range, float* to) const {
    for (int64_t k = 0; k < range.size; ++k) {
      store_row(load_row(at(panel, range.begin + k)), to + k * kPanel);
    }
  }
};

// A packed weight on the right, summed over its inputs.
template <class Stored>
struct Weight {
  Panels<Stored> panels;

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t tiles, float* scratch,
                  const Body& body) const {
    // Widening in registers costs every tile a little; widening once costs a pass over the block.
    if (std::is_same_v<Stored, float> || tiles <= 3) return body(panels.at(panel, segment.begin));
    panels.widen(panel, segment, scratch);
    body(scratch);
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t tiles) const {
    const int64_t stride = ceil_div(kPanel * sizeof(Stored), tiles);
    return {reinterpret_cast<const char*>(panels.at(panel, begin)) + tile * kSegment * stride,
            stride};
  }
};

// A packed weight on the right, summed over its outputs. Backward needs no second copy.
template <class Stored>
struct TransposedWeight {
  Panels<Stored> panels;

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t /*tiles*/, float* scratch,
                  const Body& body) const {
    const Range inputs{panel * kPanel, std::min(kPanel, panels.inputs - panel * kPanel)};
    alignas(64) Square square;
    if (inputs.size < kPanel) square.fill(0);
    for (int64_t k = 0; k < segment.size; k += kPanel) {
      panels.widen((segment.begin + k) / kPanel, inputs, square.data());
      transpose(square.data(), kPanel, kPanel, scratch + k * kPanel, kPanel);
    }
    body(scratch);
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t /*tiles*/) const {
    const Stored* square = panels.at(begin / kPanel + tile % (kSegment / kPanel), panel * kPanel);
    return {reinterpret_cast<const char*>(square),
            ceil_div(kPanel * kPanel * sizeof(Stored), kSegment)};
  }
};

// Activations [depth, columns] on the right.
struct Columns {
  const float* data;
  int64_t columns;
  Precision precision;

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t /*tiles*/, float* scratch,
                  const Body& body) const {
    for (int64_t k = 0; k < segment.size; ++k) {
      copy_padded(data + (segment.begin + k) * columns + panel * kPanel, columns - panel * kPanel,
                  precision, scratch + k * kPanel, kPanel);
    }
    body(scratch);
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t /*tiles*/) const {
    const float* first = data + begin * columns + panel * kPanel + tile % 2 * kLanes;
    return {reinterpret_cast<const char*>(first), columns * static_cast<int64_t>(sizeof(float))};
  }
};

// result = sums + bias + addend
struct Result {
  float* data;
  int64_t columns;
  const float* bias = nullptr;
  const float* addend = nullptr;

  SAMESTEP_INLINE void operator()(int64_t row, int64_t column, PanelRow sums) const {
    const int64_t at = row * columns + column;
    const int64_t count = columns - column;
    if (bias != nullptr) sums = sums + load_row(bias + column, count);
    if (addend != nullptr) sums = sums + load_row(addend + at, count);
    store_row(sums, data + at, count);
  }
};

template <class Body>
void with_panels(const PackedMatrix& weight, const Body& body) {
  with_stored_type(weight.precision, weight.data,
                   [&]<class Stored>(Stored* data) { body(Panels<Stored>{data, weight.inputs}); });
}

template <class Stored>
void pack_panel(const float* weight, int64_t outputs, const Panels<Stored>& panels, int64_t panel) {
  alignas(64) Square rows{};
  alignas(64) Square columns;
  const int64_t row_count = std::min(kPanel, outputs - panel * kPanel);
  for (int64_t input = 0; input < panels.inputs; input += kPanel) {
    const int64_t count = std::min(kPanel, panels.inputs - input);
    for (int64_t row = 0; row < row_count; ++row) {
      const float* from = weight + (panel * kPanel + row) * panels.inputs + input;
      store_row(load_row(from, count), &rows[row * kPanel]);
    }
    transpose(rows.data(), kPanel, kPanel, columns.data(), kPanel);
    for (int64_t k = 0; k < count; ++k) {
      store_row(load_row(&columns[k * kPanel]), panels.at(panel, input + k));
    }
  }
}

void pack(const float* weight, const PackedMatrix& into) {
  with_panels(into, [&](const auto& panels) {
    for_each_row(ceil_div(into.outputs, kPanel), into.inputs * kPanel,
                 [&](int64_t panel) { pack_panel(weight, into.outputs, panels, panel); });
  });
}

void gather(const PackedMatrix& weight, std::span<const int64_t> ids, float* out) {
  with_panels(weight, [&](const auto& panels) {
    for_each_row(std::ssize(ids), weight.inputs * kPanel, [&](int64_t row) {
      for (int64_t k = 0; k < weight.inputs; ++k) {
        out[row * weight.inputs + k] =
            get_column(panels.at(ids[row] / kPanel, k), ids[row] % kPanel);
      }
    });
  });
}

void forward(const float* x, int64_t rows, const PackedMatrix& weight, const float* bias,
             const float* residual, float* y) {
  with_panels(weight, [&]<class Stored>(const Panels<Stored>& panels) {
    multiply({rows, weight.outputs, weight.inputs}, Rows{x, weight.inputs, weight.precision},
             Weight<Stored>{panels}, Result{y, weight.outputs, bias, residual});
  });
}

void input_gradient(const float* dy, int64_t rows, const PackedMatrix& weight, float* dx) {
  with_panels(weight, [&]<class Stored>(const Panels<Stored>& panels) {
    multiply({rows, weight.inputs, weight.outputs}, Rows{dy, weight.outputs, Precision::kFloat32},
             TransposedWeight<Stored>{panels}, Result{dx, weight.inputs});
  });
}

void add_weight_gradient(const float* dy, const float* x, int64_t rows, const PackedMatrix& weight,
                         float* dw) {
  multiply({weight.outputs, weight.inputs, rows}, TransposedRows{dy, weight.outputs},
           Columns{x, weight.inputs, weight.precision}, Result{dw, weight.inputs, nullptr, dw});
}

}  // namespace

extern const MatmulKernels kMatmul{kPanel,  pack,           gather,
                                   forward, input_gradient, add_weight_gradient};

}  // namespace samestep::cpu::SAMESTEP_ISA
