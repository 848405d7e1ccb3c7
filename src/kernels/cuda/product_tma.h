#pragma once

#include <cstdint>

#include "kernels/cuda/product.h"
#include "kernels/cuda/product_tiles.h"

// A dense layer's BF16 product on sm_90. It gives the bits of product.h's general kernel.
namespace samestep::cuda {

inline bool suits_tma(const Product& product) {
  return product.format == WeightFormat::kBfloat16 && product.buckets.tiles == nullptr &&
         product.outputs % 8 == 0 && reinterpret_cast<uintptr_t>(product.bias) % 8 == 0;
}

// The shape must be one of kTmaShapes.
void multiply_with_tma(const Product& product, TileShape shape, int64_t processors, Stream stream);

}  // namespace samestep::cuda
