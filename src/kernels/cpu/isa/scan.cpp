#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "kernels/cpu/isa/activations.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/threads.h"

// Mamba-2's selective scan, and the gate after it. For each head and token:
//
//   step = softplus(dt + dt_bias)     S = exp(-step * exp(a_log)) * S + step * x B^T
//   y = S C + skip * x                out = y * SiLU(z)
//
// Forward is this recurrence itself, in decode, prefill and training alike. The usual chunked form
// would round differently wherever a chunk began.
namespace samestep::cpu::SAMESTEP_ISA {
namespace {

// Backward keeps a state for each chunk of this many tokens, and recomputes those within one.
constexpr int64_t kChunk = 32;

struct TimeStep {
  float raw;
  float size;
  float decay;
};

// One head. Its state is [head_dim][state].
class Head {
 public:
  Head(const MambaLayer& layer, int64_t index)
      : layer(layer), shape(layer.shape), index(index), rate(-std::exp(layer.a_log[index])) {}

  int64_t state_values() const { return shape.head_dim * shape.state; }

  // Where this head's values are, in the matrices that have a row for each token.
  int64_t x_at(int64_t row) const { return row * shape.channels() + index * shape.head_dim; }
  int64_t b_at(int64_t row) const {
    return row * shape.channels() + shape.inner() +
           index / (shape.heads / shape.groups) * shape.state;
  }
  int64_t c_at(int64_t row) const { return b_at(row) + shape.groups * shape.state; }
  int64_t z_at(int64_t row) const { return row * shape.width() + index * shape.head_dim; }
  int64_t dt_at(int64_t row) const { return (row + 1) * shape.width() - shape.heads + index; }
  int64_t y_at(int64_t row) const { return row * shape.inner() + index * shape.head_dim; }

  TimeStep step_at(int64_t row) const {
    const float raw = layer.projected[dt_at(row)] + layer.dt_bias[index];
    const float size = raw > 20 ? raw : std::log1p(std::exp(raw));
    return {raw, size, std::exp(size * rate)};
  }

  // Moves the state on by one token, in place if need be. Writes its y, unless that is null.
  void advance(int64_t row, const float* before, float* after, float* y) const {
    const TimeStep step = step_at(row);
    const float* x = layer.convolved + x_at(row);
    const float* b = layer.convolved + b_at(row);
    const float* c = layer.convolved + c_at(row);
    const int64_t size = shape.state;
    for (int64_t i = 0; i < shape.head_dim; ++i, before += size, after += size) {
      const Vec input(step.size * x[i]);
      Vec sum(0);
      for_each_vector(size, [&](int64_t at, int64_t n) {
        const Vec state = fma(load(b + at, n), input, load(before + at, n) * Vec(step.decay));
        store(state, after + at, n);
        sum = fma(state, load(c + at, n), sum);
      });
      if (y != nullptr) y[i] = sum_lanes(sum) + layer.skip[index] * x[i];
    }
  }

