#pragma once

#include <algorithm>
#include <cstdint>

#include "core/precision.h"
#include "kernels/arguments.h"
#include "kernels/attention_layout.h"
#include "kernels/recurrent_layout.h"

namespace samestep {

struct DecodeLimits;

// Memory, counted in floats: a BF16 value is half of one, and an index is two.
struct Cost {
  static constexpr double kHalf = 0.5;
  static constexpr double kIndex = 2;

  double kept = 0;      // From forward until backward.
  double forward = 0;   // Besides that, for a moment in forward.
  double backward = 0;  // Likewise in backward.
  double traced = 0;    // What a routing trace keeps, even under activation checkpointing.

  Cost times(double rows) const {
    return {kept * rows, forward * rows, backward * rows, traced * rows};
  }
  // One op after another: what they keep adds up, and their temporaries do not.
  Cost then(const Cost& next) const {
    return {kept + next.kept, std::max(forward, next.forward), std::max(backward, next.backward),
            traced + next.traced};
  }
  Cost operator+(const Cost& other) const {
    return {kept + other.kept, forward + other.forward, backward + other.backward,
            traced + other.traced};
  }
};

// What Backend's ops of the same names allocate on a CPU or on CUDA, for `samestep plan`, which may
// run where there is no card. A figure here has to change when its op's tensors do. Those that take
// no number of rows are for one row.
class OpCosts {
 public:
  OpCosts(bool on_cpu, Precision precision) : on_cpu_(on_cpu), precision_(precision) {}

  double activation_bytes() const { return on_cpu_ ? 4 : 2; }
  // For each value of a product's input: what backward keeps, and how much of that is a copy.
  double product_input() const { return on_cpu_ ? 1 : Cost::kHalf; }
  double rounded_copy() const { return on_cpu_ ? 0 : Cost::kHalf; }

  // For each value: its input and, unless backward computes it again, its result.
  Cost rms_norm() const { return on_cpu_ ? Cost{1, 1, 1} : Cost{1 + Cost::kHalf}; }
  Cost head_norm_and_rope(const AttentionShape& shape, bool norms) const;
  Cost attention(const AttentionShape& shape, double rows) const;
  Cost activate(Activation activation, int64_t width) const;
  Cost mamba(const MambaShape& shape, double rows) const;
  // With the norm and the gate after it.
  Cost delta_rule(const DeltaShape& shape, double rows) const;
  // For each value: its two inputs, and the temporaries of its gradient in FP32.
  Cost gate() const { return {2 * product_input(), 0, 5}; }
  static Cost route(const ExpertShape& shape, bool has_balance_loss);
  Cost experts(const ExpertShape& held, double choices) const;
  // Where only `choices` of the tokens' choices are of held experts, and the host has not counted.
  Cost some_experts(const ExpertShape& held, double tokens, double choices) const;
  // Of one weight. `choices` is 0 unless it is a stack of experts.
  Cost adapters(int64_t all_ranks, int64_t choices) const;

  // What the graphs of decode steps keep for a whole run: logits, and attention's partial results.
  double decode_graphs(const DecodeLimits& limits) const;

 private:
  bool on_cpu_;
  Precision precision_;
};

}  // namespace samestep
