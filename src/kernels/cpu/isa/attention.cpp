#include <algorithm>
#include <cmath>

#include "kernels/cpu/isa/attention_backward.h"
#include "kernels/cpu/isa/tile.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/threads.h"

// A score is one FMA chain over the head, the softmax runs over a query's whole row of scores from
// position 0, and an output is one chain over positions. Where the tiles lie, and where they are
// cut, never enters the arithmetic: decode, prefill and training all run this code.
namespace samestep::cpu::SAMESTEP_ISA {
namespace {

static_assert(kTileSlots % kPanel == 0);

int64_t values_per_head(const AttentionShape& shape) {
  return kTileSlots * (shape.head_dim + round_up(shape.head_dim, kPanel));
}

int64_t values_per_tile(const AttentionShape& shape) {
  return shape.kv_heads * values_per_head(shape);
}

// In a tile, keys are panels of slots, [head_dim][kPanel]; values are panels of dimensions,
// [kTileSlots][kPanel]. Both can then stand on the right of a product as they are.
template <class Stored>
class HeadStore {
 public:
  HeadStore(Stored* data, const AttentionShape& shape, int64_t kv_head)
      : data_(data + kv_head * values_per_head(shape)),
        tile_stride_(values_per_tile(shape)),
        head_dim_(shape.head_dim) {}

  Stored* keys(int64_t tile, int64_t first_slot) const {
    return data_ + tile * tile_stride_ + first_slot * head_dim_;
  }
  Stored* values(int64_t tile, int64_t first_dim) const {
    return data_ + tile * tile_stride_ + kTileSlots * (head_dim_ + first_dim);
  }

  void write(int64_t slot, const float* key, const float* value, Precision precision) const {
    const int64_t tile = slot / kTileSlots;
    const int64_t place = slot % kTileSlots;
    Stored* key_panel = keys(tile, place / kPanel * kPanel);
    for (int64_t dim = 0; dim < head_dim_; dim += kPanel) {
      const int64_t count = std::min(kPanel, head_dim_ - dim);
      store_row(load_row(value + dim, count), values(tile, dim) + place * kPanel);
      std::array<float, kPanel> rounded;
      copy_padded(key + dim, count, precision, rounded.data(), kPanel);
      for (int64_t i = 0; i < count; ++i) {
        set_column(key_panel + (dim + i) * kPanel, place % kPanel, rounded[i]);
      }
    }
  }

 private:
  Stored* data_;
  int64_t tile_stride_;
  int64_t head_dim_;
};

// The start of a context: its first `length` keys.
struct Context {
  const KeyTile* tiles;
  int64_t length;

  template <class Body>
  SAMESTEP_INLINE void for_each_tile(const Body& body) const {
    int64_t position = 0;
    for (const KeyTile* tile = tiles; position < length; position += tile->count, ++tile) {
      body(tile->index, position, std::min(tile->count, length - position));
    }
  }
};

// queries is [head_dim][Rows]. A partial panel's surplus is overwritten by the next one.
template <int64_t Rows, class Stored>
void score_keys(const float* queries, int64_t head_dim, const HeadStore<Stored>& store,
                Context context, float* scores, int64_t stride) {
  context.for_each_tile([&](int64_t index, int64_t position, int64_t count) {
    for (int64_t slot = 0; slot < count; slot += kPanel) {
      const Stored* keys = store.keys(index, slot);
      const Stored* values = store.values(index, 0) + slot * head_dim;
      Tile<Rows> tile;
      for (int64_t dim = 0; dim < head_dim; ++dim) {
        __builtin_prefetch(values + dim * kPanel, 0, 2);
        tile.add_product(queries + dim * Rows, 1, load_row(keys + dim * kPanel));
      }
      tile.for_rows([&](int64_t row, const PanelRow& sum) {
        store_row(sum, scores + row * stride + position + slot);
      });
    }
  });
}

template <int64_t Rows, class Stored>
void mix_values(const float* weights, int64_t stride, const HeadStore<Stored>& store,
                Context context, int64_t first_dim, float* mixed) {
  Tile<Rows> tile;
  int64_t position = 0;
  for (const KeyTile* keys = context.tiles; position < context.length; ++keys) {
    const Stored* values = store.values(keys->index, first_dim);
    const int64_t end = std::min(position + keys->count, context.length);
    for (; position < end; ++position, values += kPanel) {
      tile.add_product(weights + position, stride, load_row(values));
    }
  }
  tile.for_rows([&](int64_t row, const PanelRow& sum) { store_row(sum, mixed + row * kPanel); });
}

struct Softmax {
  float peak;
  float total;
};

// Replaces scores by unnormalised weights. Later keys get zero, which leaves a chain unchanged.
Softmax exponentiate(float* scores, int64_t visible, int64_t length) {
  const float peak = largest(scores, visible);
  const float total = sum_over(visible, [&](int64_t at, int64_t count) {
    const Vec weights = keep_first(count, exp(load(scores + at, count) - Vec(peak)), 0);
    weights.store(scores + at);
    return weights;
  });
  std::fill(scores + visible, scores + length, 0.0F);
  return {peak, total};
}

struct Problem {
  const float* qkv;
  const AttentionShape& shape;
  const AttentionLayout& layout;
  float* out;
  float* log_sums;
};

// Up to a tile of the queries that share one key head, counted token by token and head by head.
class QueryTile {
 public:
  QueryTile(const Problem& problem, const Segment& segment, int64_t kv_head, int64_t first)
      : problem_(problem),
        segment_(segment),
        kv_head_(kv_head),
        first_(first),
        group_(problem.shape.group()),
        size_(std::min(kTileRows, segment.rows * group_ - first)) {}

