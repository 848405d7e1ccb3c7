#include "rollout/sampler.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/memory.h"

namespace samestep {
namespace {

// For keys and values. Recurrent states may take half as much again. The two get an eighth and a
// fifth of a host's memory, and between them three quarters of what is left of a device's.
int64_t cache_budget(const Model& model, const SamplerOptions& options) {
  const std::optional<int64_t> free = model.backend().free_device_memory();
  if (!free) return usable_memory_bytes() / 8 / options.ranks_on_host;
  const int64_t room = std::max<int64_t>(*free - options.promised_bytes, 0) * 3 / 4;
  return model.architecture().state_layers > 0 ? room * 2 / 5 : room;
}

SamplerLimits within_memory(SamplerLimits limits, const Model& model,
                            const SamplerOptions& options) {
  const Architecture& architecture = model.architecture();
  // How many fit, on whichever tensor rank has least room.
  const auto room_for = [&](int64_t bytes_each) {
    const int64_t budget = cache_budget(model, options);
    return std::ranges::min(model.mesh().tensor.gather(budget / std::max<int64_t>(bytes_each, 1)));
  };
  if (architecture.state_layers > 0) {
    const int64_t states = room_for(architecture.state_layers * model.shard().mamba.slot_values() *
                                    bytes_per_value(Precision::kFloat32));
    limits.max_batch_sequences =
        std::clamp<int64_t>(states * 3 / 5, 1, limits.max_batch_sequences);  // Each has 2.5 slots.
  }
  if (limits.cache_tokens) return limits;
  const int64_t tokens = room_for(2 * architecture.kv_layers * model.shard().attention.kv_width() *
                                  bytes_per_value(model.backend().precision()));
  const int64_t full_batch =
      limits.max_batch_sequences *
      (limits.max_sequence_tokens + 3 * round_up(limits.page_tokens, kTileSlots));
  limits.cache_tokens = std::min(full_batch, tokens);
  return limits;
}

CacheExtras extras_of(const Architecture& architecture, const SamplerOptions& options) {
  return {
      architecture.state_layers > 0,
      options.record_routes ? architecture.routed_layers * architecture.experts.routing.top_k : 0,
      options.keeps_cache_after_update};
}

}  // namespace

Sampler::Sampler(const Model& model, const SamplerLimits& limits, const SamplerOptions& options)
    : model_(model),
      max_prompt_tokens_(limits.max_sequence_tokens - 1),
      scheduler_(within_memory(limits, model, options), extras_of(model.architecture(), options)),
      decoder_(model, limits, scheduler_.routes().width()),
      cache_(new_cache()) {}

Cache Sampler::new_cache() const {
  model_.backend().release_cached_memory();  // Training leaves it in pieces of other sizes.
  return model_.new_cache(scheduler_.cache_tiles(), scheduler_.state_slots());
}

void Sampler::release_cache() {
  if (!cache_ || !model_.backend().free_device_memory()) return;
  scheduler_.lose_cache();
  cache_.reset();
  model_.backend().release_cached_memory();
}

void Sampler::submit(Request request) {
  check_sequence(model_.architecture(), request.prompt, max_prompt_tokens_, "A prompt");
  scheduler_.submit(std::move(request));
}

Sampled Sampler::run(const Work& work, const Cache& cache) {
  if (decoder_.stage(work)) {
    decoder_.launch(cache);
    return decoder_.collect();
  }
  if (scheduler_.routes().width() == 0) return {model_.sample(work.batch, cache, work.draws)};
  RoutingTrace trace;
  return {model_.sample(work.batch, cache, work.draws, &trace), record_routes(trace)};
}

std::vector<Completion> Sampler::step() {
  try {
    if (!cache_) cache_ = new_cache();
    const Work work = scheduler_.plan(version_.value_or(model_.version()));
    const auto [drawn, routes] = run(work, *cache_);
    if (!routes.empty()) scheduler_.routes().write(work.batch.attention.slots, routes);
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
