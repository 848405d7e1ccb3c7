#include "model/context_parallel.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "model/sharding.h"
#include "ops/autograd.h"
#include "ops/buffers.h"

namespace samestep {
namespace {

using Columns = std::vector<Interval>;

// A rank's heads, and the groups of keys and values, or of B and C, that those read.
struct HeadShare {
  HeadShare(int64_t all_heads, int64_t all_groups, int64_t rank, int64_t ranks) {
    const int64_t in_group = all_heads / all_groups;
    const int64_t busy =
        ranks <= all_groups ? ranks : all_groups * std::min(ranks / all_groups, in_group);
    if (rank >= busy) return;
    heads = Band{all_groups, in_group}.part(rank, busy);
    groups = Band{all_groups}.part(rank, busy);
  }

  Interval heads;
  Interval groups;
};

int64_t width_of(const Columns& columns) {
  int64_t width = 0;
  for (const Interval& run : columns) width += run.size;
  return width;
}

// An all-to-all between a rank's rows of a matrix and all rows of some of its columns.
class Trade {
 public:
  Trade(RankGroup ranks, int64_t rows, int64_t width,
        const std::function<Columns(int64_t)>& columns_of)
      : ranks_(std::move(ranks)), rows_(rows), width_(width) {
    for (int64_t rank = 0; rank < ranks_.size(); ++rank) columns_.push_back(columns_of(rank));
    for (int64_t rank = 0; rank < ranks_.size(); ++rank) {
      of_own_rows_.push_back(rows_of(ranks_.rank()) * width_of(columns_[rank]));
      of_own_columns_.push_back(rows_of(rank) * width_of(columns_[ranks_.rank()]));
    }
  }

  // Each is the other's gradient. All ranks must give the same type, even those with no column.
  Tensor to_columns(const Tensor& x) const {
    return record(send_rows(x.detach()), {x},
                  [*this](const Tensor& dy) { return std::vector{send_columns(dy)}; });
  }
  Tensor to_rows(const Tensor& x) const {
    return record(send_columns(x.detach()), {x},
                  [*this](const Tensor& dy) { return std::vector{send_rows(dy)}; });
  }

 private:
  int64_t rows_of(int64_t rank) const { return Interval{0, rows_}.block(rank, ranks_.size()).size; }

  // Calls visit(columns of x, their place in the message).
  template <class Visit>
  void for_each_run(const Tensor& x, const Tensor& message, const Visit& visit) const {
    for (int64_t rank = 0, used = 0; rank < ranks_.size(); used += of_own_rows_[rank++]) {
      const Tensor block =
          message.narrow(0, used, of_own_rows_[rank]).view({x.size(0), width_of(columns_[rank])});
      for (int64_t at = 0; const auto [first, size] : columns_[rank])
        visit(x.narrow(1, first, size), block.narrow(1, std::exchange(at, at + size), size));
    }
  }

  Tensor send_rows(const Tensor& x) const {
    const Tensor message = recycled_beside(x, {total(of_own_rows_)}, x.scalar_type());
    for_each_run(x, message, [](const Tensor& run, const Tensor& place) { place.copy_(run); });
    return ranks_.exchange(message, of_own_rows_, of_own_columns_)
        .view({rows_, width_of(columns_[ranks_.rank()])});
  }

  // Columns that several ranks have are summed.
  Tensor send_columns(const Tensor& x) const {
    const Tensor message = ranks_.exchange(x.contiguous().flatten(), of_own_columns_, of_own_rows_);
    Tensor rows = recycled_beside(x, {rows_of(ranks_.rank()), width_}, x.scalar_type()).zero_();
    for_each_run(rows, message, [](const Tensor& run, const Tensor& place) { run.add_(place); });
    return rows;
  }

  RankGroup ranks_;
  int64_t rows_;
  int64_t width_;
  std::vector<Columns> columns_;  // By rank.
  Counts of_own_rows_;            // The values that pass between this rank and each other.
  Counts of_own_columns_;
};

// Copies of some rows of a layer's weights.
class WeightParts {
 public:
  Weight take(const Weight& whole, const Columns& runs) {
    if (!whole.values.defined()) return {};
    std::vector<Tensor> pieces;
    for (const auto [first, size] : runs) pieces.push_back(whole.values.narrow(0, first, size));
    Weight part{{}, whole.format, at::cat(pieces), {}, {}};
    part.shape = part.values.sizes().vec();
    if (!whole.gradient.defined() || !c10::GradMode::is_enabled()) return part;
    part.gradient = part.values.new_zeros(part.shape);
    for (int64_t at = 0; const auto [first, size] : runs) {
      gradients_.emplace_back(whole.gradient.narrow(0, first, size),
                              part.gradient.narrow(0, std::exchange(at, at + size), size));
    }
    return part;
  }