  const MambaLayer& layer;
  const MambaShape shape;
  const int64_t index;
  const float rate;
};

// Runs rows from the state `start`, and leaves the last state in `state`.
void run_rows(const Head& head, int64_t first, int64_t rows, const float* start, float* state,
              float* out) {
  for (int64_t row = first; row < first + rows; ++row) {
    float* y = head.layer.scanned + head.y_at(row);
    const float* z = head.layer.projected + head.z_at(row);
    head.advance(row, row == first ? start : state, state, y);
    for_each_vector(head.shape.head_dim, [&](int64_t at, int64_t n) {
      store(gated_silu(load(z + at, n), load(y + at, n)), out + head.y_at(row) + at, n);
    });
  }
}

void forward(const MambaLayer& layer, float* out) {
  const MambaShape& shape = layer.shape;
  run_tasks(std::ssize(layer.layout) * shape.heads, [&](int64_t task) {
    const SequenceTree& tree = layer.layout[task / shape.heads];
    const Head head(layer, task % shape.heads);
    const int64_t size = head.state_values();
    float* scratch = thread_scratch(2 * size);
    const auto state_in = [&](int64_t slot) {
      if (slot == kNoState) return scratch;
      return layer.store + slot * shape.slot_values() + shape.window_values() + head.index * size;
    };
    if (tree.from_slot == kNoState) std::fill_n(scratch, size, 0.0F);
    float* trunk = state_in(tree.to_slot);
    run_rows(head, tree.row, tree.trunk_rows, state_in(tree.from_slot), trunk, out);
    int64_t row = tree.row + tree.trunk_rows;
    for (const int64_t rows : tree.branch_rows) {
      run_rows(head, row, rows, trunk, scratch + size, out);
      row += rows;
    }
  });
}

// The backward pass of one head over one tree. A trunk's last state receives the sum of what its
// branches pass back, in their order.
class HeadGradient {
 public:
  HeadGradient(const Head& head, const MambaGradient& d, const SequenceTree& tree)
      : head_(head), d_(d), tree_(tree), size_(head.state_values()) {
    int64_t longest_branch = 0;
    for (const int64_t rows : tree.branch_rows) longest_branch = std::max(longest_branch, rows);
    const int64_t trunk_marks = ceil_div(tree.trunk_rows, kChunk) + 1;
    const int64_t branch_marks = ceil_div(longest_branch, kChunk) + 1;
    d_trunk_ =
        thread_scratch((2 + trunk_marks + branch_marks + kChunk) * size_ + head.shape.head_dim);
    d_branch_ = d_trunk_ + size_;
    trunk_marks_ = d_branch_ + size_;
    branch_marks_ = trunk_marks_ + trunk_marks * size_;
    states_ = branch_marks_ + branch_marks * size_;
    dy_ = states_ + kChunk * size_;
  }

  // `totals` is [3, heads].
  void run(float* totals) {
    std::fill_n(trunk_marks_, size_, 0.0F);
    const float* fork = mark_chunks(tree_.row, tree_.trunk_rows, trunk_marks_);
    std::fill_n(d_trunk_, size_, 0.0F);
    int64_t row = tree_.row + tree_.trunk_rows;
    for (const int64_t rows : tree_.branch_rows) {
      std::copy_n(fork, size_, branch_marks_);
      mark_chunks(row, rows, branch_marks_);
      std::fill_n(d_branch_, size_, 0.0F);
      unwind(row, rows, branch_marks_, d_branch_);
      for (int64_t i = 0; i < size_; ++i) d_trunk_[i] += d_branch_[i];
      row += rows;
    }
    unwind(tree_.row, tree_.trunk_rows, trunk_marks_, d_trunk_);
    totals[head_.index] = static_cast<float>(d_dt_bias_);
    totals[head_.shape.heads + head_.index] = static_cast<float>(d_a_log_);
    totals[2 * head_.shape.heads + head_.index] = static_cast<float>(d_skip_);
  }

 private:
  // From the state in marks[0], fills in the state after each chunk. Returns the last.
  const float* mark_chunks(int64_t first, int64_t rows, float* marks) const {
    for (int64_t i = 0; i < rows; ++i) {
      float* mark = marks + (i / kChunk + 1) * size_;
      head_.advance(first + i, i % kChunk == 0 ? mark - size_ : mark, mark, nullptr);
    }
    return marks + ceil_div(rows, kChunk) * size_;
  }

  // Turns the gradient of the rows' last state into that of the state before them.
  void unwind(int64_t first, int64_t rows, const float* marks, float* d_state) {
    for (int64_t chunk = ceil_div(rows, kChunk) - 1; chunk >= 0; --chunk) {
      const int64_t row = first + chunk * kChunk;
      const int64_t count = std::min(kChunk, rows - chunk * kChunk);
      std::copy_n(marks + chunk * size_, size_, states_);
      for (int64_t i = 0; i + 1 < count; ++i) {
        head_.advance(row + i, states_ + i * size_, states_ + (i + 1) * size_, nullptr);
      }
      for (int64_t i = count - 1; i >= 0; --i) {
        differentiate_gate(row + i);
        differentiate_step(row + i, states_ + i * size_, d_state);
      }
    }
  }

