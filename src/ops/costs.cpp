#include "ops/costs.h"

#include "ops/cuda/chunked_scan.h"

namespace samestep {

Cost OpCosts::head_norm_and_rope(const AttentionShape& shape, bool norms, bool rope) const {
  return {norms || (rope && !on_cpu_) ? static_cast<double>(shape.width()) : 0};
}

Cost OpCosts::attention(const AttentionShape& shape, double rows, double context_rows) const {
  const double qkv = shape.width();
  const double queries = shape.query_width();
  if (on_cpu_) return Cost{qkv + queries + shape.heads, qkv, 3 * queries + qkv}.times(rows);
  // Flash attention gathers each sample's keys and values, and sums their gradients in FP32.
  const double kept = Cost::kHalf * (qkv + 2 * queries) + shape.heads;
  return Cost{kept, qkv + queries, 3 * queries + qkv}.times(rows) +
         Cost{0, Cost::kHalf, 2.5}.times(2 * context_rows * shape.kv_width());
}

Cost OpCosts::activate(Activation activation, int64_t width) const {
  const double inner = width;
  const double up = inner * first_projections(activation);
  if (on_cpu_) return {up + inner, 0, up};
  return {up + Cost::kHalf * inner, inner, up + Cost::kHalf * inner};
}

Cost OpCosts::mamba(const MambaShape& shape, double rows) const {
  const double inner = shape.inner();
  const double channels = shape.channels();
  if (on_cpu_) {
    const double kept = shape.width() + channels + 3 * inner;
    return Cost{kept, 0, shape.width() + channels - inner}.times(rows);
  }
  // The chunked scan keeps nothing, and backward runs it again: the convolution's terms, each
  // chunk's decays and state, and the shares of every chunk in every later one.
  constexpr double kChunkRows = cuda::ScanPlan::kChunkRows;
  const double chunks = rows / kChunkRows;
  const double scan = rows * (4 * channels + 9 * inner + 3 * shape.heads * kChunkRows) +
                      chunks * (3 * inner * shape.state + 3 * shape.heads * chunks);
  return {rows * (shape.width() + (1 + Cost::kHalf) * inner), scan, 1.5 * scan};
}

// A trace holds the logits and the choices, and the balance loss adds the logits' gradient.
Cost OpCosts::route(const ExpertShape& shape, bool has_balance_loss) {
  const double logits = shape.experts;
  const double ids = Cost::kIndex * shape.routing.top_k;
  return {logits + ids + shape.routing.top_k, 0, 3 * logits,
          (has_balance_loss ? 2 : 1) * logits + ids};
}

Cost OpCosts::experts(const ExpertShape& held, double choices, double slots) const {
  const double hidden = held.hidden;
  const double inner = held.width;
  const double up = inner * first_projections(held.activation);
  if (on_cpu_) return Cost{up + inner + hidden, 0, up + hidden}.times(choices);
  // Backward computes the first product again, and each weight's gradient in BF16.
  const double gradient = Cost::kHalf * held.experts * up * hidden;
  return {0, Cost::kHalf * (inner + hidden) * slots,
          (3.5 * hidden + 2.5 * up + 1.5 * inner) * choices + gradient};
}

Cost OpCosts::local_experts(const ExpertShape& held, double rows, double own_rows,
                            bool is_input_counted) const {
  const int64_t top_k = held.routing.top_k;
  if (on_cpu_) return experts(held, own_rows * top_k, 0);
  // The choices of other ranks' tokens are blanked on the card, and so still have rows.
  return experts(held, rows * top_k, rows * top_k) +
         Cost{is_input_counted ? 0 : rows * held.hidden};
}

}  // namespace samestep
