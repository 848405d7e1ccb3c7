#include "ops/costs.h"

#include "kernels/cuda/attention_plan.h"
#include "ops/cuda/chunked_scan.h"
#include "ops/cuda/paths.h"
#include "ops/decode_buffers.h"

namespace samestep {

Cost OpCosts::head_norm_and_rope(const AttentionShape& shape, bool norms) const {
  return {norms ? product_input() * shape.width() : 0};
}

Cost OpCosts::attention(const AttentionShape& shape, double rows) const {
  const double qkv = shape.width();
  const double queries = shape.query_width();
  if (on_cpu_) return Cost{qkv + queries + shape.heads, qkv, 3 * queries + qkv}.times(rows);
  // Keys with many readers have partial gradients in FP32.
  const double partial_rows = std::min<double>(rows, cuda::kMostKeyPartials * cuda::kKeyTaskKeys);
  const Cost activations = Cost{qkv + queries, qkv, queries + qkv}.times(Cost::kHalf * rows);
  return activations +
         Cost{rows * shape.heads, 0, rows * shape.heads + 2 * partial_rows * shape.kv_width()};
}

Cost OpCosts::activate(Activation activation, int64_t width) const {
  const double inner = width;
  const double up = inner * first_projections(activation);
  if (on_cpu_)
    return {precision_ == Precision::kBfloat16 ? Cost::kHalf * up : up, up + inner, up + inner};
  return Cost{up + inner, 0, up + inner}.times(Cost::kHalf);
}

Cost OpCosts::mamba(const MambaShape& shape, double rows) const {
  const double inner = shape.inner();
  const double channels = shape.channels();
  if (on_cpu_) {
    const double kept = shape.width() + channels + 2 * inner;
    return Cost{kept, 0, shape.width() + channels - inner}.times(rows);
  }
  // The recurrence keeps nothing, and backward runs the chunked scan: the convolution's terms, each
  // chunk's decays and state, and the shares of every chunk in every later one.
  constexpr double kChunkRows = cuda::ScanPlan::kChunkRows;
  const double chunks = rows / kChunkRows;
  const double scan = rows * (4 * channels + 9 * inner + 3 * shape.heads * kChunkRows) +
                      chunks * (3 * inner * shape.state + 3 * shape.heads * chunks);
  return {rows * (Cost::kHalf * shape.width() + (1 + Cost::kHalf) * inner), rows * channels,
          1.5 * scan};
}

Cost OpCosts::delta_rule(const DeltaShape& shape, double rows) const {
  const double inner = shape.inner();
  const double channels = shape.channels();
  const Cost after = Cost{product_input()}.then(gate()).times(inner * rows);
  if (on_cpu_) return Cost{2 * channels + 2 * inner, 0, 2 * channels}.times(rows).then(after);
  // Backward runs the convolution again in ATen, and the sweeps have terms for each head and marks.
  // Each sequence has two more states. It is taken to have 256 rows.
  const double states = 1.0 / kDeltaMarkRows + 2.0 / 256;
  const double sweeps =
      3.0 * shape.heads * shape.key_dim + 2 * inner + states * shape.state_values();
  return Cost{Cost::kHalf * channels + 2 * inner, channels, 5 * channels + sweeps}.times(rows).then(
      after);
}

// A trace holds the logits and the choices, and the balance loss adds the logits' gradient.
Cost OpCosts::route(const ExpertShape& shape, bool has_balance_loss) {
  const double logits = shape.experts;
  const double ids = Cost::kIndex * shape.routing.top_k;
  return {logits + ids + shape.routing.top_k, 0, 3 * logits,
          (has_balance_loss ? 2 : 1) * logits + ids};
}

Cost OpCosts::experts(const ExpertShape& held, double choices) const {
  const double hidden = held.hidden;
  const double inner = held.width;
  const double up = inner * first_projections(held.activation);
  if (on_cpu_) {  // The kernels work on FP32 copies of what is kept.
    const double all = up + inner + hidden;
    const double kept = precision_ == Precision::kBfloat16 ? Cost::kHalf * all : all;
    return Cost{kept, all - kept, all - kept + up + hidden}.times(choices);
  }
  return Cost{up, inner + hidden, up + std::max(2 * inner, hidden)}.times(Cost::kHalf * choices);
}

// CUDA has rows for every choice that could be of a held expert, and keeps none of them.
Cost OpCosts::some_experts(const ExpertShape& held, double tokens, double choices) const {
  if (on_cpu_) return experts(held, choices);
  const Cost most = experts(held, tokens * std::min(held.routing.top_k, held.experts));
  return {0, most.forward, most.kept + most.backward};
}

// Adapters keep their narrow values, but for experts' on CUDA.
Cost OpCosts::adapters(int64_t all_ranks, int64_t choices) const {
  if (choices > 0) return {on_cpu_ ? static_cast<double>(all_ranks * choices) : 0};
  return {product_input() * all_ranks};
}

double OpCosts::decode_graphs(const DecodeLimits& limits) const {
  if (on_cpu_) return 0;
  const int64_t rows = std::min(limits.rows, cuda::kLibraryRows - 1);
  const int64_t partials =
      std::min(cuda::kMostPartials, rows * ceil_div(limits.context_tokens, cuda::kSpanKeys));
  return static_cast<double>(rows * limits.vocab + partials * limits.attention.query_width());
}

}  // namespace samestep