  void differentiate_gate(int64_t row) const {
    const MambaLayer& layer = head_.layer;
    for_each_vector(head_.shape.head_dim, [&](int64_t at, int64_t n) {
      const GatedGradient parts = gated_silu_gradient(
          load(layer.projected + head_.z_at(row) + at, n),
          load(layer.scanned + head_.y_at(row) + at, n), load(d_.y + head_.y_at(row) + at, n));
      store(parts.gate, d_.projected + head_.z_at(row) + at, n);
      store(parts.up, dy_ + at, n);
    });
  }

  void differentiate_step(int64_t row, const float* before, float* d_state) {
    const TimeStep step = head_.step_at(row);
    const float* x = head_.layer.convolved + head_.x_at(row);
    const float* b = head_.layer.convolved + head_.b_at(row);
    const float* c = head_.layer.convolved + head_.c_at(row);
    float* db = d_.convolved + head_.b_at(row);
    float* dc = d_.convolved + head_.c_at(row);
    float* dx = d_.convolved + head_.x_at(row);
    const int64_t size = head_.shape.state;
    Vec d_log_decay(0);
    float d_size = 0;
    for (int64_t i = 0; i < head_.shape.head_dim; ++i, before += size, d_state += size) {
      const Vec input(step.size * x[i]);
      const Vec dy(dy_[i]);
      const float d_input = sum_over(size, [&](int64_t at, int64_t n) {
        const Vec kept = load(before + at, n) * Vec(step.decay);
        const Vec gradient = fma(load(c + at, n), dy, load(d_state + at, n));
        store(fma(fma(load(b + at, n), input, kept), dy, load(dc + at, n)), dc + at, n);
        store(fma(gradient, input, load(db + at, n)), db + at, n);
        store(gradient * Vec(step.decay), d_state + at, n);
        d_log_decay = fma(gradient, kept, d_log_decay);
        return gradient * load(b + at, n);
      });
      dx[i] = d_input * step.size + dy_[i] * head_.layer.skip[head_.index];
      d_size += d_input * x[i];
    }
    const float through_decay = sum_lanes(d_log_decay) * head_.rate;
    const float d_raw = (d_size + through_decay) / (1 + std::exp(-step.raw));
    d_.projected[head_.dt_at(row)] = d_raw;
    d_dt_bias_ += d_raw;
    d_a_log_ += through_decay * step.size;
    d_skip_ += dot(dy_, x, head_.shape.head_dim);
  }

  const Head& head_;
  const MambaGradient& d_;
  const SequenceTree& tree_;
  int64_t size_;
  float* d_trunk_;
  float* d_branch_;
  float* trunk_marks_;
  float* branch_marks_;
  float* states_;
  float* dy_;
  double d_dt_bias_ = 0;
  double d_a_log_ = 0;
  double d_skip_ = 0;
};

// A task takes all the heads that share B and C, so that it alone adds to their gradients.
void backward(const MambaLayer& layer, const MambaGradient& d) {
  const MambaShape& shape = layer.shape;
  const int64_t group_heads = shape.heads / shape.groups;
  run_tasks(std::ssize(layer.layout) * shape.groups, [&](int64_t task) {
    const int64_t index = task / shape.groups;
    const SequenceTree& tree = layer.layout[index];
    const Head first(layer, task % shape.groups * group_heads);
    for (int64_t row = tree.row; row < tree.end_row(); ++row) {
      std::fill_n(d.convolved + first.b_at(row), shape.state, 0.0F);
      std::fill_n(d.convolved + first.c_at(row), shape.state, 0.0F);
    }
    for (int64_t i = 0; i < group_heads; ++i) {
      const Head head(layer, first.index + i);
      HeadGradient(head, d, tree).run(d.heads + index * 3 * shape.heads);
    }
  });
}

}  // namespace

extern const ScanKernels kScan{forward, backward};

}  // namespace samestep::cpu::SAMESTEP_ISA
