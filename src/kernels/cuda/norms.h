#pragma once

#include <cstdint>

#include "kernels/attention_layout.h"
#include "kernels/cuda/stream.h"

// RMS norms and RoPE, of any shape. No output may overlap an input.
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

void rms_norm(const RmsNorm& args, float* y, Stream stream);

// Normalises, then rotates, each query and key head of a fused projection. Values pass through.
struct HeadNormRope {
  AttentionShape shape;
  int64_t rows = 0;
  float eps = 0;
  const float* qkv = nullptr;           // [rows, shape.width()]
  const float* query_weight = nullptr;  // [head_dim]. Both are null for no norm.
  const float* key_weight = nullptr;
  const float* rope_table = nullptr;  // [rows, head_dim], as Backend::rope's. Null for no RoPE.
};

void head_norm_rope(const HeadNormRope& args, float* y, Stream stream);

// The backward passes overwrite `dx`, and add to each weight's gradient unless it is null. Scratch
// is counted in floats.
int64_t backward_scratch(const RmsNorm& args);
void rms_norm_backward(const RmsNorm& args, const float* dy, float* dx, float* d_weight,
                       float* scratch, Stream stream);

int64_t backward_scratch(const HeadNormRope& args);
void head_norm_rope_backward(const HeadNormRope& args, const float* dy, float* dx,
                             float* d_query_weight, float* d_key_weight, float* scratch,
                             Stream stream);

}  // namespace samestep::cuda
