#include <ATen/core/List.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <cstring>
#include <numeric>
#include <optional>

#include "core/interval.h"
#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/decode_ops.h"

namespace samestep::cuda {
namespace {

struct AttentionSplit {
  bool cached;
  int64_t most_paged_rows;  // Longer segments go to flash attention.

  bool operator==(const AttentionSplit&) const = default;
};

template <class T>
bool same_bytes(const std::vector<T>& a, const std::vector<T>& b) {
  static_assert(std::has_unique_object_representations_v<T>);
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

// Some of a layout's segments, as a batch of their own.
struct Selection {
  Selection(const AttentionLayout& all, int64_t least_rows, int64_t most_rows) {
    for (const Segment& segment : all.segments) {
      if (segment.rows < least_rows || segment.rows > most_rows) continue;
      layout.add_segment(segment.rows, all.context_of(segment));
      rows.resize(layout.slots.size());
      std::iota(rows.end() - segment.rows, rows.end(), segment.row);
    }
  }

  AttentionLayout layout;
  std::vector<int64_t> rows;  // In the whole batch.
};

// The batch row of each key that is gathered. A shared prompt's rows repeat for each sample.
std::vector<int64_t> context_rows(const AttentionLayout& layout) {
  std::vector<int64_t> row_of(layout.tiles_written() * kTileSlots);
  for (int64_t row = 0; row < std::ssize(layout.slots); ++row) row_of[layout.slots[row]] = row;
  std::vector<int64_t> keys = slots_in(layout.tiles);
  for (int64_t& key : keys) key = row_of[key];
  return keys;
}

// One call of flash attention, for consecutive segments.
struct FlashCall {
  FlashCall(const Platform& platform, std::span<const Segment> segments,
            std::span<const int64_t> context)
      : keys(platform.upload_bytes(std::as_bytes(context), at::kLong)) {
    std::vector<int32_t> query_ends{0};
    std::vector<int32_t> key_ends{0};
    for (const Segment& segment : segments) {
      const int64_t length = segment.position + segment.rows;
      query_ends.push_back(static_cast<int32_t>(query_ends.back() + segment.rows));
      key_ends.push_back(static_cast<int32_t>(key_ends.back() + length));
      most_queries = std::max(most_queries, segment.rows);
      most_keys = std::max(most_keys, length);
    }
    rows = {segments.front().row, query_ends.back()};
    query_starts = platform.upload(query_ends);
    key_starts = platform.upload(key_ends);
  }

  Tensor part(const Tensor& all) const { return all.narrow(0, rows.begin, rows.size); }

  // `source` is the store, or the batch's own keys and values in the same shape.
  FlashInputs inputs(const Tensor& queries, const Tensor& source, float scale) const {
    const Tensor context = source.index_select(0, keys);
    return {part(queries),
            context.select(1, 0),
            context.select(1, 1),
            query_starts,
            key_starts,
            most_queries,
            most_keys,
            scale};
  }

  Interval rows;
  Tensor keys;
  Tensor query_starts;
  Tensor key_starts;
  int64_t most_queries = kLeastFlashBound;
  int64_t most_keys = kLeastFlashBound;
};

using FlashPlan = std::vector<FlashCall>;

// Gathered keys can far outnumber a batch's rows, so a call takes only so many, or one segment's.
FlashPlan flash_plan(const Platform& platform, const AttentionLayout& layout, bool cached) {
  const std::vector<int64_t> keys = cached ? slots_in(layout.tiles) : context_rows(layout);
  FlashPlan calls;
  int64_t done = 0;
  for (auto next = layout.segments.begin(); next != layout.segments.end();) {
    const auto first = next;
    int64_t count = 0;
    for (; next != layout.segments.end(); ++next) {
      const int64_t more = count + next->position + next->rows;
      if (next != first && more > platform.most_gathered_keys) break;
      count = more;
    }
    calls.emplace_back(platform, std::span(first, next), std::span(keys).subspan(done, count));
    done += count;
  }
  return calls;
}

PagedPlan paged_plan(const Platform& platform, const AttentionLayout& layout) {
  const PageTable table(layout);
  return {platform.upload(table.words), table.longest};
}

Tensor queries_of(const Tensor& qkv, const AttentionShape& shape) {
  return qkv.narrow(1, 0, shape.query_width())
      .to(at::kBFloat16)
      .contiguous()
      .view({-1, shape.heads, shape.head_dim});
}

Tensor keys_and_values_of(const Tensor& qkv, const AttentionShape& shape) {
  return qkv.slice(1, shape.query_width())
      .to(at::kBFloat16)
      .contiguous()
      .view({-1, 2, shape.kv_heads, shape.head_dim});
}

Tensor attend_whole(const Operators& operators, const Tensor& qkv, const AttentionShape& shape,
                    const FlashPlan& plan) {
  // A shared prompt's keys are gathered again for backward, rather than kept once for each sample.
  const Tensor queries = queries_of(qkv.detach(), shape);
  const Tensor fresh = keys_and_values_of(qkv.detach(), shape);
  Tensor y = queries.new_empty({qkv.size(0), shape.query_width()}, at::kFloat);
  std::vector<FlashOutputs> outputs;
  for (const FlashCall& call : plan) {
    outputs.push_back(operators.flash(call.inputs(queries, fresh, shape.scale)));
    call.part(y).copy_(outputs.back().out.flatten(1));
  }
  auto backward = [&operators, plan, queries, fresh, outputs, shape](const Tensor& dy) {
    const Tensor short_dy = dy.to(at::kBFloat16).view(queries.sizes());
    const Tensor d_queries = dy.new_empty(queries.sizes());
    const Tensor d_fresh = dy.new_zeros(fresh.sizes());
    for (size_t i = 0; i < plan.size(); ++i) {
      const FlashCall& call = plan[i];
      const FlashGradients d = operators.flash_backward(call.inputs(queries, fresh, shape.scale),
                                                        outputs[i], call.part(short_dy));
      call.part(d_queries).copy_(d.queries);
      // This sorts the rows, where index_add_ would use atomics.
      d_fresh.index_put_({call.keys}, at::stack({d.keys, d.values}, 1).to(at::kFloat),
                         /*accumulate=*/true);
    }
    return Gradients{at::cat({d_queries.flatten(1), d_fresh.flatten(1)}, 1)};
  };
  return record(std::move(y), {qkv}, std::move(backward));
}

Tensor prefill(const Operators& operators, const Tensor& qkv, const AttentionShape& shape,
               const FlashPlan& plan, const Tensor& store) {
  const Tensor queries = queries_of(qkv, shape);
  const Tensor y = qkv.new_empty(queries.sizes());
  for (const FlashCall& call : plan) {
    call.part(y).copy_(operators.flash(call.inputs(queries, store, shape.scale)).out);
  }
  return y.flatten(1);
}

}  // namespace

Tensor attend_paged(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                    const PagedPlan& plan, const Tensor& store) {
  const int64_t rows = qkv.size(0);
  Tensor out = platform.empty({rows, shape.query_width()});
  const Tensor scratch = platform.empty({attention_scratch(shape, rows, plan.longest)});
  platform.kernels.attend(
      {shape, rows, plan.longest, platform.data<int32_t>(plan.words), platform.data(qkv),
       platform.data<uint16_t>(store), platform.data(out), platform.data(scratch), scratch.numel()},
      platform.stream());
  return out;
}

struct AttentionPlan {
  AttentionPlan(const Platform& platform, const AttentionLayout& layout, AttentionSplit split)
      : layout(layout), split(split) {
    const Selection longer(layout, split.most_paged_rows + 1, std::ssize(layout.slots));
    if (longer.rows.empty()) {
      paged = paged_plan(platform, layout);
      return;
    }
    flash = flash_plan(platform, longer.layout, split.cached);
    if (split.cached) slots = platform.upload(layout.slots);
    const Selection shorter(layout, 1, split.most_paged_rows);
    if (shorter.rows.empty()) return;
    paged = paged_plan(platform, shorter.layout);
    flash_rows = platform.upload(longer.rows);
    paged_rows = platform.upload(shorter.rows);
  }

