#pragma once

#include "ops/backend.h"
#include "ops/cuda/platform.h"

// Attention and the recurrences, given a layout that is already on the GPU. Both the backend's ops
// and its DecodeBuffers call these, with plain BF16 activations.
namespace samestep::cuda {

// Backend::prepare_heads. If there is a store, keys and values go to their slots instead.
Tensor rotate_into_store(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                         const HeadSteps& steps, const Tensor& store, const Tensor& slots);

// An AttentionPlan's arrays, as bytes.
struct AttentionTasks {
  Tensor rows;
  Tensor runs;
  Tensor whole;
  Tensor split;
  int64_t partials = 0;  // The plan's, or more.
};

// The rows' own keys and values must be in the store already.
Tensor attend_in_store(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                       const Weight& sinks, const AttentionTasks& tasks, const Tensor& store);

Trunk trunk_of(const SequenceTree& tree);
// `trunks` holds an array of Trunk, as bytes. Only their rows of `out` are written.
void step_trunks(const Platform& platform, const Tensor& projected, const MambaShape& shape,
                 const MambaWeights& weights, const Tensor& trunks, const Tensor& store,
                 const Tensor& out);

// As in DeltaStep.
struct DeltaTensors {
  Tensor qkv;
  Tensor gates;
  Tensor out;
  Tensor errors = {};
};

void step_trunks(const Platform& platform, const DeltaTensors& tensors, const DeltaShape& shape,
                 const DeltaWeights& weights, const Tensor& trunks, const Tensor& store);

}  // namespace samestep::cuda
