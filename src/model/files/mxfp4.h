#pragma once

#include <string>

#include "model/files/safetensors.h"
#include "ops/weight.h"

// MXFP4 stores a stack of matrices as two tensors of bytes: E2M1 codes, two in a byte, and an E8M0
// scale for each block of a row. BF16 holds every such value exactly.
namespace samestep::mxfp4 {

constexpr int64_t kBlock = 32;
constexpr const char* kCodes = "_blocks";   // [matrices, rows, blocks, kBlock / 2]
constexpr const char* kScales = "_scales";  // [matrices, rows, blocks]

// One matrix, as [rows, columns] in FP32. `name` is the stack's, without either suffix.
Tensor read_matrix(const TensorFiles& files, const std::string& name, int64_t index);

}  // namespace samestep::mxfp4
