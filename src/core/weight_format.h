#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/precision.h"

namespace samestep {

// How a product's weight is stored, which also says how its input is rounded. The 8-bit formats
// hold E4M3 codes: a real value is its code times its block's scale.
enum class WeightFormat : uint8_t {
  kFloat32,
  kBfloat16,
  kBlockFp8,  // An FP32 scale for 128 x 128 weights, or for 128 channels of one token.
  kMxFp8,     // A power of two, as an E8M0 byte, for 32 inputs of one output or one token.
};

inline constexpr std::array kWeightFormats{WeightFormat::kFloat32, WeightFormat::kBfloat16,
                                           WeightFormat::kBlockFp8, WeightFormat::kMxFp8};

// As `samestep tune --dtype` spells it.
constexpr const char* name_of(WeightFormat format) {
  return std::array{"float32", "bfloat16", "fp8_w8a8", "mxfp8"}.at(static_cast<size_t>(format));
}

constexpr float kLargestE4m3 = 448;
// Block FP8 scales a block as if its largest magnitude were at least this.
constexpr float kLeastBlockPeak = 1e-10F;

constexpr bool is_quantised(WeightFormat format) {
  return format == WeightFormat::kBlockFp8 || format == WeightFormat::kMxFp8;
}

// The outputs and inputs that share a scale.
struct ScaleBlock {
  int64_t outputs;
  int64_t inputs;
};

constexpr ScaleBlock scale_block(WeightFormat format) {
  return format == WeightFormat::kMxFp8 ? ScaleBlock{1, 32} : ScaleBlock{128, 128};
}

constexpr WeightFormat format_of(Precision precision) {
  return precision == Precision::kBfloat16 ? WeightFormat::kBfloat16 : WeightFormat::kFloat32;
}

// The precision of the activations around a product whose weight has this format.
constexpr Precision precision_of(WeightFormat format) {
  return format == WeightFormat::kFloat32 ? Precision::kFloat32 : Precision::kBfloat16;
}

}  // namespace samestep
