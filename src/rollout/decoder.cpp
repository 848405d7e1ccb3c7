#include "rollout/decoder.h"

#include <algorithm>

#include "model/forward.h"
#include "model/vocabulary.h"

namespace samestep {
namespace {

std::vector<const void*> addresses_of(const Model& model, const Cache& cache) {
  std::vector<const void*> addresses;
  const auto add = [&](const Tensor& tensor) {
    if (tensor.defined()) addresses.push_back(tensor.const_data_ptr());
  };
  std::ranges::for_each(model.weights(), add, &Weight::values);
  std::ranges::for_each(model.weights(), add, &Weight::scales);
  std::ranges::for_each(cache, add);
  return addresses;
}

}  // namespace

DecodeLimits decode_limits(const Architecture& model, const Place& place,
                           const SamplerLimits& limits) {
  DecodeLimits decode{.rows = std::min(limits.max_batch_sequences, limits.max_batch_tokens),
                      .context_tokens = limits.max_sequence_tokens,
                      .vocab = model.vocab,
                      .has_collectives = place.layout.tensor > 1 || place.layout.expert > 1};
  for (const Block& block : model.blocks) {
    const auto shape = block.layer->cache_entry(place).keys_and_values;
    if (shape && shape->group() >= decode.attention.group()) decode.attention = *shape;
  }
  return decode;
}

Decoder::Decoder(const Model& model, const SamplerLimits& limits, int64_t route_ids_per_row)
    : model_(model), records_routes_(route_ids_per_row > 0) {
  const Architecture& architecture = model.architecture();
  DecodeLimits decode = decode_limits(architecture, model.mesh().place, limits);
  decode.route_ids_per_row = route_ids_per_row;
  buffers_ = model.backend().new_decode_buffers(decode);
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
         buffers_->stage({batch.tokens, batch.attention, batch.recurrence,
                          own_draws(model_, rows, work.draws)});
}

void Decoder::run(const Cache& cache) {
  buffers_->run([&] { launch(cache); }, addresses_of(model_, cache));
}

void Decoder::launch(const Cache& cache) const {
  const c10::NoGradGuard no_gradients;
  const Tensor tokens = buffers_->tokens();
  const int64_t rows = tokens.size(0);
  const Batch batch{rows,
                    tokens,
                    /*head_rows=*/{},
                    rope_tables(model_, buffers_->positions()),
                    buffers_,
                    agree_on_rows(model_, rows)};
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
