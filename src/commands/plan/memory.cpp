#include "commands/plan/memory.h"

#include <algorithm>
#include <utility>

#include "ops/buffers.h"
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
    validated = validation.prompts_of(job.facts.validation_prompts.value_or(assumed));
  }
  const int64_t samples = trained * rollout.num_generations_per_prompt +
                          validated * validation.val_num_generations_per_prompt;
  const int64_t replicas = job.sampler().replicas();
  return {ceil_div(trained + validated, replicas), ceil_div(samples, replicas)};
}

// `taken_bytes` is what else a device holds by then. A host commits only the pages that are
// written, so there the cache is no larger than a step's samples.
CachePlan plan_cache(const Job& job, const RankState& sampler, int64_t taken_bytes) {
  const CacheCosts costs(*job.model, sampler.place, job.config.precision);
  const int64_t memory = job.facts.memory_bytes_per_rank.value_or(0);
  const int64_t budget = job.on_cpu() ? host_cache_budget(memory, 1)
                                      : device_cache_budget(memory - taken_bytes, costs);
  const SamplerLimits limits = within_memory(
      job.config.generation.limits, costs, [&](int64_t bytes_each) { return budget / bytes_each; });
  const CacheExtras extras{.recurrent_state = costs.state > 0, .window = costs.window};
  const CacheSize size = Scheduler(limits, extras).cache_size();
  SamplerLimits least = limits;
  least.cache_tokens = least.window_tokens = 0;
  least.max_batch_sequences = 1;
  const CacheSize smallest = Scheduler(least, extras).cache_size();

  const auto [prompts, samples] = demand_on_replica(job);
  const Lengths lengths = longest_lengths(job);
  int64_t tokens = size.tiles * kTileSlots;
  int64_t states = size.state_slots;
  if (job.on_cpu()) {
    const int64_t page = limits.rounded_page_tokens();
    tokens = std::min(tokens, prompts * round_up(lengths.prompt, page) +
                                  samples * round_up(lengths.generated, page));
    if (!job.facts.episodes)
      states = std::min(states, std::min(samples, limits.max_batch_sequences) + prompts);
  }
  const int64_t running = std::min(samples, limits.max_batch_sequences);
  const int64_t prefill =
      job.facts.episodes ? samples * lengths.sequence : prompts * lengths.prompt;
  const int64_t rows = std::min(limits.max_batch_tokens, prefill + running);
  const auto bytes_of = [&](int64_t whole, int64_t window_tiles) {
    return whole * costs.token + std::min(whole, window_tiles * kTileSlots) * costs.window_token;
  };
  return {tokens,
          bytes_of(tokens, size.window_tiles),
          states * costs.state,
          bytes_of(smallest.tiles * kTileSlots, smallest.window_tiles) +
              smallest.state_slots * costs.state,
          {rows, std::min(rows, running)}};
}

Parts parts_of(const Working& working) {
  return {{"activations", working.activations},
          {"logits", working.logits},
          {"messages", working.messages}};
}

int64_t peak_total(const RankMemory& rank) { return rank.peak().total(); }

// What a phase takes from the allocator.
struct Pooled {
  std::string name;
  Activity activity;
  Parts parts;
};

// One rank, which has either role or both.
class RankPlanner {
 public:
  RankPlanner(const Job& job, const RankState& trainer, const RankState& sampler, bool trains,
              Spread spread)
      : job_(job),
        trainer_(trainer),
        sampler_(sampler),
        trains_(trains),
        samples_(job.samples_on(trains)),
        spread_(spread),
        holdings_(job, trainer, sampler, trains),
        cache_(samples_ ? plan_cache(job, sampler, sum_of(holdings_.during(Activity::kSampling)))
                        : CachePlan()) {}

  const CachePlan& cache() const { return cache_; }

  RankMemory run() const {
    const std::vector<Pooled> passes = pooled();
    RankMemory rank{.phases = {}, .host_bytes = holdings_.host_bytes()};
    int64_t most = 0;
    for (const Pooled& pass : passes) {
      most = std::max(most, sum_of(pass.parts + holdings_.visiting(pass.activity)));
      rank.least_bytes = std::max(rank.least_bytes, sum_of(holdings_.during(pass.activity)));
    }
    if (trains_ || job_.config.lora) rank.phases.push_back({"loading", loading()});
    for (const Pooled& pass : passes) rank.phases.push_back({pass.name, all_parts(pass, most)});
    for (const PhaseMemory& phase : rank.phases) {
      rank.needed_bytes = std::max(rank.needed_bytes, needed(phase));
    }
    return rank;
  }

 private:
  // The CPU's pool keeps up to an eighth more than was ever in use, and gives nothing back. A
  // device's allocator gives up idle blocks when it must, and gets the same allowance.
  Parts all_parts(const Pooled& pass, int64_t most_pooled) const {
    const int64_t own = sum_of(pass.parts);
    const int64_t idle = job_.on_cpu() ? recycled_bytes_limit(most_pooled) - own -
                                             sum_of(holdings_.visiting(pass.activity))
                                       : recycled_bytes_limit(own) - own;
    Parts parts = holdings_.during(pass.activity) + pass.parts + Parts{{"pool", idle}};
    if (job_.on_cpu() || pass.activity == Activity::kSampling) parts = parts + cached();
    if (job_.on_cpu() && trains_) parts = parts + Parts{{"samples", sample_bytes()}};
    if (job_.on_cpu() && pass.activity == Activity::kSaving)
      parts = parts + Parts{{"file_buffers", save_buffer_bytes(job_, trainer_).outside_pool}};
    return parts;
  }

