#include <ATen/core/List.h>
#include <ATen/ops/zeros.h>

#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/products.h"

// Dense layers. The forward product is ours, and backward products are cuBLAS's.
namespace samestep::cuda {
namespace {

Tensor rows_of(const Weight& table, const Tensor& ids) {
  if (!is_quantised(table.format)) return table.values.index_select(0, ids).to(at::kFloat);
  // As bytes, since not every release can index 8-bit floats.
  const Tensor codes = table.values.view(at::kByte).index_select(0, ids);
  return Quantised{table.format, codes.view(at::kFloat8_e4m3fn), table.scales.index_select(0, ids)}
      .widened();
}

// One use of a layer, from its forward pass to its backward pass.
struct LinearGradient {
  // Adds to the weights' gradients, and returns that of x.
  Tensor operator()(const Tensor& dy) const {
    TORCH_CHECK(!is_quantised(layer.weight.format), "8-bit weights have no backward pass.");
    const Tensor d_sums = layer.activation ? through_activation(plain_bf16(dy)) : plain_bf16(dy);
    if (layer.bias.gradient.defined())
      layer.bias.gradient.add_((layer.activation ? d_sums : dy).sum(0, false, at::kFloat));
    add_to_gradient(layer.weight, d_sums, x);
    Tensor dx = times(d_sums, layer.weight);
    int64_t column = 0;
    for (const auto& [a, b, scale, first_output] : layer.adapters) {
      const Tensor d_own = d_sums.narrow(1, first_output, b.shape[0]);
      const Tensor d_narrow = times(d_own, b);
      add_to_gradient(b, d_own, narrow.narrow(1, column, a.shape[0]));
      add_to_gradient(a, d_narrow, x, scale);
      platform.kernels.library_product(d_narrow, a.values, dx, 1, scale);
      column += round_up(a.shape[0], kRowMultiple);
    }
    return dx;
  }

  Tensor through_activation(const Tensor& d_inner) const {
    Tensor d_sums = platform.empty(preactivations.sizes(), at::kBFloat16);
    platform.kernels.activate_backward(
        {*layer.activation, d_inner.size(0), static_cast<int>(d_inner.size(1)),
         platform.data<uint16_t>(preactivations), platform.data<uint16_t>(d_inner),
         platform.data<uint16_t>(d_sums)},
        platform.stream());
    return d_sums;
  }

  Tensor times(const Tensor& d_outputs, const Weight& weight) const {
    // cuBLAS may split a sum, and adds its parts in the result's type. A vocabulary is too long for
    // that.
    constexpr int64_t kMostBf16Terms = 1 << 15;
    const at::ScalarType type = weight.shape[0] > kMostBf16Terms ? at::kFloat : at::kBFloat16;
    Tensor d_inputs = platform.empty({d_outputs.size(0), weight.shape[1]}, type);
    platform.kernels.library_product(d_outputs, weight.values, d_inputs, 0, 1);
    return d_inputs;
  }

  void add_to_gradient(const Weight& weight, const Tensor& d_outputs, const Tensor& inputs,
                       float scale = 1) const {
    if (!weight.gradient.defined() || inputs.size(0) == 0) return;
    platform.kernels.library_product(d_outputs.t(), inputs, weight.gradient, 1, scale);
  }

