#include "commands/plan/activations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <variant>

#include "ops/cuda/scan_plan.h"

namespace samestep {
namespace {

// Sizes are counted in floats, so that a BF16 value is half of one and an index is two.
constexpr double kHalf = 0.5;
constexpr double kIndex = 2;
constexpr double kScanChunkRows = cuda::ScanPlan::kChunkRows;

int64_t as_bytes(double floats) { return std::llround(floats * sizeof(float)); }

struct Cost {
  double kept = 0;      // From forward until backward.
  double forward = 0;   // Besides that, for a moment in forward,
  double backward = 0;  // and in backward.

  Cost times(double rows) const { return {kept * rows, forward * rows, backward * rows}; }
  // One op after another: what they keep adds up, and their moments do not.
  Cost then(const Cost& next) const {
    return {kept + next.kept, std::max(forward, next.forward), std::max(backward, next.backward)};
  }
  Cost operator+(const Cost& other) const {
    return {kept + other.kept, forward + other.forward, backward + other.backward};
  }
};

class Blocks {
 public:
  Blocks(const Job& job, const RankState& rank, const PassSize& size, Spread spread)
      : job_(job),
        model_(*job.model),
        shard_(rank.shard),
        layout_(rank.place.layout),
        rows_(size.rows),
        context_rows_(size.context_rows),
        hidden_(model_.hidden()),
        input_(job.on_cpu() ? 1 : kHalf),
        spread_(spread) {}

  // They are numbered as in Shard::units.
  size_t last() const { return shard_.blocks.size; }

  double residual() const { return rows_ * hidden_; }

  // The norm keeps the residual, and the first product the norm's output. A sum over tensor ranks
  // has copies to send and to receive.
  Cost cost(size_t unit) const {
    const double sum = layout_.tensor == 1 ? 0 : layout_.tensor == 2 ? 4 : 3;
    const Cost mixer = std::visit([&](const auto& each) { return of(each); }, mixer_of(unit));
    return Cost{1 + input_, 1, 2}.times(residual()) +
           mixer.then(Cost{0, sum, sum}.times(residual())) + adapters(unit);
  }

  // A trace holds each router's logits and choices, and the balance loss their gradient.
  double traced(size_t unit) const {
    if (!std::holds_alternative<ExpertMixer>(mixer_of(unit))) return 0;
    const double logits = job_.trainer_config().balance.has_loss() ? 2 : 1;
    return rows_ * (logits * model_.experts.experts + kIndex * model_.experts.routing.top_k);
  }

 private:
  const Mixer& mixer_of(size_t unit) const {
    return model_.blocks[shard_.blocks.begin + unit - 1].mixer;
  }

  // An adapter keeps its narrow values, and on CUDA its own rounding of the input. Its terms are
  // as wide as the product's output, and are joined.
  Cost adapters(size_t unit) const {
    Cost cost;
    for (const ParameterId id : shard_.units[unit]) {
      const Parameter& parameter = model_.table.parameters[id];
      const std::vector<int64_t>& shape = shard_.slices[id].shape;
      if (parameter.adapters.empty()) continue;
      const double narrow = model_.table.parameters[parameter.adapters[0].b].columns;
      const double each = parameter.stack > 0 ? narrow * model_.experts.routing.top_k
                                              : narrow + (job_.on_cpu() ? 0 : kHalf * shape[1]);
      const double terms = parameter.stack > 0 ? 0 : shape[0];
      cost = cost.then({each * std::ssize(parameter.adapters), terms, 0});
    }
    return cost.times(rows_);
  }

  Cost of(const AttentionMixer& mixer) const {
    const AttentionShape& shape = shard_.attention;
    const double qkv = shape.width();
    const double queries = shape.query_width();
    if (job_.on_cpu()) {
      const double unnormed = mixer.head_norms ? qkv : 0;
      return Cost{unnormed + qkv + queries + shape.heads, qkv, 3 * queries + qkv}.times(rows_);
    }
    // Flash attention gathers each sample's keys and values, and sums their gradients in FP32.
    const double unturned = mixer.head_norms || !model_.rope_frequencies.empty() ? qkv : 0;
    const double kept = unturned + kHalf * (qkv + 2 * queries) + shape.heads;
    return Cost{kept, qkv + queries, 3 * queries + qkv}.times(rows_) +
           Cost{0, kHalf, 2.5}.times(2 * context_rows_ * shape.kv_width());
  }

