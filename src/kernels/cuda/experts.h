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

// A row of weights must be a multiple of 16 bytes long. x, y, the residual, the weights' values and
// the scratch must be aligned to 16 bytes. Null pointers count as aligned.
bool supports(const ExpertArguments& arguments);
// The scratch size depends on the shapes and the format, not on the tiles.
int64_t scratch_bytes(const ExpertArguments& arguments);
// The tiles must come from fit_tiles or candidate_tiles.
void experts(const ExpertArguments& arguments, const ExpertTiles& tiles, Stream stream);

// The nearest tiles that are compiled, and that need no more shared memory than a block may have
// on the card (cudaDeviceProp::sharedMemPerBlockOptin).
ExpertTiles fit_tiles(const ExpertTiles& wanted, WeightFormat format, int64_t shared_bytes);
// The tiles to use without a tuned config. Pass them through fit_tiles.
ExpertTiles default_tiles(const ExpertShape& shape, WeightFormat format, int64_t tokens);
// The tiles that the tuner should time. All of them fit already.
std::vector<ExpertTiles> candidate_tiles(WeightFormat format, int64_t shared_bytes);

}  // namespace samestep::cuda
