#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/interval.h"
#include "kernels/arguments.h"
#include "kernels/attention_layout.h"
#include "kernels/recurrent_layout.h"
#include "ops/adamw_state.h"
#include "ops/weight.h"

namespace samestep {

class DecodeBuffers;
struct DecodeLimits;

// Each token's experts, ascending, and their weights. Both are [tokens, top_k]. A row may begin or
// end with ids of -1, which stand for no choice.
struct Routes {
  Tensor ids;
  Tensor weights;
};

// Optional inputs of a router. Either tensor may be undefined.
struct RouterHints {
  Tensor bias = {};      // [experts], added to sigmoid scores for the choice alone.
  Tensor replayed = {};  // Ids to take in place of a choice, except in rows that hold -1.
};

// LoRA: adds scale * b a to some rows of a weight. It is never merged, as a small change would be
// lost in a BF16 weight's rounding. Each expert has its own, and its gate and up share one `a`.
struct AdapterWeights {
  Weight a;  // [rank, inputs], or [experts, rank, inputs]
  Weight b;  // [outputs, rank], or [matrices, outputs, rank]
  float scale = 1;
  int64_t first_output = 0;
};

// A linear layer, and the activation after it.
struct Linear {
  Weight weight;
  Weight bias = {};                           // May be empty.
  std::vector<AdapterWeights> adapters = {};  // In the order of their outputs.
  std::optional<Activation> activation = {};
};

// The two uses of the residual stream in a block.
struct Branch {
  Tensor normalised;
  Tensor residual;
};

// What is done to each query and key head before attention, and in its softmax.
struct HeadSteps {
  Weight query_norm = {};  // Both are empty for no norm.
  Weight key_norm = {};
  float eps = 0;
  Tensor rope_table = {};  // Undefined for no RoPE.
  Weight sinks = {};       // As Backend::attention takes them.
};

struct ExpertWeights {
  Activation activation;
  Weight up;    // [experts, width, hidden], or with a GLU twice as many: each expert's gate first.
  Weight down;  // [experts, hidden, width]
  int64_t first = 0;  // The id of the first expert here. `shares` ranks hold equally many.
  int64_t shares = 1;
  std::optional<AdapterWeights> up_adapter = {};
  std::optional<AdapterWeights> down_adapter = {};
  Weight up_bias = {};  // This and the next are empty, or have a value for each row of their stack.
  Weight down_bias = {};

  Interval held() const { return {first, down.shape[0]}; }
};

// The rows to sum for each token. All three are [tokens, top_k], and the ids are as in Routes.
struct RowTerms {
  Tensor rows;
  Tensor ids;
  Tensor weights = {};  // Undefined: all 1.
};

struct MambaWeights {
  Weight taps;       // [channels, 1, taps]
  Weight conv_bias;  // May be empty.
  Weight dt_bias;    // This and the rest have a value for each head.
  Weight a_log;
  Weight skip;
};

struct DeltaWeights {
  Weight taps;     // [channels, 1, taps]
  Weight dt_bias;  // This and the next have a value for each head.
  Weight a_log;
};

// Whether a product is x w^T, as in a linear layer, or x w.
enum class Summed : uint8_t { kInputs, kOutputs };

// Backend::linear_by_head gives each of several heads a multiple of so many of a weight's rows.
constexpr int64_t kHeadRowMultiple = 32;

// Every op of the model, over activations of [tokens, width]. There may be no token. The residual
// stream and logits are FP32. What lies between may be of activation_type(), and every op takes
// either. All but `sum_rows`, the head's and the optimizer's are differentiable, with
// straight-through gradients wherever they round. 8-bit weights are for the forward pass alone.
//
// This class is also the portable backend: portable/ defines each op in plain ATen, as the oracle
// for the faster backends that override it. ATen's rounding depends on shapes, so here sampler and
// trainer agree closely but not to the bit. A new op is declared here and defined there. It must
// read a packed weight through `linear`, `embed` or `unpack`, as the layout is the backend's own.
class Backend {
 public:
  explicit Backend(Precision precision, at::Device device = at::kCPU)
      : precision_(precision), device_(device) {}
  virtual ~Backend() = default;

