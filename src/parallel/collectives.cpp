#include "parallel/collectives.h"

#include "ops/autograd.h"
#include "ops/buffers.h"

namespace samestep {
namespace {

// Below this, a second call costs more than the copies that it saves.
constexpr int64_t kFewValues = 1 << 14;

// Overwrites the terms.
Tensor sum_of(const Tensor& terms) {
  return sum_in_tree({0, terms.size(0)}, [&](int64_t rank) { return terms[rank]; });
}

// Keeps no hold on the memory of the other terms.
Tensor copy_of_sum(const Tensor& terms) {
  return recycled_beside(terms, terms.sizes().slice(1)).copy_(sum_of(terms));
}

// `x` with zeros after it, up to so many rows, outside autograd. It may be `x` itself.
Tensor padded_to(const Tensor& x, int64_t rows, at::ScalarType type) {
  if (x.size(0) == rows) return recycled_as(x, type);
  std::vector<int64_t> shape = x.sizes().vec();
  shape[0] = rows;
  Tensor padded = recycled_beside(x, shape, type);
  padded.narrow(0, 0, x.size(0)).copy_(x.detach());
  padded.slice(0, x.size(0)).zero_();
  return padded;
}

// [ranks, rows of a block, ...], in FP32.
Tensor in_blocks(const RankGroup& group, const Tensor& x) {
  const int64_t each = ceil_div(x.size(0), group.size());
  return padded_to(x, each * group.size(), at::kFloat).unflatten(0, {group.size(), each});
}

Tensor own_rows_of(const RankGroup& group, const Tensor& block, int64_t rows) {
  return block.narrow(0, 0, Interval{0, rows}.block(group.rank(), group.size()).size);
}

Tensor join_rows(const RankGroup& group, const Tensor& own, int64_t rows) {
  const Tensor block = padded_to(own, ceil_div(rows, group.size()), own.scalar_type());
  return group.gather(block).flatten(0, 1).narrow(0, 0, rows);
}

template <class SumBlocks>
Tensor all_sum(const RankGroup& group, const Tensor& x, const SumBlocks& sum_blocks) {
  if (group.size() == 2 || x.numel() <= kFewValues) return copy_of_sum(group.gather(x));
  return join_rows(group, sum_blocks(in_blocks(group, x.flatten())), x.numel()).view(x.sizes());
}

}  // namespace

Tensor sum_over(const RankGroup& group, const Tensor& x) {
  if (group.size() == 1) return x;
  const auto in_tree = [&](const Tensor& blocks) { return sum_of(group.exchange(blocks)); };
  return record(all_sum(group, x.detach(), in_tree), {x}, [group](const Tensor& dy) {
    return std::vector{all_sum(group, dy, std::bind_front(&RankGroup::reduce_scatter, group))};
  });
}

Tensor sum_own_rows(const RankGroup& group, const Tensor& x) {
  const int64_t rows = x.size(0);
  const Tensor sum = copy_of_sum(group.exchange(in_blocks(group, x)));
  return record(own_rows_of(group, sum, rows), {x}, [group, rows](const Tensor& dy) {
    return std::vector{join_rows(group, dy, rows)};
  });
}

Tensor gather_rows(const RankGroup& group, const Tensor& own, int64_t rows) {
  if (group.size() == 1) return own;
  return record(join_rows(group, own, rows), {own}, [group, rows](const Tensor& dy) {
    return std::vector{own_rows_of(group, group.reduce_scatter(in_blocks(group, dy)), rows)};
  });
}

Tensor transpose_over(const RankGroup& group, const Tensor& blocks) {
  return record(group.exchange(recycled_as(blocks, at::kFloat)), {blocks},
                [group](const Tensor& dy) { return std::vector{group.exchange(dy)}; });
}

}  // namespace samestep
