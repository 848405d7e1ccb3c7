#pragma once

#include <functional>

#include "ops/backend.h"

// Mamba-2 as matrix products over chunks of rows, with every sequence of a batch at once. It is
// plain ATen in FP32, and runs only so that autograd can differentiate it.
namespace samestep::cuda {

// A RecurrentLayout as the chunked scan reads it.
// Each trunk and branch is cut into chunks of its own, and the last of them is padded. A state is
// a sum of decayed terms, one for each earlier chunk of its sequence.
struct ScanPlan {
  using Upload = std::function<Tensor(const Tensor& host)>;
  // The layout must have a row, and no slots.
  ScanPlan(const RecurrentLayout& layout, int64_t taps, const Upload& upload);

  static constexpr int64_t kChunkRows = 64;

  // Indices of the convolution's inputs run over the batch's rows, then a row of zeros.
  Tensor inputs;      // [chunks, taps - 1 + kChunkRows]
  Tensor chunk_rows;  // [chunks, kChunkRows]. Padding repeats the last row.
  Tensor is_padding;  // Likewise.
  Tensor places;      // Where each of the batch's rows lies among all the chunks' rows.
  Tensor ancestry;    // [chunks, chunks]: 1 for the terms of the state that enters a chunk.
};

// The convolution alone, with its SiLU and no bias.
Tensor convolve_rows(const Tensor& x, const Weight& taps, const ScanPlan& plan);

// Backend::mamba without a store.
Tensor chunked_scan(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
                    const ScanPlan& plan);

}  // namespace samestep::cuda
