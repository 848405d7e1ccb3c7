#include <ATen/ops/arange.h>

#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/products.h"

// Heads are multiplied as experts are, with every row already in its expert's place.
namespace samestep::cuda {
namespace {

class HeadBuckets {
 public:
  HeadBuckets(const Platform& platform, Weight weight, int64_t heads, int64_t rows)
      : platform_(platform),
        weight_(std::move(weight)),
        tiles_(Products::fit(platform, square_tiles(), weight_.format)),
        heads_(heads),
        rows_(heads * rows),
        outputs_(static_cast<int>(weight_.shape[0] / heads)) {
    const Tensor ids =
        at::arange(rows_, weight_.values.options().dtype(at::kLong)).floor_divide_(rows);
    const Choices choices{platform.data<int64_t>(ids), rows_, 1, 0, heads, rows_, tiles_.rows};
    scratch_ = platform.empty({scratch_bytes(choices)}, at::kByte);
    buckets_ =
        platform.kernels.sort_choices(choices, platform.data<void>(scratch_), platform.stream());
  }

  // `x` is a matrix of all heads' rows, as padded_bf16 gives it.
  Tensor multiply(const Tensor& x, Summed summed) const {
    const Tensor y = summed == Summed::kInputs ? over_inputs(x) : over_outputs(x);
    return y.unflatten(0, {heads_, -1}).contiguous();
  }

  // Given such a matrix as wide as a head's outputs, and one as wide as its inputs.
  void add_to_gradient(const Tensor& outputs, const Tensor& inputs) const {
    if (!weight_.gradient.defined()) return;
    platform_.kernels.add_weight_gradient(
        {buckets_, factor_of(outputs), factor_of(inputs), outputs_,
         static_cast<int>(weight_.shape[1]), platform_.data(weight_.gradient)},
        platform_.may_use_warpgroups(), platform_.stream());
  }

 private:
  Tensor over_inputs(const Tensor& x) const {
    return Products(platform_, rows_, buckets_, tiles_)
        .project({x}, {weight_}, {}, platform_.empty({rows_, outputs_}, at::kBFloat16))
        .results;
  }

  Tensor over_outputs(const Tensor& x) const {
    const GradientTerm term{factor_of(x), factor_of(weight_.values), outputs_};
    const Tensor y = platform_.empty({rows_, term.weights.stride}, at::kBFloat16);
    platform_.kernels.multiply_transposed({buckets_, term, {}, 1, platform_.data<uint16_t>(y)},
                                          platform_.may_use_warpgroups(), platform_.stream());
    return y.narrow(1, 0, weight_.shape[1]);
  }

  const Platform& platform_;
  Weight weight_;
  ExpertTiles tiles_;
  int64_t heads_;
  int64_t rows_;
  int outputs_;
  Tensor scratch_;
  Buckets buckets_;
};

}  // namespace

Tensor CudaBackend::linear_by_head(const Tensor& x, const Weight& weight, Summed summed) const {
  const bool fits = Products::take({weight}) && x.size(0) <= kMostExperts &&
                    x.size(0) * x.size(1) <= INT32_MAX / 2;
  if (x.numel() == 0 || !platform_.takes(Path::kProductsByHead, fits))
    return Backend::linear_by_head(x, weight, summed);
  const HeadBuckets heads(platform_, weight, x.size(0), x.size(1));
  const Tensor input = padded_bf16(x.detach().flatten(0, 1));
  return record(heads.multiply(input, summed), {x}, [=](const Tensor& gradient) {
    const bool is_linear = summed == Summed::kInputs;
    const Tensor dy = padded_bf16(gradient.flatten(0, 1));
    heads.add_to_gradient(is_linear ? dy : input, is_linear ? input : dy);
    return Gradients{heads.multiply(dy, is_linear ? Summed::kOutputs : Summed::kInputs)};
  });
}

}  // namespace samestep::cuda
