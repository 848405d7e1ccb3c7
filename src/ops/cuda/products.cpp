#include "ops/cuda/products.h"

#include <ATen/core/List.h>

#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/portable/weights.h"

namespace samestep::cuda {
namespace {

Tensor rows_of(const Weight& table, const Tensor& ids) {
  if (!is_quantised(table.format)) return table.values.index_select(0, ids).to(at::kFloat);
  // As bytes, since not every release can index 8-bit floats.
  const Tensor codes = table.values.view(at::kByte).index_select(0, ids);
  return Quantised{table.format, codes.view(at::kFloat8_e4m3fn), table.scales.index_select(0, ids)}
      .widened();
}

}  // namespace

Tensor CudaBackend::embed(const Tensor& ids, const Weight& table) const {
  if (!paths_.has(Path::kEmbedding)) return Backend::embed(ids, table);
  return record(rows_of(table, ids), {}, [ids, total = table.gradient](const Tensor& dy) {
    // This sorts the ids, where index_add_ would use atomics.
    if (total.defined()) total.index_put_({ids}, dy, /*accumulate=*/true);
    return Gradients{};
  });
}

CodeRows Products::as_rows(const Quantised& matrix) const {
  const int64_t width = matrix.codes.size(-1);
  return {matrix.format, matrix.codes.numel() / width, width, platform_.data<uint8_t>(matrix.codes),
          platform_.data<void>(matrix.scales)};
}

bool Products::kernels_take(const Quantised& matrix) const {
  return paths_.has(Path::kWidening) && platform_.accepts(supports(as_rows(matrix)));
}

Tensor Products::widened(const Quantised& matrix) const {
  if (!kernels_take(matrix)) return matrix.widened().to(at::kBFloat16);
  Tensor values = platform_.empty(matrix.codes.sizes(), at::kBFloat16);
  platform_.kernels.widen(as_rows(matrix), platform_.data<uint16_t>(values), platform_.stream());
  return values;
}

Tensor Products::as_bf16(const Weight& weight) const {
  if (!is_quantised(weight.format)) return weight.values;
  return widened({weight.format, weight.values, weight.scales});
}

Tensor Products::as_bf16(const Tensor& x, WeightFormat format) const {
  const Tensor values = plain(x);
  if (!is_quantised(format) || x.numel() == 0) return values.to(at::kBFloat16);
  const Quantised rounded = Quantised::empty(x.sizes(), format, x.device());
  const bool aligned = reinterpret_cast<uintptr_t>(values.data_ptr()) % 16 == 0;
  if (!aligned || !kernels_take(rounded)) return widened(portable::quantise(values, format, 1));
  platform_.kernels.quantise_rows(platform_.data(values), as_rows(rounded), platform_.stream());
  return widened(rounded);
}

Tensor CudaBackend::linear(const Tensor& x, const Weight& weight, const Weight* bias,
                           const Tensor& residual) const {
  if (!paths_.has(Path::kProducts) || weight.format == WeightFormat::kFloat32) {
    return Backend::linear(x, weight, bias, residual);
  }
  const Weight offset = bias != nullptr ? *bias : Weight{};
  const Operators& operators = platform_.operators;
  const Tensor rounded = products_.as_bf16(x, weight.format);
  Tensor y = operators.product(rounded, products_.as_bf16(weight).t());
  if (offset.values.defined()) y.add_(offset.values);
  std::vector inputs{x};
  if (residual.defined()) y.add_(inputs.emplace_back(residual).detach());
  auto backward = [&operators, rounded, weight, offset, count = inputs.size()](const Tensor& dy) {
    TORCH_CHECK(!is_quantised(weight.format), "8-bit weights have no backward pass.");
    if (offset.gradient.defined()) offset.gradient.add_(dy.sum(0));
    const Tensor short_dy = dy.to(at::kBFloat16);
    if (weight.gradient.defined()) operators.add_product(short_dy.t(), rounded, weight.gradient);
    Gradients gradients{operators.product(short_dy, weight.values)};
    gradients.resize(count, dy);  // The residual's, if there is one.
    return gradients;
  };
  return record(std::move(y), inputs, std::move(backward));
}

}  // namespace samestep::cuda