  const Platform& platform;
  Linear layer;
  Tensor x;
  Tensor preactivations;
  Tensor narrow;
};

}  // namespace

void CudaBackend::pack(const Tensor& master, Precision precision, Weight& weight) const {
  const int64_t columns = master.size(-1);
  const bool is_padded = precision == Precision::kBfloat16 && columns % kRowMultiple != 0;
  if (is_padded && weight.shape != master.sizes()) {
    std::vector<int64_t> sizes = master.sizes().vec();
    sizes.back() = round_up(columns, kRowMultiple);
    weight.values = at::zeros(sizes, master.options().dtype(at::kBFloat16)).narrow(-1, 0, columns);
  }
  Backend::pack(master, precision, weight);
}

Tensor CudaBackend::embed(const Tensor& ids, const Weight& table) const {
  if (!platform_.takes(Path::kEmbedding)) return Backend::embed(ids, table);
  return record(rows_of(table, ids), {}, [ids, total = table.gradient](const Tensor& dy) {
    // This sorts the ids, where index_add_ would use atomics.
    if (total.defined()) total.index_put_({ids}, dy, /*accumulate=*/true);
    return Gradients{};
  });
}

bool CudaBackend::takes_product(const Linear& layer) const {
  return platform_.takes(
      is_quantised(layer.weight.format) ? Path::kEightBitProducts : Path::kProducts,
      Products::take(layer));
}

Tensor CudaBackend::linear(const Tensor& x, const Weight& weight, const Weight* bias,
                           const Tensor& residual) const {
  const Linear layer{weight, bias != nullptr ? *bias : Weight{}};
  if (weight.format != WeightFormat::kFloat32) {
    return takes_product(layer) ? fused_product(x, layer, residual, at::kFloat)
                                : Backend::linear(x, weight, bias, residual);
  }
  if (!platform_.takes(Path::kFp32Products, bias == nullptr && !residual.defined()))
    return Backend::linear(x, weight, bias, residual);
  const Tensor inputs = plain_bf16(x);
  Tensor y = platform_.empty({x.size(0), weight.shape[0]});
  platform_.kernels.multiply_fp32(
      {static_cast<int>(y.size(0)), static_cast<int>(y.size(1)), static_cast<int>(x.size(1)),
       platform_.data<uint16_t>(inputs), platform_.data(weight.values), platform_.data(y)},
      platform_.stream());
  return record(std::move(y), {x}, [inputs, weight](const Tensor& dy) {
    if (weight.gradient.defined()) weight.gradient.addmm_(dy.t(), inputs.to(at::kFloat));
    return Gradients{dy.mm(weight.values)};
  });
}

Tensor CudaBackend::project(const Tensor& x, const Linear& layer, const Tensor& residual,
                            at::ScalarType type) const {
  const bool fuses = layer.weight.format != WeightFormat::kFloat32 && takes_product(layer);
  return fuses ? fused_product(x, layer, residual, type)
               : Backend::project(x, layer, residual, type);
}

Tensor CudaBackend::fused_product(const Tensor& x, const Linear& layer, const Tensor& residual,
                                  at::ScalarType type) const {
  TORCH_INTERNAL_ASSERT(x.size(1) == layer.weight.shape[1]);
  const Tensor inputs = plain_bf16(x);
  Tensor y = platform_.empty({x.size(0), Products(platform_, 0).outputs_of(layer)}, type);
  const int64_t done = residual.defined() ? 0 : library_.project(inputs, layer, y);
  const auto [rest, preactivations, narrow] =
      Products(platform_, x.size(0) - done)
          .project({inputs.slice(0, done)}, layer, plain(residual), y.slice(0, done));
  if (!c10::GradMode::is_enabled()) return y;
  std::vector sources{x};
  if (residual.defined()) sources.push_back(residual);
  return record(std::move(y), sources,
                [gradient = LinearGradient{platform_, layer, inputs, preactivations, narrow},
                 count = sources.size()](const Tensor& dy) {
                  Gradients gradients{gradient(dy)};
                  gradients.resize(count, dy);  // The residual's, if there is one.
                  return gradients;
                });
}

Tensor CudaBackend::differentiate_head(const Tensor& x, const Weight& head, const Tensor& targets,
                                       const SamplingFilter& filter, const Tensor& gradient) const {
  if (!takes_product({head}) || !platform_.takes(Path::kHead, supports_vocabulary(head.shape[0])))
    return Backend::differentiate_head(x, head, targets, filter, gradient);
  const c10::NoGradGuard no_gradients;
  const Tensor d_logits = platform_.empty({x.size(0), head.shape[0]}, at::kBFloat16);
  differentiate_score(linear(x, head, nullptr, {}), targets, filter, gradient, d_logits);
  return LinearGradient{platform_, {head}, plain_bf16(x), {}, {}}(d_logits);
}

}  // namespace samestep::cuda
