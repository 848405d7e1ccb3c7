#pragma once

#include <functional>

#include "ops/backend.h"

// Mamba-2 as matrix products over chunks of rows, with every sequence of a batch at once. It is
// plain ATen in FP32, which autograd differentiates.
namespace samestep::cuda {

// A RecurrentLayout as the chunked scan reads it.
// Each trunk and branch is cut into chunks of its own, and the last of them is padded. A state is
// a sum of decayed terms: first one for each tree that reads a slot, then one for each chunk.
struct ScanPlan {
  using Upload = std::function<Tensor(const Tensor& host)>;
  // `batch_rows` includes those of other trees. There must be a row in these.
  ScanPlan(const RecurrentLayout& layout, int64_t batch_rows, int64_t taps, const Upload& upload);

  static constexpr int64_t kChunkRows = 64;

  // Indices of the convolution's inputs run over the batch's rows, then a row of zeros, then the
  // windows that are read from the store.
  Tensor inputs;       // [chunks, taps - 1 + kChunkRows]
  Tensor chunk_rows;   // [chunks, kChunkRows]. Padding repeats the last row.
  Tensor is_padding;   // Likewise.
  Tensor rows;         // The trees' rows, in order.
  Tensor places;       // Where each of those lies among all the chunks' rows.
  Tensor from_slots;   // Undefined if there is none.
  Tensor to_slots;     // Likewise.
  Tensor new_windows;  // [to_slots, taps - 1]
  // [chunks + to_slots, terms]: 1 for the terms of the state that enters a chunk, or is stored.
  Tensor ancestry;
};

// Backend::mamba for the plan's rows only.
Tensor chunked_scan(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
                    const ScanPlan& plan, const Tensor& store);

}  // namespace samestep::cuda