  Cost of(const MlpMixer& mixer) const {
    const double up = shard_.slices[mixer.up.weight].shape[0];
    const double inner = shard_.slices[mixer.down.weight].shape[1];
    if (job_.on_cpu()) return Cost{up + inner, 0, up}.times(rows_);
    return Cost{up + kHalf * inner, inner, up + kHalf * inner}.times(rows_);
  }

  Cost of(const MambaMixer& /*mixer*/) const {
    const MambaShape& shape = shard_.mamba;
    const double inner = shape.inner();
    const double channels = shape.channels();
    if (job_.on_cpu()) {
      const double kept = shape.width() + channels + 3 * inner;
      return Cost{kept, 0, shape.width() + channels - inner}.times(rows_);
    }
    // The chunked scan keeps nothing, and backward runs it again: the convolution's terms, each
    // chunk's decays and state, and the shares of every chunk in every later one.
    const double chunks = rows_ / kScanChunkRows;
    const double scan = rows_ * (4 * channels + 9 * inner + 3 * shape.heads * kScanChunkRows) +
                        chunks * (3 * inner * shape.state + 3 * shape.heads * chunks);
    return {rows_ * (shape.width() + (1 + kHalf) * inner), scan, 1.5 * scan};
  }

  Cost of(const ExpertMixer& mixer) const {
    const ExpertShape& shape = model_.experts;
    const double routes = (1 + kIndex) * shape.routing.top_k;
    Cost cost = Cost{shape.experts + routes, 0, 3.0 * shape.experts}.times(rows_);
    if (mixer.shared) cost = cost.then(of(*mixer.shared));
    if (mixer.latent) cost.kept += 2 * rows_ * shape.hidden;
    return cost.then(layout_.expert == 1 ? local_experts(mixer) : dispatched_experts(mixer));
  }

  // Tensor ranks that do not split the experts split the tokens.
  double own_tokens() const { return rows_ * layout_.expert_tensor / layout_.tensor; }

  Cost local_experts(const ExpertMixer& mixer) const {
    const int64_t top_k = model_.experts.routing.top_k;
    if (job_.on_cpu()) return experts(mixer, own_tokens() * top_k, 0);
    // The choices of other ranks' tokens are blanked on the card, and so still have rows.
    return experts(mixer, rows_ * top_k, rows_ * top_k) + Cost{mixer.latent ? 0 : residual()};
  }

  Cost dispatched_experts(const ExpertMixer& mixer) const {
    const ExpertShape& shape = model_.experts;
    const int64_t top_k = shape.routing.top_k;
    const double sent = own_tokens() * top_k;
    const double everyone = own_tokens() * layout_.expert;
    const bool even = spread_ == Spread::kEven;
    const double choices = even ? sent : everyone * std::min(top_k, shard_.experts.experts);
    if (job_.config.parallel.dispatch.kind == DispatcherKind::kAllToAll) {
      // A row arrives for each choice, and one returns for each that was sent.
      return experts(mixer, choices, choices) +
             Cost{choices + sent, choices + kHalf * (choices + sent), 2 * choices - sent}.times(
                 shape.hidden);
    }
    const double arrivals = everyone * (even ? chance_of_visit(shape, layout_.expert) : 1);
    const double map = 2 * rows_ * layout_.expert * top_k;
    return experts(mixer, choices, arrivals * top_k) +
           Cost{arrivals, arrivals, 2 * arrivals}.times(shape.hidden) + Cost{0, 2 * map, 2 * map};
  }

  // `slots` are the choices with those of other ranks' experts, for which CUDA's fused kernel makes
  // room too.
  Cost experts(const ExpertMixer& mixer, double choices, double slots) const {
    const double hidden = shard_.experts.hidden;
    const double inner = shard_.experts.width;
    const double up = inner * first_projections(shard_.experts.activation);
    if (job_.on_cpu()) return Cost{up + inner + hidden, 0, up + hidden}.times(choices);
    // Backward computes the first product again, and each weight's gradient in BF16.
    const double gradient = kHalf * values_in(shard_.slices[mixer.up].boxes);
    return Cost{0, kHalf * (inner + hidden) * slots,
                (3.5 * hidden + 2.5 * up + 1.5 * inner) * choices + gradient};
  }

