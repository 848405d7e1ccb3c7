#include <algorithm>
#include <cmath>

#include "core/interval.h"
#include "core/types.h"
#include "kernels/cpu/isa/state_panel.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/threads.h"

// The gated delta rule, as kernels/recurrent_layout.h states it and its gradient. Forward is the
// recurrence itself, in decode, prefill and training alike.
namespace samestep::cpu::SAMESTEP_ISA {
namespace {

struct DeltaGates {
  float write;
  float log_decay;
  float decay;
};

// One value head. Offsets are into the matrices that have a row for each token.
struct DeltaHead {
  int64_t query_at(int64_t row) const {
    return row * shape.channels() + index / shape.group() * shape.key_dim;
  }
  int64_t key_at(int64_t row) const { return query_at(row) + shape.key_width(); }
  int64_t value_at(int64_t row) const {
    return row * shape.channels() + 2 * shape.key_width() + index * shape.value_dim;
  }
  int64_t out_at(int64_t row) const { return row * shape.inner() + index * shape.value_dim; }
  int64_t gates_at(int64_t row) const { return 2 * row * shape.heads + index; }

  float raw_step(int64_t row) const {
    return layer.gates[gates_at(row) + shape.heads] + layer.dt_bias[index];
  }
  DeltaGates gates(int64_t row) const {
    const float raw = raw_step(row);
    const float log_decay = rate * (raw > 20 ? raw : std::log1p(std::exp(raw)));
    return {1 / (1 + std::exp(-layer.gates[gates_at(row)])), log_decay, std::exp(log_decay)};
  }

  const DeltaLayer& layer;
  int64_t index;
  DeltaShape shape = layer.shape;
  float rate = -std::exp(layer.a_log[index]);
};

// Calls body(number, rows) for the trunk, which is number 0, and then for each branch.
template <class Body>
void for_each_run(const SequenceTree& tree, const Body& body) {
  Interval rows{tree.row, tree.trunk_rows};
  body(0, rows);
  for (int64_t i = 0; i < std::ssize(tree.branch_rows); ++i)
    body(i + 1, rows = {rows.end(), tree.branch_rows[i]});
}

// Each branch goes on from a copy of the trunk's last state.
template <class Run>
void wind(const SequenceTree& tree, const StatePanel& trunk, const StatePanel& branch,
          const Run& run) {
  for_each_run(tree, [&](int64_t number, Interval rows) {
    if (number > 0) branch.load(trunk.data, kStripColumns);
    run(number, rows, number > 0 ? branch : trunk);
  });
}

// The trunk begins with the sum of what its branches pass back, in their order.
template <class Run>
void unwind(const SequenceTree& tree, const StatePanel& trunk, const StatePanel& branch,
            const Run& run) {
  trunk.clear();
  for_each_run(tree, [&](int64_t number, Interval rows) {
    if (number == 0) return;
    branch.clear();
    run(number, rows, branch);
    trunk.add(branch);
  });
  run(0, Interval{tree.row, tree.trunk_rows}, trunk);
}

Interval strip_of(int64_t width, int64_t index) {
  return Interval{index * kStripColumns, kStripColumns}.overlap({0, width});
}

void normalise_row(const DeltaLayer& layer, int64_t row) {
  const DeltaShape& shape = layer.shape;
  for (int64_t head = 0; head < 2 * shape.key_heads; ++head) {
    float* x = layer.convolved + row * shape.channels() + head * shape.key_dim;
    const float scale = (head < shape.key_heads ? shape.query_scale() : 1) /
                        std::sqrt(dot(x, x, shape.key_dim) + kDeltaNormEpsilon);
    layer.scales[2 * row * shape.key_heads + head] = scale;
    for_each_vector(shape.key_dim,
                    [&](int64_t at, int64_t n) { store(load(x + at, n) * Vec(scale), x + at, n); });
  }
}

void run_rows(const DeltaHead& head, Interval rows, Interval columns, const StatePanel& state,
              float* out) {
  const float* x = head.layer.convolved;
  for (int64_t row = rows.begin; row < rows.end(); ++row) {
    const DeltaGates gates = head.gates(row);
    const float* key = x + head.key_at(row);
    const Strip error =
        Strip::load(x + head.value_at(row), columns) + state.read(key) * -gates.decay;
    if (head.layer.errors != nullptr) error.store(head.layer.errors + head.out_at(row), columns);
    state.update(gates.decay, key, error * gates.write, x + head.query_at(row))
        .store(out + head.out_at(row), columns);
  }
}

// In a slot, a head's state is its panels one after another. A whole one is updated in place.
void run_tree(const DeltaHead& head, const SequenceTree& tree, Interval columns, float* out) {
  const DeltaShape& shape = head.shape;
  const auto in_slot = [&](int64_t slot) {
    return head.layer.store + slot * shape.slot_values() + shape.convolution().window_values() +
           (head.index * shape.value_dim + columns.begin) * shape.key_dim;
  };
  float* scratch = thread_scratch(2 * shape.key_dim * kStripColumns);
  const bool in_place = tree.to_slot != kNoState && columns.size == kStripColumns;
  const StatePanel trunk{in_place ? in_slot(tree.to_slot) : scratch, shape.key_dim};
  if (tree.from_slot == kNoState) {
    trunk.clear();
  } else if (trunk.data != in_slot(tree.from_slot)) {
    trunk.load(in_slot(tree.from_slot), columns.size);
  }
  wind(tree, trunk, {scratch + trunk.size(), shape.key_dim},
       [&](int64_t, Interval rows, const StatePanel& state) {
         run_rows(head, rows, columns, state, out);
       });
  if (tree.to_slot != kNoState && !in_place) trunk.save(in_slot(tree.to_slot), columns.size);
}

void forward(const DeltaLayer& layer, float* out) {
  if (layer.layout.empty()) return;
  const DeltaShape& shape = layer.shape;
  for_each_row(layer.layout.back().end_row(), 2 * shape.key_width(),
               [&](int64_t row) { normalise_row(layer, row); });
  const int64_t strips = ceil_div(shape.value_dim, kStripColumns);
  run_tasks(std::ssize(layer.layout) * shape.heads, [&](int64_t task) {
    for (int64_t strip = 0; strip < strips; ++strip) {
      run_tree({layer, task % shape.heads}, layer.layout[task / shape.heads],
               strip_of(shape.value_dim, strip), out);
    }
  });
}

// One head's three sweeps over one tree. It adds to the gradients of the queries and keys.
class DeltaSweeps {
 public:
  DeltaSweeps(const DeltaHead& head, const DeltaGradient& d, const SequenceTree& tree)
      : head_(head), d_(d), tree_(tree), x_(head.layer.convolved) {
    const int64_t rows = tree.end_row() - tree.row;
    const int64_t size = std::max(head.shape.key_dim, head.shape.value_dim) * kStripColumns;
    const int64_t marks = rows / kDeltaMarkRows + std::ssize(tree.branch_rows) + 1;
    trunk_ = thread_scratch((2 + marks) * size + rows * kStripColumns);
    branch_ = trunk_ + size;
    marks_ = branch_ + size;
    d_written_ = marks_ + marks * size;
  }

