#pragma once

#include <cstdint>
#include <vector>

#include "core/weight_format.h"
#include "kernels/arguments.h"
#include "kernels/cuda/stream.h"

namespace samestep::cuda {

// A row-major stack of matrices. The scales are laid out as in Quantised, and null with BF16.
struct ExpertMatrices {
  const void* values = nullptr;
  const void* scales = nullptr;
};

// As Backend::experts.
struct ExpertArguments {
  const float* x = nullptr;         // [tokens, hidden]
  const int64_t* ids = nullptr;     // [tokens, top_k]
  const float* weights = nullptr;   // [tokens, top_k]
  const float* residual = nullptr;  // [tokens, hidden], or null.
  float* y = nullptr;               // [tokens, hidden]
  int64_t tokens = 0;
  ExpertShape shape;  // It counts only the experts that are held.
  int64_t first = 0;  // These two are as in ExpertWeights.
  int64_t shares = 1;
  WeightFormat format = WeightFormat::kBfloat16;
  ExpertMatrices up;
  ExpertMatrices down;
  void* scratch = nullptr;  // Of scratch_bytes(), with any contents.
};

// Rows of weights must be whole multiples of 16 bytes, and x, y, the residual, the weights' values
// and the scratch aligned to as many. Null pointers count as aligned.
bool supports(const ExpertArguments& arguments);
// It depends on the sizes and the format alone, not on the tiles.
int64_t scratch_bytes(const ExpertArguments& arguments);
// The tiles must come from fit_tiles or candidate_tiles.
void experts(const ExpertArguments& arguments, const ExpertTiles& tiles, Stream stream);

// The nearest tiles that are compiled, and that need no more shared memory than a block may have
// on the card (cudaDeviceProp::sharedMemPerBlockOptin).
ExpertTiles fit_tiles(const ExpertTiles& wanted, WeightFormat format, int64_t shared_bytes);
// For use where no config file applies. They still have to be fitted.
ExpertTiles default_tiles(const ExpertShape& shape, WeightFormat format, int64_t tokens);
// All that are worth timing. Fitting leaves each as it is.
std::vector<ExpertTiles> candidate_tiles(WeightFormat format, int64_t shared_bytes);

}  // namespace samestep::cuda
