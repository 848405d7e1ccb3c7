#include "ops/portable/weights.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include "core/types.h"
#include "ops/autograd.h"

namespace samestep::portable {
namespace {

// [..., rows, blocks]: the largest magnitude of the block that each row's inputs are in.
Tensor block_peaks(const Tensor& values, ScaleBlock block) {
  const int64_t rows = values.size(-2);
  const int64_t blocks = ceil_div(values.size(-1), block.inputs);
  const int64_t bands = ceil_div(rows, block.outputs);
  return at::constant_pad_nd(values.abs(), {0, blocks * block.inputs - values.size(-1), 0,
                                            bands * block.outputs - rows})
      .unflatten(-1, {blocks, block.inputs})
      .unflatten(-3, {bands, block.outputs})
      .amax({-3, -1})
      .repeat_interleave(block.outputs, -2)
      .narrow(-2, 0, rows);
}

// The least power of two that brings each peak down to 448, which is 1.75 * 2^8. From its bits, as
// CUDA's log2 is inexact even on powers of two.
Tensor e8m0_for(const Tensor& peaks) {
  constexpr int kCarryAbove175 = 0x1FFFFF;
  const Tensor exponents = (peaks.view(at::kInt) + kCarryAbove175).bitwise_right_shift(23);
  return (exponents.clamp_min(8) - 8).masked_fill(~peaks.isfinite(), 255).to(at::kByte);
}

}  // namespace

Quantised quantise(const Tensor& values, WeightFormat format, int64_t block_rows) {
  const int64_t inputs = scale_block(format).inputs;
  const Tensor peaks = block_peaks(values, {block_rows, inputs});
  // A tensor, as CUDA divides by a plain number through its reciprocal, which rounds twice.
  const Tensor largest = peaks.new_full({}, kLargestE4m3);
  Tensor scales = peaks.clamp_min(kLeastBlockPeak) / largest;
  Tensor stored = scales;
  if (format == WeightFormat::kMxFp8) {
    stored = e8m0_for(peaks);
    scales = stored.view(at::kFloat8_e8m0fnu).to(at::kFloat);
  }
  const Tensor each = scales.repeat_interleave(inputs, -1).narrow(-1, 0, values.size(-1));
  const Tensor codes = (values / each).clamp_(-kLargestE4m3, kLargestE4m3);
  return {format, codes.to(at::kFloat8_e4m3fn).contiguous(), stored.contiguous()};
}

Quantised quantise_stack(const Tensor& stack, WeightFormat format, int64_t values_at_once) {
  Quantised all = Quantised::empty(stack.sizes(), format, stack.device());
  const int64_t step = ceil_div(values_at_once, stack.size(1) * stack.size(2));
  for (int64_t first = 0; first < stack.size(0); first += step) {
    const auto part = [&](const Tensor& of) { return of.slice(0, first, first + step); };
    const Quantised some = quantise(part(stack), format, scale_block(format).outputs);
    part(all.codes).copy_(some.codes);
    part(all.scales).copy_(some.scales);
  }
  return all;
}

Tensor widened(const Weight& weight) {
  if (!is_quantised(weight.format)) return weight.values.to(at::kFloat).detach();
  return Quantised{weight.format, weight.values, weight.scales}.widened();
}

Tensor read(const Weight& weight) {
  if (!weight.gradient.defined()) return widened(weight);
  return record(widened(weight), {}, [total = weight.gradient](const Tensor& gradient) {
    total.add_(gradient);
    return std::vector<Tensor>{};
  });
}

Tensor round(const Tensor& x, WeightFormat format) {
  if (format == WeightFormat::kFloat32) return x;
  const Tensor values = x.detach();
  const Tensor rounded = is_quantised(format) ? quantise(values, format, 1).widened()
                                              : values.to(at::kBFloat16).to(at::kFloat);
  return x + (rounded - values);  // The difference is exact, so the sum is the rounded value.
}

}  // namespace samestep::portable