  const Job& job_;
  const Architecture& model_;
  const Shard& shard_;
  const Layout& layout_;
  double rows_;
  double context_rows_;
  double hidden_;
  double input_;  // A product keeps its input in FP32 on CPUs, and in BF16 on CUDA.
  Spread spread_;
};

// Tensor ranks pad their columns, trade them and join them.
int64_t logit_bytes(const Job& job, const RankState& rank, int64_t rows, bool backward) {
  const double copies = rank.place.layout.tensor > 1 ? 3 : 1;
  const double rounded = backward && !job.on_cpu() ? kHalf : 0;
  return as_bytes((copies + rounded) * rows * rank.shard.vocab.size);
}

void keep_larger(Working& most, const Working& other) {
  if (other.total() > most.total()) most = other;
}

}  // namespace

Working forward_pass(const Job& job, const RankState& rank, const PassSize& size,
                     int64_t logit_rows, Spread spread) {
  const Blocks blocks(job, rank, size, spread);
  Working most;
  for (size_t unit = 1; unit <= blocks.last(); ++unit) {
    const Cost cost = blocks.cost(unit);
    keep_larger(most, {as_bytes(cost.kept + cost.forward)});
  }
  if (!rank.place.is_last_stage()) return most;
  keep_larger(most, {as_bytes(size.head_rows * job.model->hidden()),
                     logit_bytes(job, rank, std::min(logit_rows, size.head_rows), false)});
  return most;
}

Working training_pass(const Job& job, const RankState& rank, const PassSize& size, Spread spread) {
  const ScoringOptions& options = job.trainer_config().scoring;
  const Blocks blocks(job, rank, size, spread);
  const double gradient = blocks.residual();
  Working most{as_bytes(gradient), 0, reduce_unit_bytes(job, rank, 0)};
  double kept = 0;
  for (size_t unit = 1; unit <= blocks.last(); ++unit) {
    const Cost cost = blocks.cost(unit);
    keep_larger(most, {as_bytes(kept + cost.kept + std::max(cost.forward, cost.backward))});
    keep_larger(most, {as_bytes(kept + gradient), 0, reduce_unit_bytes(job, rank, unit)});
    kept += options.activation_checkpointing ? blocks.residual() + blocks.traced(unit) : cost.kept;
  }
  if (rank.place.is_last_stage()) {
    // The head's rows, their norm and its gradient.
    keep_larger(most, {as_bytes(kept + 3.0 * size.head_rows * job.model->hidden()),
                       logit_bytes(job, rank, std::min(options.chunk_size, size.head_rows), true)});
    keep_larger(most,
                {as_bytes(kept + gradient), 0, reduce_unit_bytes(job, rank, blocks.last() + 1)});
  }
  const int64_t later_stages = rank.place.layout.pipeline - 1 - rank.place.stage();
  most.activations += as_bytes(kept) * std::min(2 * later_stages, size.count - 1);
  return most;
}

int64_t dispatcher_bytes(const Job& job, const Layout& layout) {
  const DispatchConfig& config = job.config.parallel.dispatch;
  if (layout.expert == 1 || config.kind != DispatcherKind::kHybridEp) return 0;
  const ExpertShape& shape = job.model->experts;
  const int64_t domains = layout.expert / layout.ranks_per_domain;
  const int64_t relayed = layout.ranks_per_domain > 1 ? domains : 0;
  // A share that is no whole subtree returns several sums, and never more than one a choice.
  const int64_t sums =
      std::has_single_bit(static_cast<uint64_t>(layout.expert)) ? 1 : shape.routing.top_k;
  const int64_t rows = sums * (domains > 1 ? 1 + 2 * relayed : relayed);
  return as_bytes(2 * config.chunk_tokens * rows * shape.hidden);
}

double chance_of_visit(const ExpertShape& shape, int64_t groups) {
  const int64_t elsewhere = shape.experts - shape.experts / groups;
  double none = 1;
  for (int64_t i = 0; i < shape.routing.top_k; ++i) {
    none *= std::max<double>(elsewhere - i, 0) / static_cast<double>(shape.experts - i);
  }
  return 1 - none;
}

}  // namespace samestep
