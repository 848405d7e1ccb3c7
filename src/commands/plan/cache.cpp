#include "commands/plan/cache.h"

#include <algorithm>

#include "rollout/cache_limits.h"
#include "rollout/scheduler.h"

namespace samestep {
namespace {

// What a replica samples under one version of the weights. Finished pages stay, to be shared.
struct Demand {
  int64_t prompts = 0;
  int64_t samples = 0;
};

Demand demand_on_replica(const Job& job) {
  const RolloutConfig& rollout = job.config.rollout;
  const ValidationConfig& validation = job.config.validation;
  const int64_t batches = rollout.use_dynamic_sampling
                              ? std::max<int64_t>(rollout.dynamic_sampling_max_gen_batches, 1)
                              : 1 + job.config.async_grpo.max_trajectory_age_steps;
  const int64_t trained = batches * rollout.prompts_per_batch();
  int64_t validated = 0;
  if (validation.val_period > 0 || validation.val_at_start || validation.val_at_end) {
    const int64_t assumed =
        validation.max_val_samples.value_or(*ValidationConfig().max_val_samples);
    validated = job.facts.validation_prompts.value_or(assumed);
    validated = std::min(validated, validation.max_val_samples.value_or(validated));
  }
  const int64_t samples = trained * rollout.num_generations_per_prompt +
                          validated * validation.val_num_generations_per_prompt;
  const int64_t replicas = job.sampler().replicas();
  return {ceil_div(trained + validated, replicas), ceil_div(samples, replicas)};
}

SamplerLimits limits_of(const Job& job, const CacheCosts& costs, int64_t taken_bytes) {
  const int64_t memory = job.facts.memory_bytes_per_rank.value_or(0);
  const int64_t budget = job.on_cpu() ? host_cache_budget(memory, 1)
                                      : device_cache_budget(memory - taken_bytes, costs);
  return within_memory(job.config.generation.limits, costs,
                       [&](int64_t bytes_each) { return budget / bytes_each; });
}

}  // namespace

CachePlan plan_cache(const Job& job, const RankState& sampler, int64_t taken_bytes) {
  const CacheCosts costs(*job.model, sampler.place, job.config.precision);
  const SamplerLimits limits = limits_of(job, costs, taken_bytes);
  const Scheduler scheduler(limits, {costs.state > 0});
  SamplerLimits least = limits;
  least.cache_tokens = 0;
  least.max_batch_sequences = 1;
  const Scheduler smallest(least, {costs.state > 0});

  const auto [prompts, samples] = demand_on_replica(job);
  const Lengths lengths = longest_lengths(job);
  int64_t tokens = scheduler.cache_tiles() * kTileSlots;
  int64_t states = scheduler.state_slots();
  if (job.on_cpu()) {
    const int64_t page = round_up(limits.page_tokens, kTileSlots);
    tokens = std::min(tokens, prompts * round_up(lengths.prompt, page) +
                                  samples * round_up(lengths.generated, page));
    if (!job.facts.episodes)
      states = std::min(states, std::min(samples, limits.max_batch_sequences) + prompts);
  }
  const int64_t running = std::min(samples, limits.max_batch_sequences);
  const int64_t prefill =
      job.facts.episodes ? samples * lengths.sequence : prompts * lengths.prompt;
  const int64_t rows = std::min(limits.max_batch_tokens, prefill + running);
  return {tokens,
          tokens * costs.token,
          states * costs.state,
          smallest.cache_tiles() * kTileSlots * costs.token + smallest.state_slots() * costs.state,
          {rows, std::min(rows, running), rows + lengths.sequence}};
}

}  // namespace samestep
