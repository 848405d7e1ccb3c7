#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/precision.h"
#include "kernels/arguments.h"
#include "kernels/attention_layout.h"

namespace samestep {

using at::Tensor;

// A parameter as the ops see it. Backward adds straight into `gradient`, so that autograd never
// holds a second copy of it.
struct Weight {
  std::vector<int64_t> shape;  // [size], [outputs, inputs], or a stack of such matrices.
  Tensor values;               // Rounded to the backend's precision, in the backend's layout.
  Tensor gradient;             // FP32, of `shape`. Undefined while the weight is frozen.
};

struct AdamWState {
  Tensor master;
  Tensor mean;
  Tensor mean_square;
};

// Each token's experts, ascending, and their weights. Both are [tokens, top_k].
struct Routes {
  Tensor ids;
  Tensor weights;
};

// Every op of the model, over FP32 activations of [tokens, width]. All but `sample` and the
// optimizer's are differentiable, with straight-through gradients wherever they round.
class Backend {
 public:
  explicit Backend(Precision precision) : precision_(precision) {}
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;
  Precision precision() const { return precision_; }

  // Rounds an FP32 master into `weight`, reusing its memory.
  virtual void pack(const Tensor& master, Weight& weight) const = 0;
  virtual Tensor unpack(const Weight& weight) const = 0;

  virtual Tensor embed(const Tensor& ids, const Weight& table) const = 0;
  // x w^T + bias + residual. The bias may be null and the residual undefined.
  virtual Tensor linear(const Tensor& x, const Weight& weight, const Weight* bias,
                        const Tensor& residual) const = 0;
  virtual Tensor rms_norm(const Tensor& x, const Weight& weight, float eps) const = 0;
  // Normalises each query and key head of a fused projection.
  virtual Tensor head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                           const Weight& keys, float eps) const = 0;
  // A row of `turns` holds head_dim / 2 cosines, then as many sines.
  virtual Tensor rope(const Tensor& qkv, const AttentionShape& shape,
                      const Tensor& turns) const = 0;
  virtual Tensor swiglu(const Tensor& gate_up) const = 0;

  virtual Routes route(const Tensor& logits, const Routing& routing) const = 0;
  // The weighted sum of each token's SwiGLU experts, plus the residual if it is defined. gate_up is
  // [2 * experts, width, hidden], each expert's gate first, and down [experts, hidden, width].
  virtual Tensor experts(const Tensor& x, const Routes& routes, const Weight& gate_up,
                         const Weight& down, const Tensor& residual) const = 0;

  // Room for one layer's keys and values. Memory is committed as it is first written.
  virtual Tensor new_kv_store(const AttentionShape& shape, int64_t tiles) const = 0;
  // Without a store the batch holds its whole context, and only then is it differentiable.
  // The layout must outlive the backward pass.
  virtual Tensor attention(const Tensor& qkv, const AttentionShape& shape,
                           const AttentionLayout& layout, const Tensor& kv_store) const = 0;

  // [rows, 2]: each target's logprob under the filter (-inf outside it), then under its
  // temperature alone. Logits exist for `chunk` rows at a time, in backward too.
  virtual Tensor logprobs(const Tensor& hidden, const Weight& head, const Tensor& targets,
                          const SamplingFilter& filter, int64_t chunk) const = 0;
  virtual std::vector<DrawnToken> sample(const Tensor& hidden, const Weight& head,
                                         std::span<const Draw> draws) const = 0;

  virtual double sum_of_squares(const Tensor& values) const = 0;
  // Leaves the gradient zeroed.
  virtual void adamw(const AdamWStep& step, const AdamWState& state,
                     const Tensor& gradient) const = 0;

 protected:
  at::ScalarType stored_type() const {
    return precision_ == Precision::kBfloat16 ? at::kBFloat16 : at::kFloat;
  }

 private:
  Precision precision_;
};

}  // namespace samestep
