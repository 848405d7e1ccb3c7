#pragma once

#include "ops/cpu/tensors.h"

// The CPU backend's weights: each matrix of a stack is one row of `values`, packed in panels.
namespace samestep::cpu {

PackedMatrix packed(const Weight& weight, int64_t index = 0);
// The same, for a kernel that cannot read the 8-bit formats.
PackedMatrix trainable(const Weight& weight);

void pack(const Kernels& kernels, const Tensor& master, Precision precision, Weight& weight);
void pack(const Kernels& kernels, const Quantised& matrix, Weight& weight);
Quantised quantise(const Kernels& kernels, const Tensor& master, WeightFormat format);

void gather(const Kernels& kernels, const PackedMatrix& weight, const Tensor& ids, float* out);
Tensor unpack(const Kernels& kernels, const Weight& weight);

}  // namespace samestep::cpu
