#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/decode_ops.h"

// The ops that treat each row by itself. They use our kernels both forward and backward.
namespace samestep::cuda {
namespace {

struct Norm {
  Norm(const Platform& platform, const Tensor& x, Weight weight, int64_t groups, float eps)
      : platform(platform),
        x(plain(x.detach().to(at::kFloat))),
        weight(std::move(weight)),
        groups(groups),
        eps(eps) {}

  RmsNorm arguments() const {
    return {x.size(0), x.size(1), groups, eps, platform.data(x), platform.data(weight.values)};
  }

  Tensor forward() const {
    Tensor y = platform.empty(x.sizes(), at::kBFloat16);
    platform.kernels.rms_norm(arguments(), platform.data<uint16_t>(y), platform.stream());
    return y;
  }

  Tensor backward(const Tensor& dy, const Tensor& d_residual = {}) const {
    Tensor dx = platform.empty(x.sizes());
    const Tensor scratch = platform.empty({backward_scratch(arguments())});
    platform.kernels.rms_norm_backward(
        arguments(), platform.data<uint16_t>(dy), platform.data(d_residual), platform.data(dx),
        platform.data(weight.gradient), platform.data(scratch), platform.stream());
    return dx;
  }

  const Platform& platform;
  Tensor x;
  Weight weight;
  int64_t groups;
  float eps;
};

HeadNormRope arguments_of(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                          const HeadSteps& steps) {
  return {shape,
          qkv.size(0),
          steps.eps,
          platform.data<uint16_t>(qkv),
          platform.data(steps.query_norm.values),
          platform.data(steps.key_norm.values),
          platform.data(steps.rope_table),
          steps.rope_table.defined() ? shape.head_dim - steps.rope_table.size(1) : 0};
}

}  // namespace

Tensor CudaBackend::rms_norm(const Tensor& x, const Weight& weight, int64_t groups,
                             float eps) const {
  if (!platform_.takes(Path::kRmsNorm)) return Backend::rms_norm(x, weight, groups, eps);
  const Norm norm(platform_, x, weight, groups, eps);
  return record(norm.forward(), {x},
                [norm](const Tensor& dy) { return Gradients{norm.backward(dy)}; });
}

// Autograd would add the gradients of x's two uses in a pass of its own. Instead the norm's waits
// for the residual's, and one kernel takes both.
Branch CudaBackend::branch(const Tensor& x, const Weight& weight, float eps) const {
  if (!c10::GradMode::is_enabled() || !platform_.paths.has(Path::kRmsNorm))
    return Backend::branch(x, weight, eps);
  const Norm norm(platform_, x, weight, 1, eps);
  const auto waiting = std::make_shared<Tensor>();
  const Tensor residual = record(x.detach(), {x}, [norm, waiting](const Tensor& d_residual) {
    return Gradients{waiting->defined() ? norm.backward(*waiting, d_residual) : d_residual};
  });
  const auto wait = [waiting](const Tensor& dy) {
    *waiting = dy;
    return Gradients{Tensor()};
  };
  return {record(norm.forward(), {residual}, wait), residual};
}

Tensor CudaBackend::gate(const Tensor& x, const Tensor& logits, Gate kind) const {
  if (!platform_.takes(Path::kGate)) return Backend::gate(x, logits, kind);
  const Tensor values = plain_bf16(x);
  const Tensor gates = plain_bf16(logits);
  Tensor y = platform_.empty(x.sizes(), at::kBFloat16);
  const auto at = [&](const Tensor& tensor) { return platform_.data<uint16_t>(tensor); };
  platform_.kernels.gate({kind, x.size(0), static_cast<int>(x.size(1)), logits.size(1) == 1,
                          at(values), at(gates), at(y)},
                         platform_.stream());
  return with_gate_gradient(x, logits, kind, std::move(y));
}

Tensor CudaBackend::soft_cap(const Tensor& logits, float cap) const {
  if (!platform_.takes(Path::kGate)) return Backend::soft_cap(logits, cap);
  const auto run = [this, x = plain(logits), cap](const Tensor& dy) {
    Tensor out = platform_.empty(x.sizes());
    platform_.kernels.soft_cap(
        {x.numel(), cap, platform_.data(x), platform_.data(dy), platform_.data(out)},
        platform_.stream());
    return out;
  };
  return record(run({}), {logits}, [run](const Tensor& dy) { return Gradients{run(plain(dy))}; });
}

Tensor CudaBackend::rope_table(const Tensor& positions, const Tensor& frequencies) const {
  if (!platform_.takes(Path::kHeadNormRope)) return Backend::rope_table(positions, frequencies);
  Tensor table = platform_.empty({positions.size(0), 2 * frequencies.size(0)});
  platform_.kernels.rope_table(
      {positions.size(0), frequencies.size(0), platform_.data<int64_t>(positions),
       platform_.data(frequencies), platform_.data(table)},
      platform_.stream());
  return table;
}

Tensor rotate_into_store(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                         const HeadSteps& steps, const Tensor& store, const Tensor& slots) {
  HeadNormRope arguments = arguments_of(platform, qkv, shape, steps);
  arguments.store = platform.data<uint16_t>(store);
  arguments.slots = platform.data<int64_t>(slots);
  Tensor y = platform.empty(qkv.sizes(), at::kBFloat16);
  platform.kernels.head_norm_rope(arguments, platform.data<uint16_t>(y), platform.stream());
  return y;
}

Tensor CudaBackend::prepare_heads(const Tensor& qkv, const AttentionShape& shape,
                                  const HeadSteps& steps) const {
  const bool has_norm = steps.query_norm.values.defined();
  if ((!has_norm && !steps.rope_table.defined()) || !platform_.takes(Path::kHeadNormRope))
    return Backend::prepare_heads(qkv, shape, steps);
  const Tensor input = plain_bf16(qkv);
  Tensor y = rotate_into_store(platform_, input, shape, steps, {}, {});
  // RoPE's gradient does not depend on its input, which then need not be kept.
  auto backward = [this, kept = has_norm ? input : Tensor(), shape, steps](const Tensor& dy) {
    const HeadNormRope arguments =
        arguments_of(platform_, kept.defined() ? kept : dy, shape, steps);
    const Tensor dx = platform_.empty(dy.sizes(), at::kBFloat16);
    const Tensor scratch = platform_.empty({backward_scratch(arguments)});
    platform_.kernels.head_norm_rope_backward(
        arguments, platform_.data<uint16_t>(dy), platform_.data<uint16_t>(dx),
        platform_.data(steps.query_norm.gradient), platform_.data(steps.key_norm.gradient),
        platform_.data(scratch), platform_.stream());
    return Gradients{dx};
  };
  return record(std::move(y), {qkv}, std::move(backward));
}

}  // namespace samestep::cuda
