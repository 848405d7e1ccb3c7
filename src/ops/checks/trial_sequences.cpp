#include <array>

#include "ops/checks/trial.h"

// Attention, the recurrences and their stores.
namespace samestep {

void Trial::attention() {
  AttentionLayout layout;
  layout.add_prompt(sizes_.prompt_rows);
  layout.add_continuation(sizes_.continuation_rows);
  layout.add_continuation(sizes_.continuation_rows);
  const Tensor qkv = inputs_.emplace_back(random_heads(rows_).requires_grad_());
  differentiate("attention", ops_.attention(qkv, sizes_.attention, layout, {}, {}));
}

// A prompt comes in two chunks and is then shared. The batches prefill, do both, and decode.
void Trial::cached_attention() {
  const c10::NoGradGuard no_gradients;
  const int64_t first_chunk = ceil_div(sizes_.prompt_rows, 2);
  const int64_t longer = sizes_.continuation_rows + 2;
  const int64_t room = ceil_div(sizes_.prompt_rows + longer + 1, kTileSlots);
  const Tensor store = ops_.new_kv_store(sizes_.attention, 3 * room);
  AttentionLayout layout;
  const auto add = [&](int64_t rows, int64_t prompt, int64_t first_tile = 0, int64_t own = 0) {
    std::vector<KeyTile> context;
    append_tiles(context, room, prompt);
    append_tiles(context, first_tile, own);
    if (rows > 0) layout.add_segment(rows, context);
  };
  const auto attend = [&](const std::string& name) {
    const Tensor qkv = random_heads(std::ssize(layout.slots));
    results_[name] = ops_.attention(qkv, sizes_.attention, std::exchange(layout, {}), store, {});
  };
  add(first_chunk, first_chunk);
  attend("prefill");
  add(sizes_.prompt_rows - first_chunk, sizes_.prompt_rows);
  add(1, sizes_.prompt_rows, 0, 1);
  add(longer, sizes_.prompt_rows, 2 * room, longer);
  attend("prefill beside decode");
  add(1, sizes_.prompt_rows, 2 * room, longer + 1);
  add(1, sizes_.prompt_rows, 0, 2);
  attend("decode");
}

// A few rows are enough. They are trained on, and then the last is decoded.
void Trial::sinks() {
  constexpr int64_t kRows = 9;
  const AttentionShape& shape = sizes_.attention;
  const Weight scores = held({shape.heads});
  const Tensor qkv = inputs_.emplace_back(random_heads(kRows).requires_grad_());
  AttentionLayout whole;
  whole.add_prompt(kRows);
  differentiate("attention's sinks", ops_.attention(qkv, shape, whole, {}, scores));
  const c10::NoGradGuard no_gradients;
  const Tensor store = ops_.new_kv_store(shape, 1);
  ops_.attention(qkv, shape, whole, store, scores);
  AttentionLayout next;
  next.add_segment(1, std::array{KeyTile{0, kRows + 1}});
  results_["decode with sinks"] = ops_.attention(random_heads(1), shape, next, store, scores);
}

void Trial::mamba() {
  const MambaShape& shape = sizes_.mamba;
  const MambaWeights weights = mamba_weights();
  const int64_t branch = sizes_.continuation_rows;
  const RecurrentLayout forked{{0, sizes_.prompt_rows, kNoState, kNoState, {branch, branch}}};
  differentiate("mamba",
                ops_.mamba(activation_input(shape.width(), 2), shape, weights, forked, {}));

  const c10::NoGradGuard no_gradients;
  const Tensor store = random({3, shape.slot_values()});
  const RecurrentLayout cached{{0, 1, 0, 0}, {1, 2, 1, 2}};
  results_["mamba decode"] =
      ops_.mamba(activations({3, shape.width()}), shape, weights, cached, store);
  results_["mamba state"] = store;
}

// Decoding beside prefill, which starts afresh or goes on from a slot.
void Trial::cached_mamba() {
  const c10::NoGradGuard no_gradients;
  const MambaShape& shape = sizes_.mamba;
  const MambaWeights weights = mamba_weights();
  // A slow decay, so that a slot still matters after many rows.
  weights.a_log.values.sub_(4);
  const Tensor store = results_["mamba slots"] = random({6, shape.slot_values()});
  const int64_t prompt = sizes_.prompt_rows;
  const RecurrentLayout layout{{0, 1, 0, 0},
                               {1, prompt, 1, 2},
                               {1 + prompt, 1, kNoState, 3},
                               {2 + prompt, 2, kNoState, 4},
                               {4 + prompt, 3, 1, kNoState}};
  results_["mamba prefill"] =
      ops_.mamba(activations({7 + prompt, shape.width()}), shape, weights, layout, store);
}

// Each backend lays out a slot in its own way, so only what is read from one is compared.
void Trial::delta_rule() {
  const DeltaShape& shape = sizes_.delta;
  const DeltaWeights weights = delta_weights();
  const int64_t branch = sizes_.continuation_rows;
  const RecurrentLayout forked{{0, sizes_.prompt_rows, kNoState, kNoState, {branch, 0, branch}}};
  const Tensor qkv = activation_input(shape.channels(), 2);
  const Tensor logits = activation_input(2 * shape.heads, 2);
  differentiate("delta rule", ops_.delta_rule(qkv, logits, shape, weights, forked, {}));

  const c10::NoGradGuard no_gradients;
  const Tensor store = random({3, shape.slot_values()});
  const auto run = [&](const RecurrentLayout& layout) {
    const Tensor rows = activations({4, shape.channels()});
    return ops_.delta_rule(rows, activations({4, 2 * shape.heads}), shape, weights, layout, store);
  };
  results_["delta rule prefill"] = run({{0, 3, kNoState, 0}, {3, 1, kNoState, 1}});
  results_["delta rule after a fork"] = run({{0, 2, 0, 2}, {2, 1, 0, kNoState}, {3, 1, 1, 1}});
  results_["delta rule decode"] = run({{0, 1, 2, 2}, {1, 3, 1, 1}});
}

void Trial::released_store() {
  const Tensor store = ops_.new_store({rows_, sizes_.inputs}, at::kFloat).zero_();
  ops_.release_store(store);
  ops_.reclaim_store(store);
  results_["a store"] = store.copy_(random(store.sizes())).clone();
}

}  // namespace samestep