  template <class Stored>
  void attend(const HeadStore<Stored>& store) const {
    const int64_t head_dim = problem_.shape.head_dim;
    const Context context{&problem_.layout.tiles[segment_.first_tile], visible(size_ - 1)};
    const int64_t stride = round_up(context.length + kPanel, kLanes);
    float* scores = thread_scratch(size_ * (stride + kPanel + head_dim));
    float* mixed = scores + size_ * stride;
    float* queries = mixed + size_ * kPanel;

    load_queries(queries);
    with_tile_rows(size_, [&](auto rows) {
      score_keys<decltype(rows)::value>(queries, head_dim, store, context, scores, stride);
    });
    std::array<float, kTileRows> totals;
    for (int64_t i = 0; i < size_; ++i) {
      const Softmax softmax = exponentiate(scores + i * stride, visible(i), context.length);
      totals[i] = softmax.total;
      problem_.log_sums[output_index(i)] = softmax.peak + std::log(softmax.total);
    }
    for (int64_t dim = 0; dim < head_dim; dim += kPanel) {
      with_tile_rows(size_, [&](auto rows) {
        mix_values<decltype(rows)::value>(scores, stride, store, context, dim, mixed);
      });
      for (int64_t i = 0; i < size_; ++i) {
        const PanelRow sum = load_row(mixed + i * kPanel);
        store_row({sum.low / Vec(totals[i]), sum.high / Vec(totals[i])},
                  problem_.out + output_index(i) * head_dim + dim, head_dim - dim);
      }
    }
  }

 private:
  int64_t token(int64_t i) const { return (first_ + i) / group_; }
  int64_t head(int64_t i) const { return kv_head_ * group_ + (first_ + i) % group_; }
  int64_t visible(int64_t i) const { return segment_.position + token(i) + 1; }
  int64_t output_index(int64_t i) const {
    return (segment_.row + token(i)) * problem_.shape.heads + head(i);
  }

  void load_queries(float* to) const {
    const AttentionShape& shape = problem_.shape;
    for (int64_t i = 0; i < size_; ++i) {
      const float* query =
          problem_.qkv + (segment_.row + token(i)) * shape.width() + head(i) * shape.head_dim;
      for (int64_t dim = 0; dim < shape.head_dim; ++dim)
        to[dim * size_ + i] = query[dim] * shape.scale;
    }
  }

  const Problem& problem_;
  const Segment& segment_;
  int64_t kv_head_;
  int64_t first_;
  int64_t group_;
  int64_t size_;
};

template <class Stored>
void store_rows(const Problem& problem, Stored* data, Precision precision) {
  const AttentionShape& shape = problem.shape;
  // Keys are written a value at a time, and each write costs about as much as a vector's.
  for_each_row(std::ssize(problem.layout.slots), 4 * shape.kv_width(), [&](int64_t row) {
    for (int64_t head = 0; head < shape.kv_heads; ++head) {
      const float* key =
          problem.qkv + row * shape.width() + shape.query_width() + head * shape.head_dim;
      HeadStore(data, shape, head)
          .write(problem.layout.slots[row], key, key + shape.kv_width(), precision);
    }
  });
}

// A task is one key head over a run of kTileRows rows, or over one row when all are decoding.
template <class Stored>
void attend_rows(const Problem& problem, Stored* data) {
  const std::vector<Segment>& segments = problem.layout.segments;
  const int64_t rows = std::ssize(problem.layout.slots);
  const int64_t group = problem.shape.group();
  const int64_t task_rows = rows == std::ssize(segments) ? 1 : kTileRows;
  const int64_t runs = ceil_div(rows, task_rows);
  run_tasks(runs * problem.shape.kv_heads, [&](int64_t task) {
    const int64_t kv_head = task / runs;
    const int64_t begin = task % runs * task_rows;
    const HeadStore store(data, problem.shape, kv_head);
    auto segment = std::ranges::partition_point(
        segments, [&](const Segment& s) { return s.row + s.rows <= begin; });
    for (; segment != segments.end() && segment->row < begin + task_rows; ++segment) {
      // A tile belongs to the task that holds its first query.
      const int64_t first = round_up(std::max<int64_t>(begin - segment->row, 0) * group, kTileRows);
      const int64_t end = std::min(begin + task_rows - segment->row, segment->rows) * group;
      for (int64_t query = first; query < end; query += kTileRows) {
        QueryTile(problem, *segment, kv_head, query).attend(store);
      }
    }
  });
}

void forward(const float* qkv, const AttentionShape& shape, const AttentionLayout& layout,
             const KvTiles& store, float* out, float* log_sums) {
  const Problem problem{qkv, shape, layout, out, log_sums};
  with_stored_type(store.precision, store.data, [&](auto* data) {
    store_rows(problem, data, store.precision);
    attend_rows(problem, data);
  });
}

}  // namespace

extern const AttentionKernels kAttention{values_per_tile, forward, attention_backward};

}  // namespace samestep::cpu::SAMESTEP_ISA
