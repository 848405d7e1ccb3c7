#include <algorithm>

#include "kernels/cpu/isa/activations.h"
#include "kernels/cpu/isa/operands.h"

// A mixture of SwiGLU experts. The grouped products run the dense product's tasks, so a token's
// rows have the same bits whichever tokens share its experts.
namespace samestep::cpu::SAMESTEP_ISA {
namespace {

static_assert(ExpertBuckets::kMaxBlockRows <= kTaskRows);

// Leaves the ids ascending. Comparing strictly sends a tie to the lower id.
void choose_experts(const float* logits, int64_t experts, int64_t top_k, int64_t* ids) {
  for (int64_t expert = 0; expert < experts; ++expert) {
    int64_t place = std::min(expert, top_k);
    for (; place > 0 && logits[expert] > logits[ids[place - 1]]; --place) {
      if (place < top_k) ids[place] = ids[place - 1];
    }
    if (place < top_k) ids[place] = expert;
  }
  std::sort(ids, ids + top_k, [](int64_t a, int64_t b) { return a < b; });
}

void route(const Logits& logits, const Routing& routing, int64_t* ids, float* weights) {
  const int64_t experts = logits.vocab;
  for_each_row(logits.rows, 8 * experts, [&](int64_t token) {
    const float* row = logits.data + token * experts;
    int64_t* chosen = ids + token * routing.top_k;
    choose_experts(row, experts, routing.top_k, chosen);
    float* shares = thread_scratch(experts);
    const Vec peak(largest(row, experts));
    float total = sum_over(experts, [&](int64_t at, int64_t n) {
      const Vec share = keep_first(n, exp(load(row + at, n) - peak), 0);
      store(share, shares + at, n);
      return share;
    });
    if (routing.renormalise) {
      total = 0;
      for (int64_t i = 0; i < routing.top_k; ++i) total += shares[chosen[i]];
    }
    for (int64_t i = 0; i < routing.top_k; ++i) {
      weights[token * routing.top_k + i] = shares[chosen[i]] / total;
    }
  });
}

// Calls body(expert, rows, panels) for each task of a product whose rows are bucketed.
template <class Body>
void for_each_block(const ExpertBuckets& buckets, int64_t columns, const Body& body) {
  const int64_t panels = ceil_div(columns, kPanel);
  const int64_t parts = ceil_div(panels, kTaskPanels);
  run_tasks(std::ssize(buckets.blocks) * parts, [&](int64_t task) {
    const auto& [expert, row, rows] = buckets.blocks[task / parts];
    body(expert, Range{row, rows}, even_part(panels, 1, task % parts, parts));
  });
}

// An output that hands each vector of sums to body(index, count, sums).
template <class Body>
auto by_vector(int64_t columns, Body body) {
  return [=](int64_t row, int64_t column, const PanelRow& sums) {
    body(row * columns + column, columns - column, sums.low);
    body(row * columns + column + kLanes, columns - column - kLanes, sums.high);
  };
}

// Sums a token's weighted rows in a binary tree that halves the range of expert ids, skipping the
// halves that it did not choose. A rank that owns a subtree can then send its sum alone, and the
// total still has these bits.
struct TreeSum {
  const ExpertLayer& layer;
  int64_t width;

  // `spare` has a row for each further level.
  void write(Range choices, Range experts, float* sum, float* spare) const {
    if (choices.size == 1) return write_weighted(choices.begin, sum);
    const Range low{experts.begin, experts.size / 2};
    const Range high{low.end(), experts.size - low.size};
    int64_t count = 0;
    while (count < choices.size &&
           layer.buckets.expert_of_choice[choices.begin + count] < high.begin) {
      ++count;
    }
    if (count == 0 || count == choices.size)
      return write(choices, count == 0 ? high : low, sum, spare);
    write({choices.begin, count}, low, sum, spare);
    write({choices.begin + count, choices.size - count}, high, spare, spare + width);
    for_each_vector(width, [&](int64_t at, int64_t n) {
      store(load(sum + at, n) + load(spare + at, n), sum + at, n);
    });
  }