  void run() {
    const DeltaShape& shape = head_.shape;
    for (int64_t row = tree_.row; row < tree_.end_row(); ++row) d_log_decay(row) = 0;
    for (int64_t strip = 0; strip * kStripColumns < shape.value_dim; ++strip) {
      columns_ = strip_of(shape.value_dim, strip);
      unwind(tree_, {trunk_, shape.key_dim}, {branch_, shape.key_dim},
             std::bind_front(&DeltaSweeps::find_values, this));
    }
    for (int64_t strip = 0; strip * kStripColumns < shape.key_dim; ++strip) {
      columns_ = strip_of(shape.key_dim, strip);
      const StatePanel trunk{trunk_, shape.value_dim};
      const StatePanel branch{branch_, shape.value_dim};
      unwind(tree_, trunk, branch, std::bind_front(&DeltaSweeps::find_written_keys, this));
      trunk.clear();
      wind(tree_, trunk, branch, std::bind_front(&DeltaSweeps::find_the_rest, this));
    }
    for (int64_t row = tree_.row; row < tree_.end_row(); ++row) differentiate_gates(row);
  }

 private:
  float& d_log_decay(int64_t row) const { return d_.a_log[row * head_.shape.heads + head_.index]; }
  float* d_written(int64_t row) const { return d_written_ + (row - tree_.row) * kStripColumns; }
  StatePanel mark(int64_t number, int64_t row) const {
    const int64_t index = (row - tree_.row) / kDeltaMarkRows + number;
    return {marks_ + index * head_.shape.value_dim * kStripColumns, head_.shape.value_dim};
  }

  void find_values(int64_t /*number*/, Interval rows, const StatePanel& d_state) const {
    for (int64_t row = rows.end() - 1; row >= rows.begin; --row) {
      const DeltaGates gates = head_.gates(row);
      const float* key = x_ + head_.key_at(row);
      const Strip dy = Strip::load(d_.y + head_.out_at(row), columns_);
      const Strip d_value = d_state.update(1, x_ + head_.query_at(row), dy, key) * gates.write;
      d_value.store(d_.convolved + head_.value_at(row), columns_);
      d_state.update(gates.decay, key, d_value * -gates.decay);
    }
  }

