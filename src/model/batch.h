#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "model/model.h"
#include "ops/sequence_ops.h"

namespace samestep {

// Everything that a forward pass reads besides weights and cache, on the model's device. Training
// and prefill upload one, and decode finds one in its fixed buffers. It must outlive the backward
// pass.
struct Batch {
  int64_t rows = 0;
  Tensor tokens;     // Undefined after the first pipeline stage.
  Tensor head_rows;  // The rows whose next token is wanted. Undefined for all of them.
  std::vector<Tensor> rope_tables;  // For each of Architecture::ropes, as Backend::rope takes it.
  std::shared_ptr<const SequenceOps> sequences;
  int64_t padded_rows = 0;       // No rank of the expert group has more rows.
  bool splits_residual = false;  // Each tensor rank has an Interval::block of the residual stream.
};

// The layout must outlive the batch. The ranks of an expert group call it together.
Batch upload_batch(const Model& model, const BatchLayout& layout);
// The same for the trainer, whose ranks may split the rows: it takes this context rank's.
Batch upload_own_rows(const Model& model, const BatchLayout& layout);

// Of a micro-batch of so many rows: those that a rank's layers compute, and how many its residual
// stream has.
Interval context_rows(const Place& place, int64_t rows);
int64_t residual_rows(const Place& place, int64_t rows);

// Batch::padded_rows. The ranks of an expert group call it together.
int64_t agree_on_rows(const Model& model, int64_t own);

// Batch::rope_tables, made on the device.
std::vector<Tensor> rope_tables(const Model& model, const Tensor& positions);

}  // namespace samestep