  void write_weighted(int64_t choice, float* to) const {
    const float* row = layer.outputs + layer.buckets.row_of_choice[choice] * width;
    const Vec weight(layer.weights[choice]);
    for_each_vector(width,
                    [&](int64_t at, int64_t n) { store(load(row + at, n) * weight, to + at, n); });
  }
};

void combine(const ExpertLayer& layer, const float* residual, float* y) {
  const ExpertBuckets& buckets = layer.buckets;
  const int64_t width = layer.down.outputs;
  for_each_row(buckets.tokens(), buckets.top_k * width, [&](int64_t token) {
    float* sum = y + token * width;
    TreeSum{layer, width}.write({token * buckets.top_k, buckets.top_k}, {0, buckets.experts()}, sum,
                                thread_scratch(buckets.top_k * width));
    if (residual == nullptr) return;
    for_each_vector(width, [&](int64_t at, int64_t n) {
      store(load(sum + at, n) + load(residual + token * width + at, n), sum + at, n);
    });
  });
}

template <class Stored>
void run_experts(const ExpertLayer& layer, const Panels<Stored>& gate_up) {
  const int64_t width = layer.gate_up.outputs;
  const int64_t hidden = layer.gate_up.inputs;
  const Precision precision = layer.gate_up.precision;
  const Rows tokens{layer.x, hidden, precision, layer.buckets.token_of_row.data()};
  const auto activate = by_vector(width, [&layer](int64_t at, int64_t n, Vec up) {
    store(up, layer.ups + at, n);
    store(gated_silu(load(layer.gates + at, n), up), layer.activations + at, n);
  });
  for_each_block(layer.buckets, width, [&](int64_t expert, Range rows, Range panels) {
    const Weight<Stored> gate{gate_up.matrix(2 * expert, layer.gate_up)};
    const Weight<Stored> up{gate_up.matrix(2 * expert + 1, layer.gate_up)};
    ProductTask(tokens, gate, rows, panels, hidden).run(Result{layer.gates, width});
    ProductTask(tokens, up, rows, panels, hidden).run(activate);
  });

  const Panels<Stored> down{static_cast<Stored*>(layer.down.data), width};
  const Rows activations{layer.activations, width, precision};
  const auto round = by_vector(hidden, [&layer](int64_t at, int64_t n, Vec sums) {
    store(round_to(layer.down.precision, sums), layer.outputs + at, n);
  });
  for_each_block(layer.buckets, hidden, [&](int64_t expert, Range rows, Range panels) {
    const Weight<Stored> weight{down.matrix(expert, layer.down)};
    ProductTask(activations, weight, rows, panels, width).run(round);
  });
}

void forward(const ExpertLayer& layer, const float* residual, float* y) {
  with_panels(layer.gate_up, [&](const auto& gate_up) { run_experts(layer, gate_up); });
  combine(layer, residual, y);
}

// Gives each row its share of its token's gradient, and each choice its weight's.
void distribute(const ExpertLayer& layer, const ExpertGradient& d) {
  const int64_t width = layer.down.outputs;
  for_each_row(std::ssize(layer.buckets.row_of_choice), 2 * width, [&](int64_t choice) {
    const float* dy = d.y + choice / layer.buckets.top_k * width;
    const int64_t start = layer.buckets.row_of_choice[choice] * width;
    d.weights[choice] = dot(dy, layer.outputs + start, width);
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
      for (int64_t i = 0; i < buckets.top_k; ++i) sum = sum + load(rows + own[i] * width + at, n);
      store(sum, dx + token * width + at, n);
    });
  });
}

// For each expert, dw += dy^T x over its rows. `dw_stride` floats lie between experts.
void add_weight_gradients(const ExpertBuckets& buckets, const TransposedRows& dy, const Columns& x,
                          float* dw, int64_t dw_stride) {
  const int64_t panels = ceil_div(x.columns, kPanel);
  const int64_t row_parts = ceil_div(dy.stride, kTaskRows);
  const int64_t column_parts = ceil_div(panels, kTaskPanels);
  run_tasks(buckets.experts() * column_parts * row_parts, [&](int64_t task) {
    const int64_t expert = task / (column_parts * row_parts);
    const int64_t first = buckets.first_row[expert];
    const int64_t depth = buckets.first_row[expert + 1] - first;
    if (depth == 0) return;
    float* own = dw + expert * dw_stride;
    ProductTask(TransposedRows{dy.data + first * dy.stride, dy.stride}, x.from_row(first),
                even_part(dy.stride, kTileRows, task % row_parts, row_parts),
                even_part(panels, 1, task / row_parts % column_parts, column_parts), depth)
        .run(Result{own, x.columns, nullptr, own});
  });
}

template <class Stored>
void differentiate_down(const ExpertLayer& layer, const ExpertGradient& d,
                        const Panels<Stored>& down) {
  const int64_t hidden = layer.down.outputs;
  const int64_t width = layer.down.inputs;
  const auto split = by_vector(width, [&](int64_t at, int64_t n, Vec gradient) {
    const auto [gate, up] =
        gated_silu_gradient(load(layer.gates + at, n), load(layer.ups + at, n), gradient);
    store(gate, d.gates + at, n);
    store(up, d.ups + at, n);
  });
  for_each_block(layer.buckets, width, [&](int64_t expert, Range rows, Range panels) {
    ProductTask(Rows{d.rows, hidden, Precision::kFloat32},
                TransposedWeight<Stored>{down.matrix(expert, layer.down)}, rows, panels, hidden)
        .run(split);
  });
  if (d.down == nullptr) return;
  add_weight_gradients(layer.buckets, {d.rows, hidden},
                       {layer.activations, width, layer.down.precision}, d.down, hidden * width);
}

template <class Stored>
void differentiate_gate_up(const ExpertLayer& layer, const ExpertGradient& d,
                           const Panels<Stored>& gate_up) {
  const int64_t width = layer.gate_up.outputs;
  const int64_t hidden = layer.gate_up.inputs;
  const Columns tokens{layer.x, hidden, layer.gate_up.precision, layer.buckets.token_of_row.data()};
  for (const int64_t half : {0, 1}) {
    const float* d_half = half == 0 ? d.gates : d.ups;
    for_each_block(layer.buckets, hidden, [&](int64_t expert, Range rows, Range panels) {
      ProductTask(Rows{d_half, width, Precision::kFloat32},
                  TransposedWeight<Stored>{gate_up.matrix(2 * expert + half, layer.gate_up)}, rows,
                  panels, width)
          .run(Result{d.rows, hidden, nullptr, half == 0 ? nullptr : d.rows});
    });
    if (d.gate_up == nullptr) continue;
    add_weight_gradients(layer.buckets, {d_half, width}, tokens, d.gate_up + half * width * hidden,
                         2 * width * hidden);
  }
}

void backward(const ExpertLayer& layer, const ExpertGradient& d) {
  distribute(layer, d);
  with_panels(layer.down, [&](const auto& down) { differentiate_down(layer, d, down); });
  with_panels(layer.gate_up,
              [&](const auto& gate_up) { differentiate_gate_up(layer, d, gate_up); });
  collect(layer.buckets, d.rows, layer.down.outputs, d.x);
}

}  // namespace

extern const ExpertKernels kExperts{route, forward, backward};

}  // namespace samestep::cpu::SAMESTEP_ISA
