#pragma once

#include <cstdint>
#include <optional>

#include "core/weight_format.h"
#include "kernels/arguments.h"
#include "kernels/cuda/buckets.h"
#include "kernels/cuda/stream.h"

// The one forward product, of dense layers and of experts, in training, prefill and decode. The
// inner dimension is never split, so a row's bits depend on neither its batch nor the tiles.
namespace samestep::cuda {

// Row-major values, aligned to 16 bytes. A stack's matrices lie one below another.
struct Factor {
  const void* values = nullptr;
  const void* scales = nullptr;  // With 8 bits, as in Quantised.
  int stride = 0;                // In values, and a multiple of 16 bytes.
  bool is_by_token = false;  // Experts' inputs may have a row for each token, and not be sorted.
};

// A block of a matrix that is otherwise zero. Each expert has `rows` rows of the BF16 values.
struct Band {
  const uint16_t* values = nullptr;
  int first_row = 0;
  int rows = 0;
  int first_column = 0;  // This and the next are multiples of 8.
  int columns = 0;
  float scale = 1;  // Of the results of these rows.
};

// Enough for an adapter on each of the queries, keys and values.
constexpr int kMostBands = 3;

// LoRA's products. Either the bands are the adapters' `a`, one below another, and there is no other
// term, or they are the `b`, on a diagonal, and the inputs are the narrow results of the first.
struct AdapterTerm {
  Factor inputs = {};
  int depth = 0;
  Band bands[kMostBands] = {};
};

// activation(inputs weights^T + adapter + bias) + residual.
struct Product {
  WeightFormat format = WeightFormat::kBfloat16;
  int rows = 0;
  int outputs = 0;  // With a GLU the weights have twice as many rows, gates first.
  int depth = 0;    // From here to the end of its 16 bytes, a row of either factor holds zeros.
  Factor inputs = {};
  Factor weights = {};
  AdapterTerm adapter = {};
  const float* bias = nullptr;  // For each row of the weights.
  std::optional<Activation> activation = {};
  const float* residual = nullptr;
  void* results = nullptr;             // [rows, outputs]
  bool is_fp32 = false;                // Or BF16.
  uint16_t* preactivations = nullptr;  // If not null, the sums before the activation, in BF16.
  Buckets buckets = {};                // Of experts, cut for these tiles. Results are sorted.
};

// The only tiles that are compiled without warpgroup MMAs for a card that has them, in case those
// fail their check. The gradients' buckets are cut for these too.
constexpr int kSquareTile = 128;

// The tiles must come from fit_tiles.
void multiply(const Product& product, const ExpertTiles& tiles, bool may_use_warpgroups,
              Stream stream);

// x w^T for an FP32 weight, such as a router's. It is as independent of the batch.
struct Fp32Product {
  int rows = 0;
  int outputs = 0;
  int depth = 0;
  const uint16_t* x = nullptr;  // BF16
  const float* weights = nullptr;
  float* results = nullptr;
};

void multiply_fp32(const Fp32Product& product, Stream stream);

}  // namespace samestep::cuda