  virtual std::string_view name() const { return "portable"; }
  Precision precision() const { return precision_; }
  virtual at::ScalarType activation_type() const { return at::kFloat; }
  // Whether the products of attention's backward pass take their operands in BF16.
  virtual bool rounds_attention_gradients() const { return activation_type() == at::kBFloat16; }
  // The device of every tensor that the ops take or return.
  at::Device device() const { return device_; }

  // The name of the CPU or GPU model, which selects tuned configs.
  virtual std::string device_name() const;
  // Copies a small host tensor to the device without blocking. On the CPU it copies nothing.
  virtual Tensor upload(const Tensor& host) const;
  // Waits for all the work that the device has been given.
  virtual void synchronise() const;
  // The bytes of device memory that are free, and the peak that was allocated. Empty on the CPU.
  virtual std::optional<int64_t> free_device_memory() const;
  virtual std::optional<int64_t> peak_device_memory() const;
  // Frees the blocks that the device's allocator has cached.
  virtual void release_cached_memory() const;

  virtual ExpertTiles default_tiles(const ExpertShape& shape, WeightFormat format,
                                    int64_t tokens) const;
  // Every tile size that the experts' kernel supports. Empty if it supports any.
  virtual std::vector<ExpertTiles> tile_candidates(const ExpertShape& /*shape*/,
                                                   WeightFormat /*format*/) const {
    return {};
  }

  // Store a matrix in the backend's layout, reusing `weight`'s memory. The first also rounds, from
  // FP32 or the activation type.
  virtual void pack(const Tensor& master, Precision precision, Weight& weight) const;
  virtual void pack(const Quantised& matrix, Weight& weight) const;
  virtual Quantised quantise(const Tensor& master, WeightFormat format) const;
  // Rounds or quantises an FP32 master weight, as the format requires, and packs it.
  void pack_as(const Tensor& master, WeightFormat format, Weight& weight) const;
  virtual Tensor unpack(const Weight& weight) const;

  virtual Tensor embed(const Tensor& ids, const Weight& table) const;
  // x w^T + bias + residual, in FP32. The bias may be null and the residual undefined.
  virtual Tensor linear(const Tensor& x, const Weight& weight, const Weight* bias,
                        const Tensor& residual) const;
  // Multiplies each head of x, which is [heads, tokens, width], by its equal share of the weight's
  // rows. The weight may not be in 8 bits.
  virtual Tensor linear_by_head(const Tensor& x, const Weight& weight, Summed summed) const;
  // The layer's result, in FP32 or the activation type. With an activation there is no residual.
  // This and the next two are made of other ops, unless the backend fuses them.
  virtual Tensor project(const Tensor& x, const Linear& layer, const Tensor& residual,
                         at::ScalarType type) const;
  virtual Branch branch(const Tensor& x, const Weight& norm, float eps) const;
  virtual Tensor prepare_heads(const Tensor& qkv, const AttentionShape& shape,
                               const HeadSteps& steps) const;
  // Normalises each of a row's equal groups of columns by itself.
  virtual Tensor rms_norm(const Tensor& x, const Weight& weight, int64_t groups, float eps) const;
  // Normalises each query and key head of a fused projection.
  virtual Tensor head_norm(const Tensor& qkv, const AttentionShape& shape, const Weight& queries,
                           const Weight& keys, float eps) const;
  // For each position, the cosines of its products with the frequencies, then their sines.
  virtual Tensor rope_table(const Tensor& positions, const Tensor& frequencies) const;
  // A table that is narrower than a head rotates only its first values.
  virtual Tensor rope(const Tensor& qkv, const AttentionShape& shape,
                      const Tensor& rope_table) const;
  // With a GLU a row holds its gates, then as many other values.
  virtual Tensor activate(const Tensor& x, Activation activation) const;
  // x times its gates, which have as many columns, or one.
  virtual Tensor gate(const Tensor& x, const Tensor& logits, Gate kind) const;
  // cap tanh(logits / cap), in FP32.
  virtual Tensor soft_cap(const Tensor& logits, float cap) const;

  virtual Routes route(const Tensor& logits, const Routing& routing,
                       const RouterHints& hints) const;
  // The weighted sum of those of each token's experts that are held, plus the residual if it is
  // defined.
  virtual Tensor experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                         const ExpertTiles& tiles, const Tensor& residual) const;
  // Only the weighted sum of `experts`, in the same order, for rows that other ranks computed.
  virtual void sum_rows(const Tensor& rows, const RowTerms& terms, int64_t experts,
                        const Tensor& into) const;

