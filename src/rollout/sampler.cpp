#include "rollout/sampler.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/memory.h"
#include "rollout/cache_limits.h"

namespace samestep {
namespace {

CacheCosts cache_costs(const Model& model) {
  return {model.architecture(), model.mesh().place, model.backend().precision()};
}

SamplerLimits fitted_limits(const SamplerLimits& limits, const Model& model,
                            const SamplerOptions& options) {
  const CacheCosts costs = cache_costs(model);
  const std::optional<int64_t> free = model.backend().free_device_memory();
  const int64_t budget = free ? device_cache_budget(*free - options.promised_bytes, costs)
                              : host_cache_budget(usable_memory_bytes(), options.ranks_on_host);
  // How many fit, on whichever tensor rank has least room.
  return within_memory(limits, costs, [&](int64_t bytes_each) {
    return std::ranges::min(model.mesh().tensor.gather(budget / bytes_each));
  });
}

CacheExtras extras_of(const Model& model, const SamplerOptions& options) {
  return {cache_costs(model).state > 0,
          options.record_routes ? model.architecture().route_ids_per_token() : 0,
          options.keeps_cache_after_update, cache_costs(model).window};
}

Cache new_cache(const Model& model, const Scheduler& scheduler) {
  model.backend().release_cached_memory();
  return model.new_cache(scheduler.cache_size());
}

}  // namespace

Sampler::Sampler(const Model& model, const SamplerLimits& limits, const SamplerOptions& options)
    : model_(model),
      before_step_(options.before_step),
      max_prompt_tokens_(limits.max_sequence_tokens - 1),
      scheduler_(fitted_limits(limits, model, options), extras_of(model, options)),
      decoder_(model, limits, scheduler_.routes().width()),
      cache_(new_cache(model, scheduler_)) {}

void Sampler::reclaim_cache() {
  if (holds_cache_) return;
  model_.backend().release_cached_memory();  // Training leaves it in pieces of other sizes.
  for (const Tensor& store : cache_) {
    if (store.defined()) model_.backend().reclaim_store(store);
  }
  holds_cache_ = true;
}

void Sampler::release_cache() {
  if (!holds_cache_ || !model_.backend().free_device_memory()) return;
  holds_cache_ = false;
  scheduler_.lose_cache();
  for (const Tensor& store : cache_) {
    if (store.defined()) model_.backend().release_store(store);
  }
  model_.backend().release_cached_memory();
}

void Sampler::submit(Request request) {
  check_sequence(model_.architecture(), request.prompt, max_prompt_tokens_, "A prompt");
  scheduler_.submit(std::move(request));
}

Sampled Sampler::run(const Work& work) {
  if (decoder_.stage(work, cache_)) {
    decoder_.run(cache_);
    return decoder_.collect();
  }
  if (scheduler_.routes().width() == 0) return {model_.sample(work.batch, cache_, work.draws)};
  RoutingTrace trace;
  return {model_.sample(work.batch, cache_, work.draws, &trace), record_routes(trace)};
}

std::vector<Completion> Sampler::step() {
  try {
    before_step_();
    reclaim_cache();
    const Work work = scheduler_.plan(version_.value_or(model_.version()));
    const auto [drawn, routes] = run(work);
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
