#pragma once

#include "kernels/cpu/kernels.h"

namespace samestep::cpu::SAMESTEP_ISA {

void attention_backward(const AttentionGradient& data, const AttentionShape& shape,
                        const AttentionLayout& layout);

}  // namespace samestep::cpu::SAMESTEP_ISA
