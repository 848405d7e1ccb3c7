#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/precision.h"
#include "kernels/arguments.h"
#include "kernels/attention_layout.h"
#include "kernels/expert_buckets.h"

// The CPU kernels, as one table of functions for each instruction set. Matrices are row-major FP32.
// Every forward kernel gives a row the same bits whatever rows stand beside it, on any number of
// threads. Backward kernels are repeatable.
namespace samestep::cpu {

// A weight [outputs, inputs], stored as [outputs / panel_width][inputs][panel_width].
struct PackedMatrix {
  void* data;
  int64_t outputs;
  int64_t inputs;
  Precision precision;
};

struct MatmulKernels {
  int64_t panel_width;
  void (*pack)(const float* weight, const PackedMatrix& into);
  void (*gather)(const PackedMatrix& weight, std::span<const int64_t> ids, float* out);
  // y = x w^T + bias + residual. The last two may be null.
  void (*forward)(const float* x, int64_t rows, const PackedMatrix& weight, const float* bias,
                  const float* residual, float* y);
  void (*input_gradient)(const float* dy, int64_t rows, const PackedMatrix& weight, float* dx);
  void (*add_weight_gradient)(const float* dy, const float* x, int64_t rows,
                              const PackedMatrix& weight, float* dw);
};

// One layer's keys and values, in a layout that only these kernels know.
struct KvTiles {
  void* data;
  Precision precision;
};

struct AttentionGradient {
  const float* qkv;
  const float* out;
  const float* log_sums;
  const float* d_out;
  float* d_kv_by_head;  // Workspace of [rows, heads, 2, head_dim].
  float* d_qkv;
  Precision precision;
};

struct AttentionKernels {
  int64_t (*values_per_tile)(const AttentionShape& shape);
  // Stores each row's key and value, then attends. log_sums is [rows, heads].
  void (*forward)(const float* qkv, const AttentionShape& shape, const AttentionLayout& layout,
                  const KvTiles& store, float* out, float* log_sums);
  // For batches that hold their whole context.
  void (*backward)(const AttentionGradient& data, const AttentionShape& shape,
                   const AttentionLayout& layout);
};

// `count` vectors of `width` values at the start of each row: whole rows, or attention heads.
struct NormShape {
  int64_t rows;
  int64_t row_stride;
  int64_t count;
  int64_t width;
  float eps;
};

// The norm's weight gradient comes back as one partial sum for each run of this many rows.
constexpr int64_t kNormPartialRows = 32;

struct RowKernels {
  void (*rms_norm)(const float* x, const float* weight, const NormShape& shape, float* y);
  void (*rms_norm_backward)(const float* x, const float* weight, const float* dy,
                            const NormShape& shape, float* dx, float* dw_partials);
  // A row of `turns` holds cosines, then sines. A direction of -1 gives the gradient.
  void (*rope)(const float* qkv, const float* turns, int64_t rows, const AttentionShape& shape,
               float direction, float* out);
  void (*swiglu)(const float* gate_up, int64_t rows, int64_t width, float* y);
  void (*swiglu_backward)(const float* gate_up, const float* dy, int64_t rows, int64_t width,
                          float* d_gate_up);
};

struct Logits {
  float* data;
  int64_t rows;
  int64_t vocab;
};

struct HeadKernels {
  // logprobs is [rows, 2]: under the whole filter, then under its temperature alone.
  void (*score)(const Logits& logits, const SamplingFilter& filter, const int64_t* targets,
                float* logprobs);
  // Overwrites the logits with their gradient.
  void (*score_backward)(const Logits& logits, const SamplingFilter& filter, const int64_t* targets,
                         const float* d_logprobs);
  void (*sample)(const Logits& logits, std::span<const Draw> draws, DrawnToken* out);
};

// One pass through a layer of experts. Its last four buffers have a row for each choice, in the
// buckets' order. Forward fills them, and backward reads them.
struct ExpertLayer {
  const ExpertBuckets& buckets;
  const float* x;
  const float* weights;  // One for each choice.
  PackedMatrix gate_up;  // The first of a stack: each expert's gate, then its up projection.
  PackedMatrix down;     // Likewise.
  float* gates;
  float* ups;
  float* activations;
  float* outputs;
};

// The gradients of an ExpertLayer's parts.
struct ExpertGradient {
  const float* y;
  float* x;
  float* weights;
  float* gate_up;  // Added to, or null if frozen.
  float* down;     // Likewise.
  float* gates;    // This and the rest are workspace.
  float* ups;
  float* rows;  // The size of `outputs`.
};

struct ExpertKernels {
  // ids and weights are [rows, top_k], ascending by id.
  void (*route)(const Logits& logits, const Routing& routing, int64_t* ids, float* weights);
  void (*forward)(const ExpertLayer& layer, const float* residual, float* y);
  void (*backward)(const ExpertLayer& layer, const ExpertGradient& gradient);
};

struct OptimizerKernels {
  double (*sum_of_squares)(const float* values, int64_t size);
  // Leaves the gradient zeroed.
  void (*adamw)(const AdamWStep& step, int64_t size, float* master, float* gradient, float* mean,
                float* mean_square);
};

struct Kernels {
  std::string_view name;
  const MatmulKernels& matmul;
  const AttentionKernels& attention;
  const RowKernels& rows;
  const HeadKernels& head;
  const ExpertKernels& experts;
  const OptimizerKernels& optimizer;
};

// Those that this build has and this CPU runs, fastest first.
std::vector<Kernels> runnable_kernels();

}  // namespace samestep::cpu
