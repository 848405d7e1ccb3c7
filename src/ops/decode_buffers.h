#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ops/sequence_ops.h"

namespace samestep {

struct DecodeLimits {
  int64_t rows = 0;
  int64_t context_tokens = 0;
  int64_t rope_values_per_row = 0;
  int64_t vocab = 0;
  int64_t route_ids_per_row = 0;
};

// A step that adds one row to each of its sequences.
struct DecodeInputs {
  std::span<const int64_t> tokens;
  Tensor rope_tables;  // Flat, on the host.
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
class DecodeBuffers : public SequenceOps {
 public:
  // Whether it has a kernel for a layer of this shape.
  virtual bool supports(const AttentionShape& shape) const = 0;
  virtual bool supports(const MambaShape& shape) const = 0;

  // One upload, which is not waited for. False if the step does not fit.
  virtual bool stage(const DecodeInputs& inputs) = 0;

  virtual Tensor tokens() const = 0;
  virtual Tensor rope_tables() const = 0;
  // Keeps the staged draws' tokens, and the ids of `routes` if the limits have room for any.
  virtual void draw(const Tensor& logits, const Tensor& routes) const = 0;

  // The step's one wait.
  virtual Sampled collect() const = 0;
};

}  // namespace samestep
