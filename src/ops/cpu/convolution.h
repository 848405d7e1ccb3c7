#pragma once

#include "ops/buffers.h"
#include "ops/cpu/tensors.h"

namespace samestep::cpu {

// A recurrent layer's convolution, over the columns of `x` from `first_column` on.
struct ConvolutionPass {
  const ConvolutionKernels& kernels;
  ConvolutionShape shape;
  const RecurrentLayout& layout;
  Tensor x;
  int64_t first_column;
  Weight taps;
  Weight bias;
  Tensor store;
  Tensor by_tap = taps.values.flatten(1).t().contiguous();
  Tensor out = recycled_tensor({x.size(0), shape.channels});

  Convolution view() const {
    return {shape,       layout,       data(x) + first_column,
            x.size(1),   data(by_tap), data(bias.values),
            data(store), data(out)};
  }

  void forward() const { kernels.forward(view()); }

  // Overwrites the same columns of `dx`.
  void backward(const Tensor& d_out, const Tensor& dx) const {
    const Tensor d_weights = recycled_tensor({shape.taps + 1, shape.channels});
    kernels.backward(view(), {data(d_out), data(dx) + first_column, data(d_weights)});
    if (taps.gradient.defined())
      taps.gradient.add_(d_weights.narrow(0, 0, shape.taps).t().unsqueeze(1));
    add_rows_to_gradient(bias, d_weights.narrow(0, shape.taps, 1));
  }
};

}  // namespace samestep::cpu
