#include "kernels/cpu/isa/attention.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/query_blocks.h"
#include "kernels/cpu/threads.h"

// A query goes through its keys in spans of kSpanKeys positions, and keeps a running softmax. Which
// queries go together, where the tiles lie and where they are cut never enters the arithmetic:
// decode, prefill and training all run this code.
namespace samestep::cpu::SAMESTEP_ISA {
namespace {

struct Problem {
  const float* qkv;
  const AttentionShape& shape;
  const AttentionLayout& layout;
  const float* sinks;
  float* out;
  float* log_sums;
};

struct Query {
  const KeyTile* context;
  int64_t keys;    // Up to its own.
  int64_t output;  // Its index in [rows, heads].
  float peak;      // Of its scores so far.
  Vec totals;      // Of its weights so far.
};

// One key head for one block of queries. All take a span while its keys are in cache.
template <class Products>
class BlockAttention {
  static constexpr int64_t kRows = Products::kRows;

 public:
  template <class Stored>
  BlockAttention(const Problem& problem, const QueryBlock& block, const HeadStore<Stored>& store)
      : problem_(problem),
        block_(block),
        head_dim_(problem.shape.head_dim),
        width_(round_up(head_dim_, kPanel)),
        scores_(thread_scratch(kTileSlots + kRows * kScoreStride + block.size * width_ +
                               Products::scratch_floats(head_dim_)) +
                kTileSlots),
        sums_(scores_ + kRows * kScoreStride),
        products_(store, sums_ + block.size * width_) {}

  void attend(int64_t kv_head) {
    for (int64_t i = 0; i < block_.size; ++i) load_query(i, kv_head);
    std::fill_n(sums_, block_.size * width_, 0.0F);
    const Range keys = keys_read_by({0, block_.size});
    for (int64_t begin = keys.begin / kSpanKeys * kSpanKeys; begin < keys.end();
         begin += kSpanKeys) {
      for (int64_t first = 0; first < block_.size; first += kRows) {
        const Range queries{first, std::min(kRows, block_.size - first)};
        add_span(queries, Range{begin, kSpanKeys}.overlap(keys_read_by(queries)));
      }
    }
    for (int64_t i = 0; i < block_.size; ++i) store_result(i);
  }

 private:
  void load_query(int64_t i, int64_t kv_head) {
    const AttentionShape& shape = problem_.shape;
    const Segment* segment = &problem_.layout.segments[block_.segment];
    const int64_t row = segment->row + (block_.first + i) / shape.group();
    const int64_t head = kv_head * shape.group() + (block_.first + i) % shape.group();
    if (segment->rows == 1) segment += row - segment->row;
    queries_[i] = {&problem_.layout.tiles[segment->first_tile],
                   segment->position + row - segment->row + 1, row * shape.heads + head, -INFINITY,
                   Vec(0)};
    if (problem_.sinks != nullptr) {
      queries_[i].peak = problem_.sinks[head];
      queries_[i].totals = keep_first(1, Vec(1), 0);
    }
    const float* query = problem_.qkv + row * shape.width() + head * head_dim_;
    float* scaled = sums_;  // Not yet in use.
    for_each_vector(head_dim_, [&](int64_t at, int64_t n) {
      (load(query + at, n) * Vec(shape.scale)).store(scaled + at);
    });
    products_.set_query(i, scaled);
  }

  Range keys_read_by(Range queries) const {
    const auto [fewest, most] = std::ranges::minmax(
        std::span(queries_).subspan(queries.begin, queries.size), {}, &Query::keys);
    const int64_t first = first_read(fewest.keys, problem_.shape.window);
    return {first, most.keys - first};
  }

  void add_span(Range queries, Range span) {
    if (span.size == 0) return;
    const auto scores_of = [&](int64_t query, int64_t key) {
      return scores_ + (query - queries.begin) * kScoreStride + key - span.begin;
    };
    for_each_part(queries, span, [&](Range readers, Keys keys) {
      products_.score(readers, keys, scores_of(readers.begin, keys.positions.begin));
    });
    for (int64_t i = queries.begin; i < queries.end(); ++i)
      weigh(i, span, scores_of(i, span.begin));
    for_each_part(queries, span, [&](Range readers, Keys keys) {
      products_.mix(readers.size, keys, scores_of(readers.begin, keys.positions.begin),
                    sums_ + readers.begin * width_);
    });
  }

  // The keys that all share come first, then each segment's own.
  template <class Body>
  void for_each_part(Range queries, Range span, const Body& body) const {
    const Range shared = span.overlap({0, block_.shared_keys});
    if (shared.size > 0) body(queries, Keys{queries_[queries.begin].context, shared});
    if (shared.size == span.size) return;
    const int64_t group = problem_.shape.group();
    for (int64_t first = queries.begin / group * group; first < queries.end(); first += group) {
      const Query& query = queries_[first];
      const Range own = span.overlap({block_.shared_keys, query.keys - block_.shared_keys})
                            .overlap(keys_read_by({first, 1}));
      if (own.size > 0) body(queries.overlap({first, group}), Keys{query.context, own});
    }
  }

