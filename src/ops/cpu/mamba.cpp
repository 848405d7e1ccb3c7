#include "ops/autograd.h"
#include "ops/buffers.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/tensors.h"

namespace samestep::cpu {
namespace {

// What a Mamba layer keeps for its backward pass. No state is among it: backward recomputes them.
struct MambaPass {
  MambaShape shape;
  const RecurrentLayout& layout;
  Tensor projected;
  MambaWeights weights;
  Tensor store;
  Tensor taps = weights.taps.values.flatten(1).t().contiguous();
  Tensor convolved = recycled_tensor({projected.size(0), shape.channels()});
  Tensor scanned = recycled_tensor({projected.size(0), shape.inner()});

  MambaLayer view() const {
    return {shape,
            layout,
            data(projected),
            data(taps),
            data(weights.conv_bias.values),
            data(weights.dt_bias.values),
            data(weights.a_log.values),
            data(weights.skip.values),
            data(store),
            data(convolved),
            data(scanned)};
  }
};

Tensor differentiate(const Kernels& kernels, const MambaPass& pass, const Tensor& dy) {
  const MambaShape& shape = pass.shape;
  Tensor dx = recycled_tensor(pass.projected.sizes());
  const Tensor d_convolution = recycled_tensor({shape.taps + 1, shape.channels()});
  const Tensor d_heads = recycled_tensor({std::ssize(pass.layout), 3, shape.heads});
  const Tensor workspace = recycled_tensor(pass.convolved.sizes());
  const MambaGradient gradient{data(dy), data(dx), data(d_convolution), data(d_heads),
                               data(workspace)};
  kernels.scan.backward(pass.view(), gradient);
  kernels.convolution.backward(pass.view(), gradient);

  const MambaWeights& weights = pass.weights;
  if (weights.taps.gradient.defined()) {
    weights.taps.gradient.add_(d_convolution.narrow(0, 0, shape.taps).t().unsqueeze(1));
  }
  add_rows_to_gradient(weights.conv_bias, d_convolution.narrow(0, shape.taps, 1));
  add_rows_to_gradient(weights.dt_bias, d_heads.select(1, 0));
  add_rows_to_gradient(weights.a_log, d_heads.select(1, 1));
  add_rows_to_gradient(weights.skip, d_heads.select(1, 2));
  return dx;
}

}  // namespace

Tensor CpuBackend::mamba(const Tensor& projected, const MambaShape& shape,
                         const MambaWeights& weights, const RecurrentLayout& layout,
                         const Tensor& state_store) const {
  MambaPass pass{shape, layout, projected, weights, state_store};
  Tensor y = recycled_tensor(pass.scanned.sizes());
  kernels_.convolution.forward(pass.view());
  kernels_.scan.forward(pass.view(), data(y));
  if (state_store.defined()) return y;
  return record(std::move(y), {projected}, [this, pass = std::move(pass)](const Tensor& dy) {
    return Gradients{differentiate(kernels_, pass, dy)};
  });
}

}  // namespace samestep::cpu
