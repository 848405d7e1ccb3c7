#include "ops/weight.h"

#include <ATen/ops/empty.h>

#include "core/types.h"

namespace samestep {

at::ScalarType stored_type(WeightFormat format) {
  if (is_quantised(format)) return at::kFloat8_e4m3fn;
  return format == WeightFormat::kBfloat16 ? at::kBFloat16 : at::kFloat;
}

void overwrite(Tensor& held, const Tensor& values, at::ScalarType type) {
  const bool fits = held.defined() && held.sizes() == values.sizes() && held.scalar_type() == type;
  if (!fits) held = at::empty(values.sizes(), values.options().dtype(type));
  held.variable_data().copy_(
      values);  // A sharded weight is written again before its backward pass.
}

void hold(const Tensor& master, Precision precision, Weight& weight) {
  weight.shape = master.sizes().vec();
  weight.format = format_of(precision);
  overwrite(weight.values, master.to(stored_type(weight.format)), at::kFloat);
}

Quantised Quantised::empty(at::IntArrayRef shape, WeightFormat format, at::Device device) {
  std::vector<int64_t> blocks = shape.vec();
  blocks.back() = ceil_div(shape.back(), scale_block(format).inputs);
  const at::TensorOptions there(device);
  return {format, at::empty(shape, there.dtype(at::kFloat8_e4m3fn)),
          at::empty(blocks, there.dtype(format == WeightFormat::kMxFp8 ? at::kByte : at::kFloat))};
}

Tensor Quantised::widened() const {
  const Tensor factors =
      format == WeightFormat::kMxFp8 ? scales.view(at::kFloat8_e8m0fnu).to(at::kFloat) : scales;
  return codes.to(at::kFloat)
      .mul_(
          factors.repeat_interleave(scale_block(format).inputs, -1).narrow(-1, 0, codes.size(-1)));
}

}  // namespace samestep