  // This and the next hold the transposed state.
  void find_written_keys(int64_t number, Interval rows, const StatePanel& d_state) const {
    for (int64_t row = rows.end() - 1; row >= rows.begin; --row) {
      const DeltaGates gates = head_.gates(row);
      const Strip query = Strip::load(x_ + head_.query_at(row), columns_);
      const float* error = head_.layer.errors + head_.out_at(row);
      (d_state.update(1, d_.y + head_.out_at(row), query, error) * gates.write)
          .store(d_written(row), {0, kStripColumns});
      d_state.update(gates.decay, d_.convolved + head_.value_at(row),
                     Strip::load(x_ + head_.key_at(row), columns_) * -gates.decay);
      if ((row - rows.begin) % kDeltaMarkRows == 0)
        mark(number, row).load(d_state.data, kStripColumns);
    }
  }

  void find_the_rest(int64_t number, Interval rows, const StatePanel& state) const {
    float overlap = 0;
    for (int64_t row = rows.begin; row < rows.end(); ++row) {
      if ((row - rows.begin) % kDeltaMarkRows == 0) overlap = state.dot(mark(number, row));
      d_log_decay(row) += overlap;
      const DeltaGates gates = head_.gates(row);
      const Strip key = Strip::load(x_ + head_.key_at(row), columns_);
      const Strip written = Strip::load(d_written(row), {0, kStripColumns});
      const Strip read = state.read(d_.convolved + head_.value_at(row)) * -gates.decay;
      const Strip d_query = state.update(gates.decay, head_.layer.errors + head_.out_at(row),
                                         key * gates.write, d_.y + head_.out_at(row));
      overlap += key.dot(written + read * -1) -
                 d_query.dot(Strip::load(x_ + head_.query_at(row), columns_));
      d_query.add_to(d_.convolved + head_.query_at(row), columns_);
      (written + read).add_to(d_.convolved + head_.key_at(row), columns_);
    }
  }

  void differentiate_gates(int64_t row) const {
    const DeltaGates gates = head_.gates(row);
    float* d_gates = d_.gates + head_.gates_at(row);
    d_gates[0] =
        (1 - gates.write) * dot(d_.convolved + head_.value_at(row),
                                head_.layer.errors + head_.out_at(row), head_.shape.value_dim);
    d_gates[head_.shape.heads] =
        d_log_decay(row) * head_.rate / (1 + std::exp(-head_.raw_step(row)));
    d_log_decay(row) *= gates.log_decay;
  }

  const DeltaHead& head_;
  const DeltaGradient& d_;
  const SequenceTree& tree_;
  const float* x_;
  Interval columns_;
  float* trunk_;
  float* branch_;
  float* marks_;
  float* d_written_;  // The part of the keys' gradient that comes from what they write.
};

// Turns the gradient of a normalised query or key into that of its input.
void differentiate_length(const DeltaLayer& layer, const DeltaGradient& d, int64_t row,
                          int64_t head) {
  const DeltaShape& shape = layer.shape;
  const float* unit = layer.convolved + row * shape.channels() + head * shape.key_dim;
  float* dx = d.convolved + row * shape.channels() + head * shape.key_dim;
  const Vec scale(layer.scales[2 * row * shape.key_heads + head]);
  const Vec pull(dot(unit, dx, shape.key_dim) * (head < shape.key_heads ? shape.key_dim : 1));
  for_each_vector(shape.key_dim, [&](int64_t at, int64_t n) {
    store((load(dx + at, n) - load(unit + at, n) * pull) * scale, dx + at, n);
  });
}

// A task takes all the heads that share a query and a key, so that it alone adds to their
// gradients.
void backward(const DeltaLayer& layer, const DeltaGradient& d) {
  const DeltaShape& shape = layer.shape;
  run_tasks(std::ssize(layer.layout) * shape.key_heads, [&](int64_t task) {
    const SequenceTree& tree = layer.layout[task / shape.key_heads];
    const int64_t key_head = task % shape.key_heads;
    const auto for_each_vector_of_the_head = [&](const auto& body) {
      for (int64_t row = tree.row; row < tree.end_row(); ++row) {
        for (const int64_t head : {key_head, shape.key_heads + key_head}) body(row, head);
      }
    };
    for_each_vector_of_the_head([&](int64_t row, int64_t head) {
      std::fill_n(d.convolved + row * shape.channels() + head * shape.key_dim, shape.key_dim, 0.0F);
    });
    for (int64_t i = 0; i < shape.group(); ++i)
      DeltaSweeps({layer, key_head * shape.group() + i}, d, tree).run();
    for_each_vector_of_the_head(
        [&](int64_t row, int64_t head) { differentiate_length(layer, d, row, head); });
  });
}

}  // namespace

extern const DeltaKernels kDelta{forward, backward};

}  // namespace samestep::cpu::SAMESTEP_ISA
