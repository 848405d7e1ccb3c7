#include "ops/checks/check_inputs.h"

#include <ATen/ops/empty.h>

namespace samestep {

Tensor CheckInputs::random_on_host(at::IntArrayRef shape) {
  Tensor values = at::empty(shape, at::kFloat);
  const RandomKey key = key_.child(draws_++);
  float* data = values.data_ptr<float>();
  for (int64_t i = 0; i < values.numel(); ++i) {
    data[i] = static_cast<float>(2 * key.child(i).uniform() - 1);
  }
  return values;
}

Tensor CheckInputs::random_heads(int64_t rows) {
  const AttentionShape& shape = sizes_.attention;
  Tensor qkv = activations({rows, shape.width()}, 2);
  const Tensor keys = qkv.narrow(1, shape.query_width(), shape.kv_width());
  if (shape.values_are_keys) qkv.slice(1, -shape.kv_width()).copy_(keys);
  return qkv;
}

Weight CheckInputs::trained(at::IntArrayRef shape) {
  Weight made;
  made.gradient = gradients_.emplace_back(random(shape));
  return made;
}

Weight CheckInputs::matrix(at::IntArrayRef shape, std::optional<Precision> precision) {
  Weight made = trained(shape);
  ops_.pack(random(shape), precision.value_or(ops_.precision()), made);
  return made;
}

Weight CheckInputs::held(at::IntArrayRef shape) {
  Weight made = trained(shape);
  hold(random(shape), ops_.precision(), made);
  return made;
}

MambaWeights CheckInputs::mamba_weights() {
  const MambaShape& shape = sizes_.mamba;
  return {held({shape.channels(), 1, shape.taps}), held({shape.channels()}), held({shape.heads}),
          held({shape.heads}), held({shape.heads})};
}

// The decay is slow, so that early rows still matter many rows later.
DeltaWeights CheckInputs::delta_weights() {
  const DeltaShape& shape = sizes_.delta;
  DeltaWeights weights{held({shape.channels(), 1, shape.taps}), held({shape.heads}),
                       held({shape.heads})};
  weights.a_log.values.sub_(3);
  return weights;
}

// The scales make an adapter about as large as its matrix, so that neither hides a fault in the
// other. They are powers of two, which round alike before a product and after it.
Linear CheckInputs::adapted_layer(Weight weight, std::optional<Activation> activation) {
  const int64_t outputs = weight.shape[0];
  const int64_t inputs = weight.shape[1];
  const int64_t third = ceil_div(outputs, 3);
  return {std::move(weight),
          held({outputs}),
          {{matrix({3, inputs}), matrix({third, 3}), 1},
           {matrix({8, inputs}), matrix({third, 8}), 0.5F, outputs - third}},
          activation};
}

void CheckInputs::add_adapters(ExpertWeights& weights) {
  const auto adapter = [&](const Weight& stack, int64_t rank, float scale) {
    return AdapterWeights{matrix({sizes_.experts, rank, stack.shape[2]}),
                          matrix({stack.shape[0], stack.shape[1], rank}), scale};
  };
  weights.up_adapter = adapter(weights.up, 8, 0.5F);
  weights.down_adapter = adapter(weights.down, 5, 0.25F);
}

Tensor CheckInputs::random_choices() {
  const Tensor merits = random_on_host({rows_, sizes_.experts});
  merits.select(1, 0).fill_(-2);
  return ops_.upload(std::get<0>(std::get<1>(merits.topk(sizes_.top_k)).sort(1)));
}

}  // namespace samestep
