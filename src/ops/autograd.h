#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

// Only this module includes LibTorch's autograd headers, which are slow to compile.
namespace samestep {

using at::Tensor;

// Maps the output's gradient, which is contiguous, to one gradient for each input.
using Backward = std::function<std::vector<Tensor>(const Tensor& gradient)>;
// Gives a tensor's values again, to the rounding of the run's precision.
using Recompute = std::function<Tensor()>;

// Adds an output that was computed outside autograd to the graph, if gradients are on. `backward`
// runs even if no input needs a gradient, since it may add to weights' gradients. What it captured
// is released as soon as it has run. It must not capture `output` itself. An op that is cheap to
// run again from what it keeps anyway can offer `recompute`.
Tensor record(Tensor output, at::TensorList inputs, Backward backward, Recompute recompute = {});

// What a backward function captures in place of an input. It does not hold the input's memory if
// the op that made it can recompute it.
Recompute saved(const Tensor& input);

// output.backward(gradient), on this thread. By default torch runs a GPU's part on another thread,
// where collectives would lose their order and this thread's settings would not apply.
void backpropagate(const Tensor& output, const Tensor& gradient = {});

// x.index_select(0, rows), for rows that may repeat. Their gradients add up in a fixed order.
Tensor take_rows(const Tensor& x, const Tensor& rows);

// Gives `output` the gradient of function(inputs), which the backward pass runs.
using Differentiable = std::function<Tensor(const std::vector<Tensor>& inputs)>;
Tensor with_gradient_of(const Differentiable& function, const std::vector<Tensor>& inputs,
                        Tensor output);

// function(inputs), keeping only those for the backward pass, which runs the function again.
Tensor checkpoint(const Differentiable& function, const std::vector<Tensor>& inputs);

}  // namespace samestep
