#include "ops/cuda/rows.h"

#include "ops/autograd.h"

namespace samestep::cuda {

Tensor normalise(const Platform& platform, const Tensor& x, const Weight& weight, int64_t groups,
                 float eps) {
  const auto arguments = [&platform, input = plain(x), weight, groups, eps] {
    return RmsNorm{input.size(0), input.size(1),        groups,
                   eps,           platform.data(input), platform.data(weight.values)};
  };
  Tensor y = platform.empty(x.sizes());
  platform.kernels.rms_norm(arguments(), platform.data(y), platform.stream());
  return record(std::move(y), {x}, [&platform, arguments, weight](const Tensor& dy) {
    const Tensor dx = platform.empty(dy.sizes());
    const Tensor scratch = platform.empty({backward_scratch(arguments())});
    platform.kernels.rms_norm_backward(arguments(), platform.data(dy), platform.data(dx),
                                       platform.data(weight.gradient), platform.data(scratch),
                                       platform.stream());
    return Gradients{dx};
  });
}

Tensor prepare_heads(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                     const HeadSteps& steps) {
  const auto arguments = [&platform, input = plain(qkv), shape, steps,
                          rope_table = plain(steps.rope_table)] {
    return HeadNormRope{shape,
                        input.size(0),
                        steps.eps,
                        platform.data(input),
                        platform.data(steps.queries.values),
                        platform.data(steps.keys.values),
                        platform.data(rope_table)};
  };
  Tensor y = platform.empty(qkv.sizes());
  platform.kernels.head_norm_rope(arguments(), platform.data(y), platform.stream());
  return record(std::move(y), {qkv}, [&platform, arguments, steps](const Tensor& dy) {
    const Tensor dx = platform.empty(dy.sizes());
    const Tensor scratch = platform.empty({backward_scratch(arguments())});
    platform.kernels.head_norm_rope_backward(
        arguments(), platform.data(dy), platform.data(dx), platform.data(steps.queries.gradient),
        platform.data(steps.keys.gradient), platform.data(scratch), platform.stream());
    return Gradients{dx};
  });
}

Tensor apply_activation(const Platform& platform, const Tensor& x, Activation activation) {
  const int64_t width = x.size(1) / first_projections(activation);
  const auto arguments = [&platform, input = plain(x), activation, width] {
    return Activate{activation, input.size(0), width, platform.data(input)};
  };
  Tensor y = platform.empty({x.size(0), width});
  platform.kernels.activate(arguments(), platform.data(y), platform.stream());
  return record(std::move(y), {x},
                [&platform, arguments, shape = x.sizes().vec()](const Tensor& dy) {
                  const Tensor dx = platform.empty(shape);
                  platform.kernels.activate_backward(arguments(), platform.data(dy),
                                                     platform.data(dx), platform.stream());
                  return Gradients{dx};
                });
}

}  // namespace samestep::cuda
