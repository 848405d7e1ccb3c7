#include "ops/portable/recurrence.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/silu.h>

namespace samestep::portable {

Tensor run_trees(const RecurrentLayout& layout, const ConvolutionShape& shape, const Tensor& store,
                 const Tensor& like, const std::function<Tensor(Interval rows, Past& past)>& run) {
  std::vector<Tensor> outputs;
  for (const SequenceTree& tree : layout) {
    const Tensor slot = tree.from_slot == kNoState ? like.new_zeros({shape.slot_values}, at::kFloat)
                                                   : store[tree.from_slot];
    Past trunk{slot.slice(0, 0, shape.window_values()).view({shape.taps - 1, shape.channels}),
               slot.slice(0, shape.window_values())};
    Interval rows{tree.row, tree.trunk_rows};
    outputs.push_back(run(rows, trunk));
    if (tree.to_slot != kNoState)
      store[tree.to_slot].copy_(at::cat({trunk.window.flatten(), trunk.state.flatten()}));
    for (const int64_t size : tree.branch_rows) {
      Past branch = trunk;
      rows = {rows.end(), size};
      if (size > 0) outputs.push_back(run(rows, branch));
    }
  }
  return at::cat(outputs);
}

Tensor convolve(const Tensor& rows, const Tensor& taps, const Tensor& bias, Tensor& window) {
  const Tensor history = at::cat({window, rows});
  window = history.slice(0, rows.size(0));
  const Tensor sums = (history.unfold(0, taps.size(-1), 1) * taps.flatten(1)).sum(2);
  return at::silu(bias.defined() ? sums + bias : sums);
}

}  // namespace samestep::portable
