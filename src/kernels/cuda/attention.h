#pragma once

#include <cstdint>

#include "kernels/attention_layout.h"
#include "kernels/cuda/attention_plan.h"
#include "kernels/cuda/stream.h"

// The one attention of training, prefill and decode. A row's bits depend on its context alone, and
// not on its batch, its pages or its tasks. A uint16_t is a BF16 value.
namespace samestep::cuda {

template <class T>
struct List {
  const T* first = nullptr;
  int64_t size = 0;
};

// Keys are read where they lie: in the store, or without one in `qkv`.
struct Attention {
  AttentionShape shape;
  List<AttentionRow> rows;
  const KeyRun* runs = nullptr;
  List<QueryTask> whole = {};
  List<QueryTask> split = {};
  const uint16_t* qkv = nullptr;    // [rows, shape.width()]
  const uint16_t* store = nullptr;  // [slots, shape.stored_width()]
  uint16_t* out = nullptr;          // [rows, shape.query_width()]
  float* log_sums = nullptr;     // [rows, heads], in base 2. Only whole tasks write it, if at all.
  float* partials = nullptr;     // Of partial_floats for each of the plan's.
  bool uses_warpgroups = false;  // In whole tasks, on sm_90, if those MMAs give mma.sync's bits.
  const float* sinks = nullptr;  // [heads], or null.
};

// head_dim must be a multiple of 8, and the scale above 0. Heads of more than 256, up to 576, need
// a card that gives a block 160 KiB of shared memory.
bool supports(const AttentionShape& shape, int64_t shared_bytes);
int64_t partial_floats(const AttentionShape& shape);

void attend(const Attention& args, Stream stream);

// It adds in a fixed order. The forward pass must have had no store, and only whole tasks.
struct AttentionGradient {
  Attention forward;
  List<KeyTask> key_tasks;
  List<KeySum> key_sums;
  const uint16_t* d_out = nullptr;
  uint16_t* d_qkv = nullptr;
  float* overlaps = nullptr;  // Scratch, of [rows, heads].
  float* partials = nullptr;  // Scratch, of [KeyPlan::partials, kKeyTaskKeys, 2 * kv_width].
};

// What a block of the backward pass needs on mma.sync. Warpgroups take more, which sm_90 has.
int64_t backward_shared_bytes(const AttentionShape& shape);
void attend_backward(const AttentionGradient& args, Stream stream);

}  // namespace samestep::cuda
