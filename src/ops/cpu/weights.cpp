#include <ATen/ops/arange.h>

#include "ops/autograd.h"
#include "ops/buffers.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/tensors.h"

// On the CPU each matrix of a stack is one row of Weight::values, packed in panels.
namespace samestep::cpu {
namespace {

Tensor as_stack(const Tensor& matrices) {
  return matrices.view({-1, matrices.size(-2), matrices.size(-1)});
}

void* matrix_of(const Tensor& stack, int64_t index) {
  if (!stack.defined()) return nullptr;
  return static_cast<std::byte*>(stack.data_ptr()) + index * stack.stride(0) * stack.element_size();
}

CodeMatrix codes_of(const Quantised& stack, int64_t index) {
  return {static_cast<uint8_t*>(matrix_of(as_stack(stack.codes), index)),
          matrix_of(as_stack(stack.scales), index), stack.codes.size(-2), stack.codes.size(-1),
          stack.format};
}

void reserve_panels(const Kernels& kernels, const Tensor& like, at::ScalarType type, Tensor& room) {
  const int64_t outputs = round_up(like.size(-2), kernels.matmul.panel_width);
  const bool is_narrow = type == at::kBFloat16 || type == at::kFloat8_e4m3fn;
  const int64_t inputs = round_up(like.size(-1), is_narrow ? kernels.matmul.inputs_per_step : 1);
  const std::vector<int64_t> shape{as_stack(like).size(0), outputs * inputs};
  if (room.defined() && room.sizes() == shape && room.scalar_type() == type) return;
  room = lasting_tensor(shape, type);
}

void reserve(const Kernels& kernels, const Tensor& like, WeightFormat format, Weight& weight) {
  weight.shape = like.sizes().vec();
  weight.format = format;
  reserve_panels(kernels, like, stored_type(format), weight.values);
}

void gather(const Kernels& kernels, const PackedMatrix& weight, const Tensor& ids, float* out) {
  const auto kernel =
      is_quantised(weight.format) ? kernels.quantised.gather : kernels.matmul.gather;
  kernel(weight, ids_of(ids), out);
}

}  // namespace

PackedMatrix packed(const Weight& weight, int64_t index) {
  return {matrix_of(weight.values, index), weight.shape.end()[-2], weight.shape.back(),
          weight.format, matrix_of(weight.scales, index)};
}

PackedMatrix trainable(const Weight& weight) {
  TORCH_CHECK(!is_quantised(weight.format), "8-bit weights have no backward pass.");
  return packed(weight);
}

void CpuBackend::pack(const Tensor& master, Precision precision, Weight& weight) const {
  reserve(kernels_, master, format_of(precision), weight);
  const int64_t size = master.size(-2) * master.size(-1);
  for (int64_t i = 0; i < weight.values.size(0); ++i) {
    kernels_.matmul.pack(data(master) + i * size, packed(weight, i));
  }
}

void CpuBackend::pack(const Quantised& matrix, Weight& weight) const {
  reserve(kernels_, matrix.codes, matrix.format, weight);
  reserve_panels(kernels_, matrix.scales, matrix.scales.scalar_type(), weight.scales);
  for (int64_t i = 0; i < weight.values.size(0); ++i) {
    kernels_.quantised.pack(codes_of(matrix, i), packed(weight, i));
  }
}

Quantised CpuBackend::quantise(const Tensor& master, WeightFormat format) const {
  Quantised result = Quantised::empty(master.sizes(), format);
  const Tensor stack = as_stack(master);
  for (int64_t i = 0; i < stack.size(0); ++i) {
    kernels_.quantised.quantise(data(stack[i]), codes_of(result, i));
  }
  return result;
}

Tensor CpuBackend::unpack(const Weight& weight) const {
  Tensor values = recycled_tensor(weight.shape);
  const Tensor ids = at::arange(values.size(-2), at::kLong);
  for (int64_t i = 0; i < weight.values.size(0); ++i) {
    float* matrix = data(as_stack(values)[i]);
    is_quantised(weight.format) ? gather(kernels_, packed(weight, i), ids, matrix)
                                : kernels_.matmul.unpack(packed(weight, i), matrix);
  }
  return values;
}

Tensor CpuBackend::embed(const Tensor& ids, const Weight& table) const {
  Tensor rows = recycled_tensor({ids.numel(), table.shape[1]});
  gather(kernels_, packed(table), ids, data(rows));
  return record(std::move(rows), {}, [=](const Tensor& dy) {
    if (table.gradient.defined()) table.gradient.index_add_(0, ids, dy);
    return Gradients{};
  });
}

}  // namespace samestep::cpu