  // A host commits memory as it is written, and nothing has written the gradients yet.
  Parts loading() const {
    const bool loads_sampler = samples_ && job_.config.lora && job_.config.sampler_has_own_model();
    const int64_t buffers = load_buffer_bytes(job_, loads_sampler ? sampler_ : trainer_);
    Parts parts = holdings_.during(loads_sampler ? Activity::kRefit : Activity::kLoading) +
                  Parts{{"file_buffers", buffers}};
    if (job_.on_cpu()) parts.erase("gradients");
    return parts;
  }

  Parts cached() const {
    return {{"kv_cache", cache_.kv_bytes}, {"recurrent_state", cache_.state_bytes}};
  }

  // An automatic cache on a device leaves a quarter of what is free, and a pass must fit in that.
  int64_t needed(const PhaseMemory& phase) const {
    if (job_.on_cpu() || phase.name != "sampling" || job_.config.generation.limits.cache_tokens) {
      return phase.total();
    }
    const int64_t taken = sum_of(cached());
    const int64_t pass = phase.total() - sum_of(holdings_.during(Activity::kSampling)) - taken;
    return phase.total() - taken +
           std::max(cache_.least_bytes, std::min(taken, device_cache_beside(pass)));
  }

  std::vector<Pooled> pooled() const {
    std::vector<Pooled> phases;
    if (samples_) {
      const PassSize& size = cache_.pass;
      phases.push_back({"sampling", Activity::kSampling,
                        parts_of(forward_pass(job_, sampler_, size, size.head_rows, spread_))});
    }
    if (trains_) {
      const TrainerConfig& config = job_.trainer_config();
      const PassSize scored = largest_micro_batch(job_, config.logprob_mb_tokens);
      const PassSize trained = largest_micro_batch(job_, config.train_mb_tokens);
      const int64_t chunk = config.scoring.chunk_size;
      phases.push_back({"logprobs", Activity::kReference,
                        parts_of(forward_pass(job_, trainer_, scored, chunk, spread_))});
      if (job_.teacher) phases.push_back(teaching());
      phases.push_back({"training", Activity::kTraining,
                        parts_of(training_pass(job_, trainer_, trained, spread_))});
    }
    const bool refit_has_more =
        sum_of(holdings_.during(Activity::kRefit)) >= sum_of(holdings_.during(Activity::kUpdate));
    phases.push_back(
        {"update",
         refit_has_more ? Activity::kRefit : Activity::kUpdate,
         {{"messages", refit_buffer_bytes(job_, trainer_, sampler_, trains_, samples_)}}});
    if (trains_ && job_.config.checkpointing.checkpoint_dir) {
      phases.push_back({"saving",
                        Activity::kSaving,
                        {{"messages", save_buffer_bytes(job_, trainer_).messages}}});
    }
    return phases;
  }

  Pooled teaching() const {
    const Job job = job_.of_teacher();
    const TrainerConfig& config = job.trainer_config();
    const PassSize size = largest_micro_batch(job, config.logprob_mb_tokens);
    return {"teacher", Activity::kReference,
            parts_of(forward_pass(job, *job.teacher, size, config.scoring.chunk_size, spread_))};
  }

  // Rank 0 has every sample in flight, perhaps with its routes.
  int64_t sample_bytes() const {
    const RunConfig& config = job_.config;
    const int64_t routes = job_.model->route_ids_per_token();
    return config.rollout.samples_per_step() * (1 + config.async_grpo.max_trajectory_age_steps) *
           longest_lengths(job_).generated *
           (Sample::kBytesPerToken +
            config.objective()->teacher_top_k() * (sizeof(Token) + sizeof(float)) +
            (config.generation.router_replay ? routes * sizeof(RouteRecord::value_type) : 0));
  }

  const Job& job_;
  const RankState& trainer_;
  const RankState& sampler_;
  bool trains_;
  bool samples_;
  Spread spread_;
  Holdings holdings_;
  CachePlan cache_;
};

}  // namespace

int64_t PhaseMemory::total() const { return sum_of(parts); }

const PhaseMemory& RankMemory::peak() const {
  // Where phases tie, as the pool makes them, it is the one that filled the pool.
  return *std::ranges::max_element(phases, {}, [](const PhaseMemory& phase) {
    const auto pool = phase.parts.find("pool");
    return std::pair(phase.total(), pool == phase.parts.end() ? 0 : -pool->second);
  });
}

const RankMemory& ClusterMemory::worst_trainer() const {
  return *std::ranges::max_element(stages, {}, peak_total);
}

const RankMemory& ClusterMemory::worst() const {
  return sampler && peak_total(*sampler) > peak_total(worst_trainer()) ? *sampler : worst_trainer();
}

ClusterMemory predict_memory(const Job& job, const ClusterState& state, Spread spread) {
  const RankState& sampler = state.sampler;
  ClusterMemory cluster;
  for (const RankState& trainer : state.stages) {
    const RankPlanner planner(job, trainer, sampler, /*trains=*/true, spread);
    cluster.stages.push_back(planner.run());
    if (!trainer.place.is_first_stage()) continue;
    cluster.cache = planner.cache();
    if (job.config.parallel.is_colocated()) continue;
    const RankPlanner apart(job, trainer, sampler, /*trains=*/false, spread);
    cluster.sampler = apart.run();
    cluster.cache = apart.cache();
  }
  return cluster;
}

}  // namespace samestep
