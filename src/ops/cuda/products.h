#pragma once

#include "ops/cuda/paths.h"
#include "ops/cuda/platform.h"

namespace samestep::cuda {

// Products with a weight: BF16 operands, summed in FP32. 8-bit operands are widened to BF16.
class Products {
 public:
  Products(const Platform& platform, EnabledPaths paths) : platform_(platform), paths_(paths) {}

  const Operators& operators() const { return platform_.operators; }

  Tensor as_bf16(const Weight& weight) const;
  // Rounded first as a product with a weight of this format rounds it.
  Tensor as_bf16(const Tensor& x, WeightFormat format) const;

 private:
  CodeRows as_rows(const Quantised& matrix) const;
  bool kernels_take(const Quantised& matrix) const;
  Tensor widened(const Quantised& matrix) const;

  const Platform& platform_;
  EnabledPaths paths_;
};

}  // namespace samestep::cuda
