#pragma once

#include <cstdint>

#include "kernels/attention_layout.h"
#include "kernels/cuda/stream.h"

// RMS norms and RoPE, of any shape. A uint16_t is a BF16 value. No output may overlap an input.
namespace samestep::cuda {

// Normalises each of a row's equal groups of columns by itself.
struct RmsNorm {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t groups = 1;
  float eps = 0;
  const float* x = nullptr;       // [rows, width]
  const float* weight = nullptr;  // [width]
};

void rms_norm(const RmsNorm& args, uint16_t* y, Stream stream);

// Normalises, then rotates, each query and key head of a fused projection. Values pass through.
struct HeadNormRope {
  AttentionShape shape;
  int64_t rows = 0;
  float eps = 0;
  const uint16_t* qkv = nullptr;        // [rows, shape.width()]
  const float* query_weight = nullptr;  // [head_dim]. Both are null for no norm.
  const float* key_weight = nullptr;
  const float* rope_table = nullptr;  // As Backend::rope's. Null for no RoPE.
  int64_t unrotated = 0;  // The values at the end of a head that the table has no angle for.
  // If there is a KV store, keys and values go there instead of to the result.
  uint16_t* store = nullptr;
  const int64_t* slots = nullptr;  // Of each row. A negative one is not written.
};

void head_norm_rope(const HeadNormRope& args, uint16_t* y, Stream stream);

// As Backend::rope_table.
struct RopeTable {
  int64_t rows = 0;
  int64_t pairs = 0;
  const int64_t* positions = nullptr;  // [rows]
  const float* frequencies = nullptr;  // [pairs]
  float* table = nullptr;              // [rows, 2 * pairs]
};

void rope_table(const RopeTable& args, Stream stream);

// The backward passes overwrite `dx`, and add to each weight's gradient unless it is null. Scratch
// is counted in floats.
int64_t backward_scratch(const RmsNorm& args);
// It adds `d_residual` to `dx`, unless that is null.
void rms_norm_backward(const RmsNorm& args, const uint16_t* dy, const float* d_residual, float* dx,
                       float* d_weight, float* scratch, Stream stream);

int64_t backward_scratch(const HeadNormRope& args);
void head_norm_rope_backward(const HeadNormRope& args, const uint16_t* dy, uint16_t* dx,
                             float* d_query_weight, float* d_key_weight, float* scratch,
                             Stream stream);

}  // namespace samestep::cuda
