#include "ops/autograd.h"
#include "ops/buffers.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/tensors.h"

namespace samestep::cpu {
namespace {

// A weight whose rows are shared out among heads. Each head has whole panels.
class HeadMatrices {
 public:
  HeadMatrices(const MatmulKernels& kernels, Weight weight, int64_t heads)
      : kernels_(kernels),
        weight_(std::move(weight)),
        heads_(heads),
        outputs_(weight_.shape[0] / heads) {
    TORCH_INTERNAL_ASSERT(heads == 1 || outputs_ % kernels.panel_width == 0);
  }

  Tensor multiply(const Tensor& x, Summed summed) const {
    const int64_t rows = x.size(1);
    const bool is_linear = summed == Summed::kInputs;
    Tensor y = recycled_tensor({heads_, rows, is_linear ? outputs_ : weight_.shape[1]});
    for (int64_t head = 0; head < heads_; ++head) {
      float* from = matrix_in(x, head);
      float* to = matrix_in(y, head);
      is_linear ? kernels_.forward(from, rows, matrix(head), nullptr, nullptr, {to, outputs_})
                : kernels_.input_gradient({from, outputs_}, rows, matrix(head), nullptr, to);
    }
    return y;
  }

  // Given a tensor as wide as a head's outputs, and one as wide as its inputs.
  void add_to_gradient(const Tensor& outputs, const Tensor& inputs) const {
    if (!weight_.gradient.defined()) return;
    for (int64_t head = 0; head < heads_; ++head) {
      kernels_.add_weight_gradient({matrix_in(outputs, head), outputs_}, matrix_in(inputs, head),
                                   inputs.size(1), matrix(head), matrix_in(weight_.gradient, head));
    }
  }

 private:
  float* matrix_in(const Tensor& all, int64_t head) const {
    return data(all) + head * (all.numel() / heads_);
  }

  PackedMatrix matrix(int64_t head) const {
    PackedMatrix own = trainable(weight_);
    own.data = static_cast<std::byte*>(own.data) + head * (weight_.values.nbytes() / heads_);
    own.outputs = outputs_;
    return own;
  }

  const MatmulKernels& kernels_;
  Weight weight_;
  int64_t heads_;
  int64_t outputs_;
};

}  // namespace

Tensor CpuBackend::linear_by_head(const Tensor& x, const Weight& weight, Summed summed) const {
  const HeadMatrices matrices(kernels_.matmul, weight, x.size(0));
  const Tensor input = recycled_as(recycled_as(x, stored_type(weight.format)), at::kFloat);
  return record(matrices.multiply(input, summed), {x}, [=](const Tensor& dy) {
    const bool is_linear = summed == Summed::kInputs;
    matrices.add_to_gradient(is_linear ? dy : input, is_linear ? input : dy);
    return Gradients{matrices.multiply(dy, is_linear ? Summed::kOutputs : Summed::kInputs)};
  });
}

}  // namespace samestep::cpu
