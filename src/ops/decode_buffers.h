#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace samestep {

// A shape without heads stands for a kind of layer that the model lacks.
struct DecodeLimits {
  int64_t rows = 0;
  int64_t context_tokens = 0;
  AttentionShape attention;
  MambaShape mamba;
  int64_t vocab = 0;
  int64_t route_ids_per_row = 0;
};

// A step that adds one row to each of its sequences.
struct DecodeInputs {
  std::span<const int64_t> tokens;
  Tensor rope_table;  // On the host, as Backend::rope takes them. Undefined without RoPE.
  const AttentionLayout& attention;
  const RecurrentLayout& recurrence;
  std::span<const Draw> draws;
};

struct Sampled {
  std::vector<DrawnToken> drawn;
  RouteRecord routes = {};
};

// A decode step's inputs and results, in device memory that never moves. Between `stage` and
// `collect` nothing is copied to or from the host, and what is launched, on which of these
// addresses, depends on the number of rows alone. That stretch is what a CUDA graph can replay.
class DecodeBuffers {
 public:
  virtual ~DecodeBuffers() = default;

  // One upload, which is not waited for. False if the step does not fit.
  virtual bool stage(const DecodeInputs& inputs) = 0;

  virtual Tensor tokens() const = 0;
  virtual Tensor rope_table() const = 0;
  // As Backend's, on the staged layouts.
  virtual Tensor attention(const Tensor& qkv, const Tensor& kv_store) const = 0;
  virtual Tensor mamba(const Tensor& projected, const MambaWeights& weights,
                       const Tensor& state_store) const = 0;
  // Keeps the staged draws' tokens, and the ids of `routes` if the limits have room for any.
  virtual void draw(const Tensor& logits, const Tensor& routes) const = 0;

  // The step's one wait.
  virtual Sampled collect() const = 0;
};

// A second interface, of backends for which a launch has a cost.
class DecodesInBuffers {
 public:
  virtual ~DecodesInBuffers() = default;
  // Null if it lacks a kernel for these shapes. The backend must outlive them.
  virtual std::unique_ptr<DecodeBuffers> new_decode_buffers(const DecodeLimits& limits) const = 0;
};

}  // namespace samestep