  // Replaces scores by unnormalised weights. Keys that the query does not see get zero, which
  // leaves a sum unchanged.
  void weigh(int64_t i, Range span, float* scores) {
    Query& query = queries_[i];
    const int64_t visible = span.overlap({0, query.keys}).size;
    const int64_t too_old =
        span.overlap({0, first_visible(query.keys, problem_.shape.window)}).size;
    const bool sees_any = too_old < visible;
    if (sees_any) {
      std::fill_n(scores, too_old, -INFINITY);
      raise_peak(i, largest(scores, visible));
      const Vec peak(query.peak);
      Vec totals = query.totals;
      for_each_vector(visible, [&](int64_t at, int64_t count) {
        const Vec weights = keep_first(count, exp(load(scores + at, count) - peak), 0);
        weights.store(scores + at);
        totals = totals + weights;
      });
      query.totals = totals;
    }
    std::fill(scores + (sees_any ? visible : 0), scores + span.size, 0.0F);
  }

  void raise_peak(int64_t i, float score) {
    Query& query = queries_[i];
    if (score <= query.peak) return;
    const Vec factor = exp(Vec(std::exchange(query.peak, score) - score));
    query.totals = query.totals * factor;
    for (float* sum = sums_ + i * width_; sum < sums_ + (i + 1) * width_; sum += kLanes)
      (Vec::loadu(sum) * factor).store(sum);
  }

  void store_result(int64_t i) const {
    const Query& query = queries_[i];
    const float total = sum_lanes(query.totals);
    problem_.log_sums[query.output] = query.peak + std::log(total);
    for_each_vector(head_dim_, [&](int64_t at, int64_t n) {
      store(Vec::loadu(sums_ + i * width_ + at) / Vec(total),
            problem_.out + query.output * head_dim_ + at, n);
    });
  }

  const Problem& problem_;
  const QueryBlock& block_;
  int64_t head_dim_;
  int64_t width_;
  float* scores_;  // [kRows][kScoreStride]
  float* sums_;    // [queries][width]
  Products products_;
  std::array<Query, kBlockQueries> queries_;
};

template <class Stored>
void store_rows(const Problem& problem, Stored* data) {
  const AttentionShape& shape = problem.shape;
  // Keys are written a value at a time, and each write costs about as much as a vector's.
  for_each_row(std::ssize(problem.layout.slots), 4 * shape.kv_width(), [&](int64_t row) {
    for (int64_t head = 0; head < shape.kv_heads; ++head) {
      const float* key =
          problem.qkv + row * shape.width() + shape.query_width() + head * shape.head_dim;
      HeadStore(data, shape, head).write(problem.layout.slots[row], key, key + shape.kv_width());
    }
  });
}

// Small batches get small blocks, so that every thread has several.
int64_t queries_in_a_block(const Problem& problem, int64_t product_rows) {
  const int64_t all = std::ssize(problem.layout.slots) * problem.shape.heads;
  const int64_t most = std::clamp(ceil_div(all, 3 * thread_count()), kTileRows, kBlockQueries);
  return most < product_rows ? most : most / product_rows * product_rows;
}

template <class Products, class Stored>
void attend_rows(const Problem& problem, Stored* data) {
  store_rows(problem, data);
  const std::vector<QueryBlock> blocks = cut_into_query_blocks(
      problem.layout,
      {problem.shape.group(), queries_in_a_block(problem, Products::kRows), kTileSlots});
  const int64_t count = std::ssize(blocks);
  run_tasks(count * problem.shape.kv_heads, [&](int64_t task) {
    const int64_t kv_head = task / count;
    BlockAttention<Products>(problem, blocks[task % count], HeadStore(data, problem.shape, kv_head))
        .attend(kv_head);
  });
}

void forward(const float* qkv, const AttentionShape& shape, const AttentionLayout& layout,
             const KvTiles& store, const float* sinks, float* out, float* log_sums) {
  const Problem problem{qkv, shape, layout, sinks, out, log_sums};
  if (store.precision == Precision::kBfloat16) {
    attend_rows<Bf16AttentionForward>(problem, static_cast<Bf16*>(store.data));
  } else {
    attend_rows<FmaForward<float>>(problem, static_cast<float*>(store.data));
  }
}

}  // namespace

extern const AttentionKernels kAttention{values_per_tile, forward, attention_backward,
                                         Bf16AttentionBackward::kGradients};

}  // namespace samestep::cpu::SAMESTEP_ISA
