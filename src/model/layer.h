#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "core/error.h"
#include "moe/dispatch_costs.h"
#include "ops/costs.h"
#include "parallel/layout.h"

namespace at {
class Tensor;
}

namespace samestep {

class DecodeBuffers;
class Pass;

// A layout that a recipe asks for.
struct LayoutCheck {
  const Layout& layout;
  const std::string& section;  // Where the recipe sets it, such as "policy".

  // `kind` is how the key begins: "tensor" for tensor_parallel_size.
  template <class... Parts>
  [[noreturn]] void refuse(const char* kind, int64_t value, const Parts&... why) const {
    throw InputError(section, ".", kind, "_parallel_size is ", value, ", but ", why...);
  }

  void require_width(int64_t width) const {
    if (layout.tensor > width)
      refuse("tensor", layout.tensor, "the model has a layer only ", width, " wide");
  }
};

// What the sampler keeps for one layer on one rank. A layer has one of the two, or neither.
struct CacheEntry {
  std::optional<AttentionShape> keys_and_values = {};  // For each token.
  int64_t state_values = 0;                            // For each sequence, in FP32.
};

// A pass whose memory is to be predicted.
struct CostQuery {
  OpCosts ops;
  Place place;
  double rows = 0;  // Those of one context rank.
  DispatchConfig dispatch = {};
  Spread spread = {};
  bool has_balance_loss = false;
};

// Attention, an MLP, a mixture of experts, or anything else that adds to the residual stream. It
// holds its own shape and the ids of its parameters. Those say how they are stored, sharded and
// adapted (parameter_table.h), so loading, refit, export and LoRA need nothing from a layer.
class Layer {
 public:
  virtual ~Layer() = default;

  // The output for the normalised input `x`, plus `residual` if that is defined. Pass::project_out
  // makes it from the tensor ranks' terms. `cache` is the store of its cache_entry, and is
  // undefined in training.
  virtual at::Tensor forward(const Pass& pass, const at::Tensor& x, const at::Tensor& residual,
                             const at::Tensor& cache) const = 0;

  // Throws an InputError if so many ranks cannot split it.
  virtual void check_layout(const LayoutCheck& check) const = 0;

  // The tensors that `forward` and its backward pass allocate, for `samestep plan`.
  virtual Cost cost(const CostQuery& query) const = 0;

  // Whether `forward` sets any of Pass::carried. Activation checkpointing cannot repeat it then.
  virtual bool carries() const { return false; }

  virtual CacheEntry cache_entry(const Place& /*place*/) const { return {}; }
  // Whether a device's fixed decode buffers have a kernel for the layer's shape.
  virtual bool can_decode_in(const DecodeBuffers& /*buffers*/, const Place& /*place*/) const {
    return true;
  }
};

using LayerPtr = std::shared_ptr<const Layer>;

}  // namespace samestep
