#pragma once

#include <cstdint>

#include "core/weight_format.h"
#include "kernels/cuda/stream.h"

// Converts 8-bit operands to BF16, for the products that LibTorch computes.
namespace samestep::cuda {

// As Quantised, with a stack's matrices one below another.
struct CodeRows {
  WeightFormat format = WeightFormat::kBlockFp8;
  int64_t rows = 0;
  int64_t width = 0;
  uint8_t* codes = nullptr;
  void* scales = nullptr;
};

// The width must be a multiple of 8, and the codes aligned to as many bytes.
bool supports(const CodeRows& matrix);

// Quantises `x` into the matrix, with separate scales for each row. Align `x` to 16 bytes.
void quantise_rows(const float* x, const CodeRows& matrix, Stream stream);
// Into BF16 [rows, width], aligned to 16 bytes.
void widen(const CodeRows& matrix, uint16_t* values, Stream stream);

}  // namespace samestep::cuda
