#include "rollout/decoder.h"

#include <algorithm>

#include "model/forward.h"
#include "model/vocabulary.h"

namespace samestep {

Decoder::Decoder(const Model& model, const SamplerLimits& limits, int64_t route_ids_per_row)
    : model_(model), records_routes_(route_ids_per_row > 0) {
  const Architecture& architecture = model.architecture();
  buffers_ = model.backend().new_decode_buffers(
      {std::min(limits.max_batch_sequences, limits.max_batch_tokens), limits.max_sequence_tokens,
       rope_values_per_row(architecture), architecture.vocab, route_ids_per_row});
  const auto can_decode = [&](const Block& block) {
    return block.layer->can_decode_in(*buffers_, model.mesh().place);
  };
  if (buffers_ && !std::ranges::all_of(architecture.blocks, can_decode)) buffers_.reset();
}

bool Decoder::stage(const Work& work) {
  const BatchLayout& batch = work.batch;
  const int64_t rows = batch.rows();
  const bool decodes =
      rows > 0 && std::ssize(batch.head_rows) == rows && std::ssize(work.draws) == rows;
  return buffers_ && decodes &&
         buffers_->stage({batch.tokens, flat_rope_tables(model_.architecture(), batch),
                          batch.attention, batch.recurrence, own_draws(model_, rows, work.draws)});
}

void Decoder::launch(const Cache& cache) const {
  const c10::NoGradGuard no_gradients;
  const Tensor tokens = buffers_->tokens();
  const int64_t rows = tokens.size(0);
  const Batch batch{rows, tokens, /*head_rows=*/{},
                    split_rope_tables(model_.architecture(), buffers_->rope_tables(), rows),
                    buffers_};
  RoutingTrace trace;
  const Tensor hidden = forward(model_, batch, {&cache, records_routes_ ? &trace : nullptr});
  buffers_->draw(own_logits(model_, hidden), records_routes_ ? routes_by_row(trace) : Tensor());
}

Sampled Decoder::collect() const {
  Sampled sampled = buffers_->collect();
  sampled.drawn = join_drawn(model_, std::move(sampled.drawn));
  return sampled;
}

}  // namespace samestep
