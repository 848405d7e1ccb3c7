#pragma once

#include "ops/backend.h"
#include "ops/cuda/platform.h"

// Attention and Mamba for decoding, given a layout that is already on the GPU. Both the backend's
// ops and its DecodeBuffers call these.
namespace samestep::cuda {

// A PageTable on the GPU.
struct PagedPlan {
  Tensor words;
  int64_t longest;
};

Tensor attend_paged(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                    const PagedPlan& plan, const Tensor& store);

Trunk trunk_of(const SequenceTree& tree);
// `trunks` holds an array of Trunk, as bytes. Only their rows of the result are written.
Tensor step_trunks(const Platform& platform, const Tensor& projected, const MambaShape& shape,
                   const MambaWeights& weights, const Tensor& trunks, const Tensor& store);

}  // namespace samestep::cuda
