#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "core/weight_format.h"
#include "kernels/arguments.h"
#include "kernels/attention_layout.h"
#include "kernels/expert_buckets.h"
#include "kernels/recurrent_layout.h"

// The CPU kernels, as one table of functions for each instruction set. Matrices are row-major FP32.
// Forward kernels are batch-invariant: a row's bits depend on neither the other rows nor the number
// of threads. Backward kernels are deterministic.
namespace samestep::cpu {

// A weight [outputs, inputs], stored as [outputs / panel_width][inputs][panel_width].
struct PackedMatrix {
  void* data;
  int64_t outputs;
  int64_t inputs;
  WeightFormat format;
  void* scales = nullptr;  // Of 8-bit formats: [outputs / panel_width][blocks][panel_width].
};

// An 8-bit weight, row by row. Each row has a scale for each block of its inputs: a float, or an
// E8M0 byte in MXFP8.
struct CodeMatrix {
  uint8_t* codes;
  void* scales;
  int64_t outputs;
  int64_t inputs;
  WeightFormat format;
};

struct QuantisedKernels {
  void (*quantise)(const float* weight, const CodeMatrix& into);
  void (*pack)(const CodeMatrix& weight, const PackedMatrix& into);
  void (*gather)(const PackedMatrix& weight, std::span<const int64_t> ids, float* out);
};

// A column for each of a weight's outputs, in a matrix that may be wider.
struct OutputColumns {
  float* data;
  int64_t stride;
};

// Of these, only `forward` takes 8-bit weights.
struct MatmulKernels {
  int64_t panel_width;
  // How many inputs one instruction takes. If several, all products but those with an FP32 weight
  // multiply BF16 values, gradients too, and a weight has zeros up to a multiple of this.
  int64_t inputs_per_step;
  void (*pack)(const float* weight, const PackedMatrix& into);
  void (*unpack)(const PackedMatrix& weight, float* out);
  // Unpacks a few rows at a time, and packs them again after change(first, count, rows), while they
  // are still in cache. Several threads call it.
  void (*rewrite)(const PackedMatrix& weight,
                  const std::function<void(int64_t, int64_t, float*)>& change);
  void (*gather)(const PackedMatrix& weight, std::span<const int64_t> ids, float* out);
  // y = x w^T + bias + addend. The last two may be null. The addend is laid out as y, and may be y.
  void (*forward)(const float* x, int64_t rows, const PackedMatrix& weight, const float* bias,
                  const float* addend, OutputColumns y);
  // dx = dy w + addend, likewise.
  void (*input_gradient)(OutputColumns dy, int64_t rows, const PackedMatrix& weight,
                         const float* addend, float* dx);
  void (*add_weight_gradient)(OutputColumns dy, const float* x, int64_t rows,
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
  // Stores each row's key and value, then attends. log_sums is [rows, heads]. `sinks` may be null.
  void (*forward)(const float* qkv, const AttentionShape& shape, const AttentionLayout& layout,
                  const KvTiles& store, const float* sinks, float* out, float* log_sums);
  // Only for batches without a KV cache.
  void (*backward)(const AttentionGradient& data, const AttentionShape& shape,
                   const AttentionLayout& layout);
  Precision backward_products;  // What they round to, where keys and values are BF16.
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

// A row-major matrix in either precision.
struct Activations {
  const void* data;
  Precision precision;
};

// A row holds the cosines of so many pairs, then their sines.
struct RopeTable {
  const float* data;
  int64_t rows;
  int64_t pairs;
};

// A gate for each value, or one for each row.
struct Gates {
  Gate kind;
  const float* logits;
  bool is_by_row;
};

struct RowKernels {
  void (*rms_norm)(const float* x, const float* weight, const NormShape& shape, float* y);
  void (*rms_norm_backward)(const float* x, const float* weight, const float* dy,
                            const NormShape& shape, float* dx, float* dw_partials);
  // A direction of -1 gives the gradient.
  void (*rope)(const float* qkv, const RopeTable& table, const AttentionShape& shape,
               float direction, float* out);
  // The result has `width` columns.
  void (*activate)(Activation activation, const Activations& x, int64_t rows, int64_t width,
                   float* y);
  void (*activate_backward)(Activation activation, const Activations& x, const float* dy,
                            int64_t rows, int64_t width, float* dx);
  void (*gate)(const float* x, const Gates& gates, int64_t rows, int64_t width, float* y);
};

struct HeadKernels {
  // Writes cap tanh(logits / cap), or if `dy` is not null the logits' gradient.
  void (*soft_cap)(const Logits& logits, float cap, const float* dy, float* out);
  // logprobs is [rows, 2]: under the whole filter, then under its temperature alone.
  void (*score)(const Logits& logits, const SamplingFilter& filter, const int64_t* targets,
                float* logprobs);
  // Overwrites the logits with their gradient.
  void (*score_backward)(const Logits& logits, const SamplingFilter& filter, const int64_t* targets,
                         const float* d_logprobs);
  void (*sample)(const Logits& logits, std::span<const Draw> draws, DrawnToken* out);
};

// The LoRA term of one of the experts' two products. An expert's gate and up share one `a`.
struct PackedAdapter {
  PackedMatrix a;  // The first of a stack, as is `b`.
  PackedMatrix b;
  float scale;
  float* narrow;  // scale * x a^T, with a row for each choice. Null if there is no adapter.

  bool exists() const { return narrow != nullptr; }
};

// One pass through a layer of experts. Its buffers, from `gates` on, have a row for each choice, in
// the buckets' order. Forward fills them, and backward reads them.
struct ExpertLayer {
  const ExpertBuckets& buckets;
  Activation activation;
  const float* x;
  const float* weights;  // One for each choice.
  PackedMatrix up;    // The first of a stack: each expert's gate, if any, then its up projection.
  PackedMatrix down;  // Likewise.
  float* gates;       // Null if there are none.
  float* ups;
  float* activations;
  float* outputs;
  PackedAdapter up_adapter;
  PackedAdapter down_adapter;
  const float* up_bias;  // This and the next are null, or have a value for each row of their stack.
  const float* down_bias;
};

struct AdapterGradient {
  float* a;       // Added to.
  float* b;       // Likewise.
  float* narrow;  // Workspace.
};

// The gradients of an ExpertLayer's parts.
struct ExpertGradient {
  const float* y;
  float* x;
  float* weights;
  float* up;     // Added to, or null if frozen.
  float* down;   // Likewise.
  float* gates;  // This and the rest are workspace.
  float* ups;
  float* rows;  // The size of `outputs`.
  AdapterGradient up_adapter;
  AdapterGradient down_adapter;
  float* up_bias;  // This and the next are added to, unless they are null.
  float* down_bias;
};

// The rows to sum for each token, in the order of a fixed binary tree over the experts' ids.
struct TokenSums {
  const float* rows;
  const int64_t* row_of_choice;  // This and the next two are [tokens, top_k], as in ExpertBuckets.
  const int64_t* expert_of_choice;
  const float* weights;  // May be null.
  int64_t tokens;
  int64_t top_k;
  int64_t experts;
  int64_t width;
};

struct ExpertKernels {
  // ids and weights are [rows, top_k], ascending by id. Experts are chosen for the rows of `ids`
  // that begin with -1, and the other rows are kept. The bias, which may be null, is added to
  // sigmoid scores for the choice alone.
  void (*route)(const Logits& logits, const Routing& routing, const float* bias, int64_t* ids,
                float* weights);
  void (*forward)(const ExpertLayer& layer, const ExpertTiles& tiles, const float* residual,
                  float* y);
  void (*backward)(const ExpertLayer& layer, const ExpertGradient& gradient);
  // The last step of `forward`, by itself. The residual may be null.
  void (*sum)(const TokenSums& sums, const float* residual, float* y);
};

struct Convolution {
  ConvolutionShape shape;
  const RecurrentLayout& layout;
  const float* inputs;
  int64_t input_stride;
  const float* taps;  // [taps, channels]
  const float* bias;  // May be null.
  float* store;       // Null if no tree names a slot.
  float* out;         // [rows, channels]
};

// The gradients of a Convolution's parts. All but the first are overwritten.
struct ConvolutionGradient {
  const float* out;
  float* inputs;
  float* weights;  // [taps + 1, channels]: of the taps, then of the bias.
};

// The backward kernels of recurrent layers are only for batches without a state store.
struct ConvolutionKernels {
  void (*forward)(const Convolution& layer);
  void (*backward)(const Convolution& layer, const ConvolutionGradient& gradient);
};

// One pass through a Mamba-2 layer, after its convolution.
struct MambaLayer {
  const MambaShape& shape;
  const RecurrentLayout& layout;
  const float* projected;
  const float* dt_bias;
  const float* a_log;
  const float* skip;
  float* store;  // Null if no tree names a slot.
  const float* convolved;
  float* scanned;  // [rows, inner], before the gate. Forward fills it, and backward reads it.
};

// The gradients of a MambaLayer's parts. All but the first are overwritten.
struct MambaGradient {
  const float* y;
  float* projected;
  float* heads;  // [trees, 3, heads]: partial sums for dt_bias, a_log and skip.
  float* convolved;
};

struct ScanKernels {
  void (*forward)(const MambaLayer& layer, float* y);
  void (*backward)(const MambaLayer& layer, const MambaGradient& gradient);
};

// One pass through the delta rule, after its convolution.
struct DeltaLayer {
  const DeltaShape& shape;
  const RecurrentLayout& layout;
  const float* gates;
  const float* dt_bias;
  const float* a_log;
  float* store;
  float* convolved;  // Forward normalises its queries and keys in place,
  float* scales;     // by these: [rows, 2 * key_heads].
  float* errors;     // [rows, inner], for backward. May be null.
};

// The gradients of a DeltaLayer's parts. All but the first are overwritten.
struct DeltaGradient {
  const float* y;
  float* convolved;
  float* gates;
  float* a_log;  // A term for each row.
};

struct DeltaKernels {
  void (*forward)(const DeltaLayer& layer, float* y);
  void (*backward)(const DeltaLayer& layer, const DeltaGradient& gradient);
};

struct AdamWArrays {
  int64_t size;
  float* master;  // If it is split: the weight's values, which become the new master's.
  float* gradient;
  float* mean;
  float* mean_square;
  int16_t* distances = nullptr;  // Of a split master, as in AdamWState.
};

struct OptimizerKernels {
  double (*sum_of_squares)(const float* values, int64_t size);
  // Runs on the calling thread. Leaves the gradient zeroed.
  void (*adamw)(const AdamWStep& step, const AdamWArrays& arrays);
};

struct Kernels {
  std::string_view name;
  MatmulKernels matmul;
  QuantisedKernels quantised;
  AttentionKernels attention;
  RowKernels rows;
  HeadKernels head;
  ExpertKernels experts;
  ConvolutionKernels convolution;
  ScanKernels scan;
  DeltaKernels delta;
  OptimizerKernels optimizer;

  // A set that differs from this one in its products alone.
  Kernels with(std::string_view new_name, const MatmulKernels& products,
               const QuantisedKernels& codes, const ExpertKernels& expert_products,
               const AttentionKernels& attention_products) const;
};

// The kernel sets that this build has and this CPU can run, fastest first.
std::vector<Kernels> runnable_kernels();
// Adds a set before those, or after them. Tests add the ones that they emulate, before anything
// runs.
void add_kernels(const Kernels& kernels, bool as_fastest);

}  // namespace samestep::cpu
