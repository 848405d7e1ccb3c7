#include "kernels/cpu/isa/experts.h"

#include "kernels/cpu/isa/activations.h"

namespace samestep::cpu::SAMESTEP_ISA {
namespace {

// Sums a token's weighted rows in a binary tree that halves the range of expert ids, skipping the
// halves that it did not choose. A rank that owns a subtree can then send its sum alone, and the
// total still has these bits.
struct TreeSum {
  const TokenSums& terms;

  // `spare` has a row for each further level.
  void write(Range choices, Range experts, float* sum, float* spare) const {
    if (choices.size == 1) return write_weighted(choices.begin, sum);
    const Range low{experts.begin, experts.size / 2};
    const Range high{low.end(), experts.size - low.size};
    int64_t count = 0;
    while (count < choices.size && terms.expert_of_choice[choices.begin + count] < high.begin) {
      ++count;
    }
    if (count == 0 || count == choices.size)
      return write(choices, count == 0 ? high : low, sum, spare);
    write({choices.begin, count}, low, sum, spare);
    write({choices.begin + count, choices.size - count}, high, spare, spare + terms.width);
    for_each_vector(terms.width, [&](int64_t at, int64_t n) {
      store(load(sum + at, n) + load(spare + at, n), sum + at, n);
    });
  }

  void write_weighted(int64_t choice, float* to) const {
    const float* row = terms.rows + terms.row_of_choice[choice] * terms.width;
    const Vec weight(terms.weights != nullptr ? terms.weights[choice] : 1);
    for_each_vector(terms.width,
                    [&](int64_t at, int64_t n) { store(load(row + at, n) * weight, to + at, n); });
  }
};

void sum_by_token(const TokenSums& terms, const float* residual, float* y) {
  const int64_t width = terms.width;
  for_each_row(terms.tokens, terms.top_k * width, [&](int64_t token) {
    float* sum = y + token * width;
    Range choices{token * terms.top_k, terms.top_k};
    while (choices.size > 0 && terms.expert_of_choice[choices.end() - 1] < 0) --choices.size;
    while (choices.size > 0 && terms.expert_of_choice[choices.begin] < 0)
      choices = {choices.begin + 1, choices.size - 1};
    if (choices.size > 0) {
      TreeSum{terms}.write(choices, {0, terms.experts}, sum, thread_scratch(terms.top_k * width));
    } else {
      for_each_vector(width, [&](int64_t at, int64_t n) { store(Vec(0), sum + at, n); });
    }
    if (residual == nullptr) return;
    for_each_vector(width, [&](int64_t at, int64_t n) {
      store(load(sum + at, n) + load(residual + token * width + at, n), sum + at, n);
    });
  });
}

Traversal traversal_of(const ExpertTiles& tiles) { return {tiles.depth, tiles.stages - 1}; }

// An expert's gate and up projections as one matrix with interleaved panels, so that they share
// their packed rows. Without a gate it is the up projection itself.
template <class Right>
struct FirstProjections {
  static constexpr int64_t kChain = Right::kChain;
  std::array<Right, 2> parts;
  int64_t gated;  // 0 or 1.

