#include "parallel/checksum.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <bit>

#include "core/types.h"

namespace samestep {
namespace {

constexpr uint64_t kRowMixer = 0x9e3779b97f4a7c15;
constexpr int64_t kLow32 = 0xffffffff;
constexpr int64_t kValuesAtOnce = 1 << 24;  // On a device, where each takes 8 bytes.

// Factors are odd, so no change to a single value can vanish.
template <bool kToBfloat16>
uint32_t row_checksum(const float* values, uint32_t first_column, uint32_t count) {
  uint32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (uint32_t i = 0; i < count; ++i) {
    auto bits = std::bit_cast<uint32_t>(values[i]);
    if constexpr (kToBfloat16) bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    sum += (bits + 1) * (2 * (first_column + i) + 1);
  }
  return sum;
}

// The same sum in ATen, for a stack of boxes. Products wrap around, which keeps their low bits.
at::Tensor checksum_on_device(const at::Tensor& values, const Box& box, int64_t row_step,
                              at::ScalarType type) {
  const at::TensorOptions integers = values.options().dtype(at::kLong);
  const at::Tensor bits = type == at::kBFloat16
                              ? values.to(type).view(at::kShort).to(at::kLong) & 0xffff
                              : values.view(at::kInt).to(at::kLong);
  const at::Tensor columns =
      at::arange(2 * box.columns.begin + 1, 2 * box.columns.end() + 1, 2, integers);
  const at::Tensor rows = at::arange(box.rows.begin + 1, box.rows.end() + 1, integers)
                              .add(at::arange(values.size(0), integers).unsqueeze(1), row_step);
  const at::Tensor factors = (rows * static_cast<int64_t>(kRowMixer)).bitwise_right_shift(32) | 1;
  return (bits.add_(1).mul_(columns).sum(2) * factors).sum() & kLow32;
}

}  // namespace

void Checksums::add(size_t index, const at::Tensor& values, const Box& box, at::ScalarType type) {
  if (values.is_cpu()) {
    sums_[index] += checksum_of(values, box, type);
    return;
  }
  const int64_t step = std::max<int64_t>(kValuesAtOnce / std::max<int64_t>(box.columns.size, 1), 1);
  for (int64_t row = 0; row < box.rows.size; row += step) {
    const at::Tensor part = values.slice(0, row, row + step);
    pending_.push_back(checksum_on_device(
        part.unsqueeze(0), {{box.rows.begin + row, part.size(0)}, box.columns}, 0, type));
    pending_indices_.push_back(index);
  }
}

void Checksums::add_stack(size_t index, const at::Tensor& values, const Box& first,
                          int64_t row_step, at::ScalarType type) {
  const int64_t step =
      values.is_cpu() ? 1 : ceil_div(kValuesAtOnce, std::max<int64_t>(first.values(), 1));
  for (int64_t i = 0; i < values.size(0); i += step) {
    const Box box{first.rows.shifted(i * row_step), first.columns};
    if (step == 1) {
      add(index, values[i], box, type);
    } else {
      pending_.push_back(checksum_on_device(values.slice(0, i, i + step), box, row_step, type));
      pending_indices_.push_back(index);
    }
  }
}

std::vector<int64_t> Checksums::read() && {
  if (pending_.empty()) return std::move(sums_);
  const at::Tensor parts = at::stack(pending_).cpu();
  for (size_t i = 0; i < pending_.size(); ++i)
    sums_[pending_indices_[i]] += parts.data_ptr<int64_t>()[i];
  return std::move(sums_);
}

uint32_t checksum_of(const at::Tensor& values, const Box& box, at::ScalarType type) {
  const auto of_row = type == at::kBFloat16 ? row_checksum<true> : row_checksum<false>;
  const float* data = values.data_ptr<float>();
  uint32_t sum = 0;
  for (int64_t row = 0; row < box.rows.size; ++row) {
    const auto factor = static_cast<uint32_t>((box.rows.begin + row + 1) * kRowMixer >> 32) | 1;
    sum += factor * of_row(data + row * values.stride(0), box.columns.begin, box.columns.size);
  }
  return sum;
}

}  // namespace samestep