  bool is_for(const AttentionLayout& other, AttentionSplit other_split) const {
    return split == other_split && same_bytes(layout.slots, other.slots) &&
           same_bytes(layout.segments, other.segments) && same_bytes(layout.tiles, other.tiles);
  }

  AttentionLayout layout;
  AttentionSplit split;
  std::optional<FlashPlan> flash;
  std::optional<PagedPlan> paged;
  Tensor slots;
  Tensor flash_rows;  // These two only where the batch has both kinds.
  Tensor paged_rows;
};

// Training and prefill use flash attention over gathered keys, and decoding uses our paged kernel.
// With a KV cache, either one can replace the other.
Tensor CudaBackend::attention(const Tensor& qkv, const AttentionShape& shape,
                              const AttentionLayout& layout, const Tensor& store) const {
  const bool flash = paths_.has(Path::kFlashAttention) &&
                     platform_.accepts(flash_takes(shape, layout, platform_.card.capability));
  const bool paged =
      paths_.has(Path::kPagedAttention) && store.defined() && platform_.accepts(supports(shape));
  if (layout.slots.empty() || (!flash && !paged))
    return Backend::attention(qkv, shape, layout, store);
  const int64_t most_paged_rows = !paged ? 0 : flash ? 1 : qkv.size(0);
  const auto plan = attention_plans_.find_or_make(platform_, layout,
                                                  AttentionSplit{store.defined(), most_paged_rows});
  const Operators& operators = platform_.operators;
  if (!store.defined()) return attend_whole(operators, qkv, shape, *plan->flash);

  const Tensor x = plain(qkv);
  if (!plan->flash) return attend_paged(platform_, x, shape, *plan->paged, store);
  store.index_copy_(0, plan->slots, keys_and_values_of(x, shape));
  if (!plan->paged) return prefill(operators, x, shape, *plan->flash, store);
  const Tensor longer = x.index_select(0, plan->flash_rows);
  const Tensor shorter = x.index_select(0, plan->paged_rows);
  return platform_.empty({x.size(0), shape.query_width()})
      .index_copy_(0, plan->flash_rows, prefill(operators, longer, shape, *plan->flash, store))
      .index_copy_(0, plan->paged_rows,
                   attend_paged(platform_, shorter, shape, *plan->paged, store));
}

}  // namespace samestep::cuda
