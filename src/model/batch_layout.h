#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/types.h"
#include "kernels/arguments.h"
#include "kernels/attention_layout.h"
#include "kernels/recurrent_layout.h"

namespace samestep {

// A Batch as the scheduler and the packer build it on the host, without tensors. Decode, prefill
// and training differ only in how they fill the two layouts.
struct BatchLayout {
  std::vector<int64_t> tokens;
  AttentionLayout attention;
  RecurrentLayout recurrence;
  std::vector<int64_t> head_rows;  // The rows whose next token is wanted. A row may repeat.
  int64_t padded_rows = 0;         // In training, the most that any replica has at the same time.
  // In the sampler, layers with a sliding window have pages of their own. Otherwise it is empty.
  AttentionLayout recent = {};

  const AttentionLayout& windowed() const { return recent.slots.empty() ? attention : recent; }
  int64_t rows() const { return std::ssize(tokens); }
  void add_tokens(std::span<const Token> more) {
    tokens.insert(tokens.end(), more.begin(), more.end());
  }
};

// How much each store of the sampler's cache holds.
struct CacheSize {
  int64_t tiles = 0;
  int64_t state_slots = 0;
  int64_t window_tiles = 0;  // In a layer with a sliding window.
};

// A batch that holds its whole context, with the token to score at each of its head rows.
struct ScoringBatch {
  BatchLayout batch;
  std::vector<int64_t> targets;
};

// How to turn hidden states into logprobs.
struct ScoringOptions {
  SamplingFilter filter;
  int64_t chunk_size = 256;  // Positions whose logits exist at once.
  bool activation_checkpointing = false;
  bool replay_routes = true;  // Of the samples that have recorded theirs.
  bool as_reference = false;  // With its reference adapters, a LoRA policy is its own reference.
};

}  // namespace samestep
