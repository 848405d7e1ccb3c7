#include "ops/autograd.h"
#include "ops/cuda/backend.h"

// The ops that treat each row by itself. They use our kernels both forward and backward.
namespace samestep::cuda {
namespace {

// Empty weights skip the norm, and an undefined table skips RoPE.
struct HeadSteps {
  Weight queries;
  Weight keys;
  float eps;
  Tensor rope_table;
};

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

}  // namespace

Tensor CudaBackend::rms_norm(const Tensor& x, const Weight& weight, int64_t groups,
                             float eps) const {
  if (!paths_.has(Path::kRmsNorm)) return Backend::rms_norm(x, weight, groups, eps);
  const auto arguments = [this, input = plain(x), weight, groups, eps] {
    return RmsNorm{input.size(0), input.size(1),         groups,
                   eps,           platform_.data(input), platform_.data(weight.values)};
  };
  Tensor y = platform_.empty(x.sizes());
  platform_.kernels.rms_norm(arguments(), platform_.data(y), platform_.stream());
  return record(std::move(y), {x}, [this, arguments, weight](const Tensor& dy) {
    const Tensor dx = platform_.empty(dy.sizes());
    const Tensor scratch = platform_.empty({backward_scratch(arguments())});
    platform_.kernels.rms_norm_backward(arguments(), platform_.data(dy), platform_.data(dx),
                                        platform_.data(weight.gradient), platform_.data(scratch),
                                        platform_.stream());
    return Gradients{dx};
  });
}

Tensor CudaBackend::head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                              const Weight& keys, float eps) const {
  if (!paths_.has(Path::kHeadNormRope)) return Backend::head_norm(qkv, shape, queries, keys, eps);
  return prepare_heads(platform_, qkv, shape, {queries, keys, eps, {}});
}

Tensor CudaBackend::rope(const Tensor& qkv, const AttentionShape& shape,
                         const Tensor& rope_table) const {
  if (!paths_.has(Path::kHeadNormRope)) return Backend::rope(qkv, shape, rope_table);
  return prepare_heads(platform_, qkv, shape, {{}, {}, 0, rope_table});
}

Tensor CudaBackend::head_norm_and_rope(const Tensor& qkv, const AttentionShape& shape,
                                       const Weight& queries, const Weight& keys, float eps,
                                       const Tensor& rope_table) const {
  if (!paths_.has(Path::kHeadNormRope)) {
    return Backend::head_norm_and_rope(qkv, shape, queries, keys, eps, rope_table);
  }
  return prepare_heads(platform_, qkv, shape, {queries, keys, eps, rope_table});
}

Tensor CudaBackend::activate(const Tensor& x, Activation activation) const {
  if (!paths_.has(Path::kActivation)) return Backend::activate(x, activation);
  const int64_t width = x.size(1) / first_projections(activation);
  const auto arguments = [this, input = plain(x), activation, width] {
    return Activate{activation, input.size(0), width, platform_.data(input)};
  };
  Tensor y = platform_.empty({x.size(0), width});
  platform_.kernels.activate(arguments(), platform_.data(y), platform_.stream());
  return record(std::move(y), {x}, [this, arguments, shape = x.sizes().vec()](const Tensor& dy) {
    const Tensor dx = platform_.empty(shape);
    platform_.kernels.activate_backward(arguments(), platform_.data(dy), platform_.data(dx),
                                        platform_.stream());
    return Gradients{dx};
  });
}

}  // namespace samestep::cuda
