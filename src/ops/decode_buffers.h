#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ops/sequence_ops.h"

namespace samestep {

struct DecodeLimits {
  int64_t rows = 0;
  int64_t context_tokens = 0;
  int64_t vocab = 0;
  int64_t route_ids_per_row = 0;
  AttentionShape attention = {1, 1};  // Of the layer that has the most query heads to a key head.
  bool is_recurrent = false;
  int64_t window = 0;  // Of the layers that have one.
};

// Whether something holds on any of the ranks that share a step's collectives. They all call it.
using OnAnyRank = std::function<bool(bool own)>;

// A step that adds one row to each of its sequences. There may be none.
struct DecodeInputs {
  std::span<const int64_t> tokens;
  const AttentionLayout& attention;
  const RecurrentLayout& recurrence;
  std::span<const Draw> draws;
  int64_t padded_rows;
  int64_t padded_draws;                          // The rows of the logits that this rank will have.
  const AttentionLayout* windowed = &attention;  // As in BatchLayout.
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
  // Whether the backend has a decode kernel for a layer of this shape.
  virtual bool supports(const AttentionShape& shape) const = 0;
  virtual bool supports(const MambaShape& shape) const = 0;
  virtual bool supports(const DeltaShape& shape) const = 0;

  // The most rows that a graph may take, and the rows that a step is padded to.
  virtual int64_t most_captured_rows() const = 0;
  virtual int64_t bucket_of(int64_t rows) const = 0;

  // Uploads the step's inputs in one asynchronous copy. Returns false if they do not fit.
  virtual bool stage(const DecodeInputs& inputs) = 0;

  // Runs the staged step: calls `launch`, or replays what that did for as many rows before.
  virtual void run(const std::function<void()>& launch, const OnAnyRank& on_any_rank) = 0;
  // For when something that `launch` reads has moved.
  virtual void forget_graphs() = 0;

  // For `launch`. Rows may have been added, so that fewer graphs are needed.
  virtual Tensor tokens() const = 0;
  virtual Tensor positions() const = 0;
  // Samples the staged draws into the result buffer, with `routes` if the limits allow for any.
  virtual void draw(const Tensor& logits, const Tensor& routes) const = 0;

  // Copies the results to the host. This is the step's only synchronisation.
  virtual Sampled collect() const = 0;
};

}  // namespace samestep
