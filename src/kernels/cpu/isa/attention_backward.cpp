#include <algorithm>
#include <utility>

#include "kernels/cpu/isa/attention.h"
#include "kernels/cpu/threads.h"

// Weights are recomputed a block of keys by a block of queries at a time, so nothing grows with the
// square of the length. A shared prompt's keys are visited once, for all the rows that read them.
namespace samestep::cpu::SAMESTEP_ISA {
namespace {

constexpr int64_t kKeys = 64;

// One query head over one prompt and its continuations. It owns all that it adds to.
template <class Products>
class HeadGradient {
  static constexpr int64_t kQueries = Products::kQueries;

 public:
  HeadGradient(const AttentionGradient& data, const AttentionShape& shape,
               std::span<const int64_t> positions, const Segment& root, int64_t head)
      : data_(data),
        shape_(shape),
        positions_(positions),
        head_(head),
        begin_(root.row),
        rows_(root.readers_end - root.row),
        width_(round_up(shape.head_dim, kPanel)) {
    float* next = thread_scratch(width_ * (3 * rows_ + 6 * kKeys) + 2 * kQueries * kKeys + rows_);
    const auto take = [&](int64_t floats) { return std::exchange(next, next + floats); };
    for (float** rows : {&queries_, &d_out_, &d_queries_}) *rows = take(rows_ * width_);
    for (float** block : {&keys_, &values_, &keys_t_, &values_t_, &d_keys_, &d_values_}) {
      *block = take(kKeys * width_);
    }
    for (float** block : {&weights_, &d_scores_}) *block = take(kQueries * kKeys);
    mean_d_weight_ = take(rows_);
  }

  void run(std::span<const Segment> segments) {
    load_queries();
    for (const Segment& segment : segments) {
      if (segment.row >= begin_ + rows_) break;
      const int64_t end = segment.row + segment.rows;
      for (int64_t key = segment.row; key < end; key += kKeys) {
        add_keys(key, std::min(kKeys, end - key), segment.readers_end);
      }
    }
    for (int64_t i = 0; i < rows_; ++i) {
      std::copy_n(d_queries_ + i * width_, shape_.head_dim, data_.d_qkv + query_offset(begin_ + i));
    }
  }

 private:
  int64_t query_offset(int64_t row) const { return row * shape_.width() + head_ * shape_.head_dim; }
  int64_t head_index(int64_t row) const { return row * shape_.heads + head_; }
  // How many keys from this row on have left the window of a query at this position.
  int64_t too_old_for(int64_t position, int64_t first_key) const {
    return first_visible(position + 1, shape_.window) - positions_[first_key];
  }

  void load_queries() {
    const int64_t dim = shape_.head_dim;
    for (int64_t i = 0; i < rows_; ++i) {
      const int64_t at = head_index(begin_ + i) * dim;
      copy_padded(data_.qkv + query_offset(begin_ + i), dim, Precision::kFloat32,
                  queries_ + i * width_, width_);
      copy_padded(data_.d_out + at, dim, Products::kGradients, d_out_ + i * width_, width_);
      mean_d_weight_[i] = dot(d_out_ + i * width_, data_.out + at, dim);
    }
    std::fill_n(d_queries_, rows_ * width_, 0.0F);
  }

  void load_keys(int64_t first, int64_t count) {
    const int64_t column = shape_.query_width() + head_ / shape_.group() * shape_.head_dim;
    for (int64_t i = 0; i < kKeys; ++i) {
      const float* key = data_.qkv + (first + std::min(i, count - 1)) * shape_.width() + column;
      const int64_t size = i < count ? shape_.head_dim : 0;
      copy_padded(key, size, data_.precision, keys_ + i * width_, width_);
      copy_padded(key + shape_.kv_width(), size, data_.precision, values_ + i * width_, width_);
    }
    transpose(keys_, kKeys, width_, keys_t_, kKeys);
    transpose(values_, kKeys, width_, values_t_, kKeys);
  }

  void add_keys(int64_t first_key, int64_t keys, int64_t readers_end) {
    load_keys(first_key, keys);
    for (float* block : {d_keys_, d_values_}) std::fill_n(block, kKeys * width_, 0.0F);
    for (int64_t query = first_key; query < readers_end; query += kQueries) {
      const int64_t queries = std::min(kQueries, readers_end - query);
      const int64_t earliest = std::ranges::min(positions_.subspan(query, queries));
      if (too_old_for(earliest, first_key) < keys) add_queries(first_key, keys, query, queries);
    }
    const int64_t dim = shape_.head_dim;
    for (int64_t i = 0; i < keys; ++i) {
      float* to = data_.d_kv_by_head + head_index(first_key + i) * 2 * dim;
      std::copy_n(d_keys_ + i * width_, dim, to);
      std::copy_n(d_values_ + i * width_, dim, to + dim);
    }
  }

