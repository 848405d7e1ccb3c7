#include "rollout/sampler.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/memory.h"

namespace samestep {
namespace {

SamplerLimits with_cache_size(SamplerLimits limits, const Model& model) {
  if (limits.cache_tokens) return limits;
  const Architecture& architecture = model.architecture();
  const int64_t bytes_per_token = 2 * architecture.kv_layers * architecture.attention.kv_width() *
                                  bytes_per_value(model.backend().precision());
  const int64_t full_batch =
      limits.max_batch_sequences *
      (limits.max_sequence_tokens + 3 * round_up(limits.page_tokens, kTileSlots));
  limits.cache_tokens = std::min(full_batch, usable_memory_bytes() / 8 / bytes_per_token);
  return limits;
}

}  // namespace

Sampler::Sampler(const Model& model, const SamplerLimits& limits)
    : model_(model),
      max_prompt_tokens_(limits.max_sequence_tokens - 1),
      scheduler_(with_cache_size(limits, model)),
      cache_(model.new_cache(scheduler_.cache_tiles())) {}

void Sampler::submit(Request request) {
  check_sequence(model_.architecture(), request.prompt, max_prompt_tokens_, "A prompt");
  scheduler_.submit(std::move(request));
}

std::vector<Completion> Sampler::step() {
  try {
    const Work work = scheduler_.plan(model_.version());
    const std::vector<DrawnToken> drawn = model_.sample(work.batch, cache_, work.draws);
    if (!std::ranges::all_of(drawn, [](const DrawnToken& t) { return std::isfinite(t.logprob); })) {
      throw RunError(
          "The model's logits are not finite. If training diverged, lower the learning rate");
    }
    return scheduler_.accept(drawn);
  } catch (...) {
    abandon_all();  // The plan counted pages as computed that may not be.
    throw;
  }
}

}  // namespace samestep