  template <class... Rest>
  void with_block(int64_t panel, const Rest&... rest) const {
    parts[panel & gated].with_block(panel >> gated, rest...);
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t tiles) const {
    return parts[panel & gated].lookahead(panel >> gated, begin, tile, tiles);
  }
};

// x w^T, where w is matrix `part` of each expert's `parts`.
void multiply_grouped(const ExpertBuckets& buckets, const Rows& x, const PackedMatrix& stack,
                      int64_t part, int64_t parts, const Result& result) {
  with_wide_weight(stack, [&](const auto& matrices) {
    for_each_block(buckets, stack.outputs, {}, [&](int64_t expert, Range rows, Range columns) {
      const auto weight = matrices.matrix(parts * expert + part, stack);
      ProductTask(weight.left(x), weight, rows, columns, stack.inputs).run(result);
    });
  });
}

// Where each of an expert's matrices will have its product stored.
using Terms = std::span<float* const>;

void copy_biases(const ExpertBuckets& buckets, const float* biases, int64_t width, Terms terms) {
  run_tasks(buckets.experts(), [&](int64_t expert) {
    for (int64_t part = 0; part < std::ssize(terms); ++part) {
      const float* bias = biases + (expert * std::ssize(terms) + part) * width;
      for (int64_t row = buckets.first_row[expert]; row < buckets.first_row[expert + 1]; ++row)
        std::copy_n(bias, width, terms[part] + row * width);
    }
  });
}

void apply_adapter(const ExpertBuckets& buckets, const PackedAdapter& adapter, const Rows& x,
                   Terms terms, bool accumulates) {
  const auto& [a, b, scale, narrow] = adapter;
  multiply_grouped(buckets, {x.data, x.stride, a.format, x.gather}, a, 0, 1, {narrow, a.outputs});
  scale_values(narrow, buckets.rows() * a.outputs, scale);
  for (int64_t part = 0; part < std::ssize(terms); ++part) {
    multiply_grouped(buckets, {narrow, b.inputs, b.format}, b, part, std::ssize(terms),
                     {terms[part], b.outputs, nullptr, accumulates ? terms[part] : nullptr});
  }
}

// The first product gathers its tokens as it packs them, and activates as it stores.
template <class Right>
void project_up(const ExpertLayer& layer, const ExpertTiles& tiles, const Right& stack) {
  const int64_t width = layer.up.outputs;
  const int64_t hidden = layer.up.inputs;
  const int64_t count = first_projections(layer.activation);
  const int64_t gated = count - 1;
  const auto tokens =
      Right::left({layer.x, hidden, layer.up.format, layer.buckets.token_of_row.data()});
  const bool adds = layer.up_adapter.exists() || layer.up_bias != nullptr;
  const Result gates{layer.gates, width, nullptr, adds ? layer.gates : nullptr};
  const auto activate = by_vector(width, [&layer, gated, adds](int64_t at, int64_t n, Vec up) {
    if (adds) up = up + load(layer.ups + at, n);
    store(up, layer.ups + at, n);
    store(gated != 0 ? glu(layer.activation, load(layer.gates + at, n), up) : relu_squared(up),
          layer.activations + at, n);
  });
  const auto output = [&](int64_t row, int64_t column, const PanelRow& sums) {
    const int64_t panel = column / kPanel;
    if ((panel & gated) == gated) return activate(row, (panel >> gated) * kPanel, sums);
    gates(row, (panel >> gated) * kPanel, sums);
  };
  for_each_block(layer.buckets, width, tiles, [&](int64_t expert, Range rows, Range panels) {
    const FirstProjections<Right> weight{
        {stack.matrix(count * expert, layer.up), stack.matrix(count * expert + gated, layer.up)},
        gated};
    ProductTask(tokens, weight, rows, {count * panels.begin, count * panels.size}, hidden,
                traversal_of(tiles))
        .run(output);
  });
}

template <class Right>
void project_down(const ExpertLayer& layer, const ExpertTiles& tiles, const Right& stack) {
  const int64_t hidden = layer.down.outputs;
  const int64_t width = layer.down.inputs;
  const auto activations = Right::left({layer.activations, width, layer.down.format});
  const bool adds = layer.down_adapter.exists() || layer.down_bias != nullptr;
  const auto round = by_vector(hidden, [&layer, adds](int64_t at, int64_t n, Vec sums) {
    if (adds) sums = sums + load(layer.outputs + at, n);
    store(round_to(precision_of(layer.down.format), sums), layer.outputs + at, n);
  });
  for_each_block(layer.buckets, hidden, tiles, [&](int64_t expert, Range rows, Range panels) {
    ProductTask(activations, stack.matrix(expert, layer.down), rows, panels, width,
                traversal_of(tiles))
        .run(round);
  });
}

void forward(const ExpertLayer& layer, const ExpertTiles& tiles, const float* residual, float* y) {
  const ExpertBuckets& buckets = layer.buckets;
  // A bias and an adapter's term go first, and the product adds its own to them.
  const auto begin_with = [&](const float* bias, const PackedAdapter& adapter, const Rows& x,
                              int64_t width, Terms terms) {
    if (bias != nullptr) copy_biases(buckets, bias, width, terms);
    if (adapter.exists()) apply_adapter(buckets, adapter, x, terms, bias != nullptr);
  };
  const std::array firsts{layer.gates, layer.ups};
  begin_with(layer.up_bias, layer.up_adapter,
             {.data = layer.x, .stride = layer.up.inputs, .gather = buckets.token_of_row.data()},
             layer.up.outputs, std::span(firsts).last(first_projections(layer.activation)));
  with_weight(layer.up, [&](const auto& stack) { project_up(layer, tiles, stack); });
  begin_with(layer.down_bias, layer.down_adapter, {layer.activations, layer.down.inputs},
             layer.down.outputs, {&layer.outputs, 1});
  with_weight(layer.down, [&](const auto& stack) { project_down(layer, tiles, stack); });
  sum_by_token(
      {layer.outputs, buckets.row_of_choice.data(), buckets.expert_of_choice.data(), layer.weights,
       buckets.tokens(), buckets.top_k, buckets.all_experts, layer.down.outputs},
      residual, y);
}

}  // namespace

extern const ExpertKernels kExperts{route, forward, experts_backward, sum_by_token};

}  // namespace samestep::cpu::SAMESTEP_ISA