  // When backward gets to `x`, the parts' gradients are added to the weights'.
  Tensor before(const Tensor& x) const {
    return record(x.detach(), {x}, [gradients = gradients_](const Tensor& dy) {
      for (const auto& [whole, part] : gradients) whole.add_(part);
      return std::vector{dy};
    });
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> gradients_;
};

// Of x, B and C, among the convolution's channels.
Columns channels_of(const MambaShape& shape, const HeadShare& share) {
  const Interval states = share.groups.times(shape.state).shifted(shape.inner());
  return {share.heads.times(shape.head_dim), states, states.shifted(shape.groups * shape.state)};
}

// Of queries, keys and values.
Columns channels_of(const DeltaShape& shape, const HeadShare& share) {
  const Interval queries = share.groups.times(shape.key_dim);
  return {queries, queries.shifted(shape.key_width()),
          share.heads.times(shape.value_dim).shifted(2 * shape.key_width())};
}

// A layer whose heads each need all rows.
struct HeadedOp {
  int64_t heads;
  int64_t groups;
  int64_t head_dim;  // Of its result.
  std::function<Columns(const HeadShare&)> inputs_of;
  std::function<Tensor(const Tensor& inputs, const HeadShare&)> run;
  at::ScalarType result_type;
};

Tensor run_by_heads(const RankGroup& ranks, int64_t rows, const Tensor& x, const HeadedOp& op) {
  const auto share = [&](int64_t rank) {
    return HeadShare(op.heads, op.groups, rank, ranks.size());
  };
  const auto inputs = [&](int64_t rank) { return op.inputs_of(share(rank)); };
  const auto outputs = [&](int64_t rank) { return Columns{share(rank).heads.times(op.head_dim)}; };
  Tensor heads = Trade(ranks, rows, x.size(1), inputs).to_columns(x);
  if (const HeadShare own = share(ranks.rank()); own.heads.size > 0) heads = op.run(heads, own);
  return Trade(ranks, rows, op.heads * op.head_dim, outputs).to_rows(heads.to(op.result_type));
}

}  // namespace

Tensor ContextParallelOps::attention(const Tensor& qkv, const AttentionShape& shape,
                                     const HeadSteps& steps, const Tensor& /*kv_store*/) const {
  const auto inputs_of = [&](const HeadShare& share) {
    const Interval keys = share.groups.times(shape.head_dim).shifted(shape.query_width());
    return Columns{share.heads.times(shape.head_dim), keys, keys.shifted(shape.kv_width())};
  };
  const auto run = [&](const Tensor& heads, const HeadShare& own) {
    AttentionShape part = shape;
    part.heads = own.heads.size;
    part.kv_heads = own.groups.size;
    WeightParts parts;
    const Weight sinks = parts.take(steps.sinks, {own.heads});
    return ops_.attention(parts.before(heads), part, layout_.attention, {}, sinks);
  };
  const at::ScalarType type = ops_.activation_type();
  return run_by_heads(ranks_, layout_.rows(), ops_.prepare_heads(qkv, shape, steps).to(type),
                      {shape.heads, shape.kv_heads, shape.head_dim, inputs_of, run, type});
}

Tensor ContextParallelOps::mamba(const Tensor& projected, const MambaShape& shape,
                                 const MambaWeights& weights, const Tensor& /*state_store*/) const {
  const auto inputs_of = [&](const HeadShare& share) {
    Columns columns{share.heads.times(shape.head_dim)};  // The gates.
    for (const Interval& run : channels_of(shape, share))
      columns.push_back(run.shifted(shape.inner()));
    columns.push_back(share.heads.shifted(shape.inner() + shape.channels()));
    return columns;
  };
  const auto run = [&](const Tensor& heads, const HeadShare& own) {
    WeightParts parts;
    const Columns channels = channels_of(shape, own);
    const MambaWeights held{
        parts.take(weights.taps, channels), parts.take(weights.conv_bias, channels),
        parts.take(weights.dt_bias, {own.heads}), parts.take(weights.a_log, {own.heads}),
        parts.take(weights.skip, {own.heads})};
    return ops_.mamba(parts.before(heads),
                      {own.heads.size, shape.head_dim, own.groups.size, shape.state, shape.taps},
                      held, layout_.recurrence, {});
  };
  return run_by_heads(ranks_, layout_.rows(), projected.to(ops_.activation_type()),
                      {shape.heads, shape.groups, shape.head_dim, inputs_of, run, at::kFloat});
}

// The gates travel as more columns.
Tensor ContextParallelOps::delta_rule(const Tensor& qkv, const Tensor& gates,
                                      const DeltaShape& shape, const DeltaWeights& weights,
                                      const Tensor& /*state_store*/) const {
  const auto inputs_of = [&](const HeadShare& share) {
    Columns columns = channels_of(shape, share);
    for (const int64_t first : {shape.channels(), shape.channels() + shape.heads})
      columns.push_back(share.heads.shifted(first));
    return columns;
  };
  const auto run = [&](const Tensor& heads, const HeadShare& own) {
    WeightParts parts;
    const DeltaWeights held{parts.take(weights.taps, channels_of(shape, own)),
                            parts.take(weights.dt_bias, {own.heads}),
                            parts.take(weights.a_log, {own.heads})};
    const DeltaShape part{own.groups.size, own.heads.size, shape.key_dim, shape.value_dim,
                          shape.taps};
    const auto inputs = parts.before(heads).split_with_sizes({part.channels(), 2 * part.heads}, 1);
    return ops_.delta_rule(inputs[0].contiguous(), inputs[1].contiguous(), part, held,
                           layout_.recurrence, {});
  };
  return run_by_heads(ranks_, layout_.rows(), at::cat({qkv, gates}, 1).to(ops_.activation_type()),
                      {shape.heads, shape.key_heads, shape.value_dim, inputs_of, run, at::kFloat});
}

}  // namespace samestep