  // Mamba-2's convolution, scan and gate. The store is [slots, shape.slot_values()]. Without one,
  // the batch must hold whole sequences, and only then is the op differentiable. The layout must
  // outlive the backward pass.
  virtual Tensor mamba(const Tensor& projected, const MambaShape& shape,
                       const MambaWeights& weights, const RecurrentLayout& layout,
                       const Tensor& state_store) const;
  // Gated DeltaNet's convolution and recurrence, on the same terms.
  virtual Tensor delta_rule(const Tensor& qkv, const Tensor& gates, const DeltaShape& shape,
                            const DeltaWeights& weights, const RecurrentLayout& layout,
                            const Tensor& state_store) const;

  // Allocates part of the sampler's cache. The host commits memory as it is first written.
  virtual Tensor new_store(at::IntArrayRef shape, at::ScalarType type) const;
  // Give a store's memory back, and take it again with any contents. Either may be repeated.
  virtual void release_store(const Tensor& store) const;
  virtual void reclaim_store(const Tensor& store) const;

  // One layer's KV cache.
  virtual Tensor new_kv_store(const AttentionShape& shape, int64_t tiles) const;
  // Without a store, the batch must hold whole sequences, and only then is the op differentiable.
  // The layout must outlive the backward pass. `sinks` is empty, or has for each head the score of
  // one more key, whose value is zero.
  virtual Tensor attention(const Tensor& qkv, const AttentionShape& shape,
                           const AttentionLayout& layout, const Tensor& kv_store,
                           const Weight& sinks) const;

  // [rows, 2]: each target's logprob under the filter (-inf outside it), then under its
  // temperature alone.
  virtual Tensor score(const Tensor& logits, const Tensor& targets,
                       const SamplingFilter& filter) const;
  // Overwrites the logits with their gradient, given that of their scores.
  virtual void differentiate_score(const Tensor& logits, const Tensor& targets,
                                   const SamplingFilter& filter, const Tensor& gradient) const;
  // The gradient of x, given that of score(linear(x, head), ...). It adds to the head's gradient.
  // A backend that overrides it can keep the logits' gradient in its activation type.
  virtual Tensor differentiate_head(const Tensor& x, const Weight& head, const Tensor& targets,
                                    const SamplingFilter& filter, const Tensor& gradient) const;
  virtual std::vector<DrawnToken> draw(const Tensor& logits, std::span<const Draw> draws) const;

  // Null unless the backend gains from decoding in fixed buffers. It must outlive them.
  virtual std::unique_ptr<DecodeBuffers> new_decode_buffers(const DecodeLimits& limits) const;

  virtual double sum_of_squares(const Tensor& values) const;
  // The sum of squares over all the tensors, with a single device synchronisation.
  virtual double total_of_squares(std::span<const Tensor> tensors) const;
  // Leaves the gradient zeroed. A split master's weight is updated too.
  virtual void adamw(const AdamWStep& step, const AdamWState& state, const Tensor& gradient) const;

 protected:
  // Gives autograd the gradient of routes that a kernel has computed from these logits.
  static Routes with_gradient(const Tensor& logits, const Routing& routing, Routes routes);
  // The same for the result of `gate`.
  Tensor with_gate_gradient(const Tensor& x, const Tensor& logits, Gate kind, Tensor y) const;
  void reset_peak_device_memory() const;
  at::ScalarType cache_type() const { return stored_type(format_of(precision_)); }

 private:
  Precision precision_;
  at::Device device_;
};

// The gradient of x, given that of score(logits_of(x), ...).
Tensor differentiate_logits(const Backend& ops,
                            const std::function<Tensor(const Tensor&)>& logits_of, const Tensor& x,
                            const Tensor& targets, const SamplingFilter& filter,
                            const Tensor& gradient);

// Both are [tokens, heads]: the logarithm of each softmax's total, and the dot product of its
// result with that result's gradient.
void add_sink_gradient(const Weight& sinks, const Tensor& log_sums, const Tensor& overlaps);

// A lone product rounds the same in ATen's vector and tail code, so it keeps the parity contract.
inline Tensor scaled(const Tensor& x, float scale) { return scale == 1 ? x : x.mul(scale); }

}  // namespace samestep