  void add_queries(int64_t first_key, int64_t keys, int64_t first_query, int64_t queries) {
    const int64_t at = (first_query - begin_) * width_;
    for (float* block : {weights_, d_scores_}) std::fill_n(block, queries * kKeys, 0.0F);
    const int64_t dim = shape_.head_dim;
    products_.add_exactly({{queries_ + at, width_, 1}, keys_t_, queries, dim, kKeys, weights_});
    products_.add({{d_out_ + at, width_, 1}, values_t_, queries, dim, kKeys, d_scores_});
    for (int64_t i = 0; i < queries; ++i) {
      const int64_t row = first_query + i;
      const int64_t too_old = too_old_for(positions_[row], first_key);
      std::fill_n(weights_ + i * kKeys, std::clamp<int64_t>(too_old, 0, kKeys), -INFINITY);
      differentiate_softmax(i, row, std::min(keys, row - first_key + 1));
    }
    products_.add({{weights_, 1, kKeys}, d_out_ + at, keys, queries, width_, d_values_});
    products_.add({{d_scores_, 1, kKeys}, queries_ + at, keys, queries, width_, d_keys_});
    products_.add({{d_scores_, kKeys, 1}, keys_, queries, keys, width_, d_queries_ + at});
  }

  // Turns scores into weights, and the weights' gradient into the scores'.
  void differentiate_softmax(int64_t i, int64_t row, int64_t visible) {
    const Vec scale(shape_.scale);
    const Vec log_sum(data_.log_sums[head_index(row)]);
    const Vec mean(mean_d_weight_[row - begin_]);
    for (int64_t key = 0; key < kKeys; key += kLanes) {
      float* weight = weights_ + i * kKeys + key;
      float* d_score = d_scores_ + i * kKeys + key;
      const Vec p = keep_first(visible - key, exp(Vec::loadu(weight) * scale - log_sum), 0);
      p.store(weight);
      (p * (Vec::loadu(d_score) - mean) * scale).store(d_score);
    }
  }

  Products products_;
  const AttentionGradient& data_;
  const AttentionShape& shape_;
  std::span<const int64_t> positions_;  // Of each row.
  int64_t head_;
  int64_t begin_;
  int64_t rows_;
  int64_t width_;
  float *queries_{}, *d_out_{}, *d_queries_{}, *mean_d_weight_{};
  float *keys_{}, *values_{}, *keys_t_{}, *values_t_{}, *d_keys_{}, *d_values_{};
  float *weights_{}, *d_scores_{};
};

// Adds up the query heads that share each key head, in a fixed order.
void sum_over_groups(const AttentionGradient& data, const AttentionShape& shape, int64_t row) {
  const int64_t dim = shape.head_dim;
  for (int64_t part = 0; part < 2; ++part) {
    for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      const float* from =
          data.d_kv_by_head + ((row * shape.heads + kv_head * shape.group()) * 2 + part) * dim;
      float* to = data.d_qkv + row * shape.width() + shape.query_width() + part * shape.kv_width() +
                  kv_head * dim;
      for_each_vector(dim, [&](int64_t at, int64_t count) {
        Vec sum(0);
        for (int64_t i = 0; i < shape.group(); ++i)
          sum = sum + load(from + i * 2 * dim + at, count);
        store(sum, to + at, count);
      });
    }
  }
}

}  // namespace

void attention_backward(const AttentionGradient& data, const AttentionShape& shape,
                        const AttentionLayout& layout) {
  const std::vector<int64_t> positions = layout.positions();
  run_tasks(std::ssize(layout.segments) * shape.heads, [&](int64_t task) {
    const auto segments = std::span(layout.segments).subspan(task / shape.heads);
    if (segments[0].position > 0) return;  // Its prompt's task covers it.
    const int64_t head = task % shape.heads;
    if (data.precision == Precision::kBfloat16) {
      HeadGradient<Bf16AttentionBackward>(data, shape, positions, segments[0], head).run(segments);
    } else {
      HeadGradient<FmaBackward>(data, shape, positions, segments[0], head).run(segments);
    }
  });
  for_each_row(std::ssize(layout.slots), 2 * shape.query_width(),
               [&](int64_t row) { sum_over_groups(data, shape, row); });
}

}  // namespace samestep::cpu::SAMESTEP_ISA
