#include "run/metrics.h"

#include <algorithm>
#include <map>
#include <string>

#include "objectives/summary.h"
#include "workers/worker.h"

namespace samestep {
namespace {

using Slot = GroupBuffer::Slot;

bool is_dropped(const Slot& slot) { return slot.state == GroupBuffer::State::kDropped; }
bool is_too_old(const Slot& slot) { return is_dropped(slot) && slot.reason == DropReason::kTooOld; }

// Scoring time counts only where sampling does not overlap it. A step's batches run in sequence.
Metrics timings(std::span<const Slot> slots) {
  struct Moments {
    Summary begun, sampled, scored;
  };
  std::map<int64_t, Moments> by_batch;
  for (const Slot& slot : slots) {
    if (is_too_old(slot)) continue;
    Moments& moments = by_batch[slot.admission.attempt];
    moments.begun.add(slot.pending.begun_at);
    moments.sampled.add(slot.pending.sampled_at);
    moments.scored.add(slot.pending.scored_at);
  }
  Metrics metrics;
  for (const auto& [batch, moments] : by_batch) {
    metrics["timing/train/generation"] += moments.sampled.max() - moments.begun.min();
    metrics["timing/train/reward_calculation"] += moments.scored.max() - moments.sampled.max();
  }
  return metrics;
}

// The groups and those that dynamic sampling dropped, in the order in which they were drawn.
std::vector<Group> all_drawn(std::span<const Group> groups, std::span<const Slot> slots) {
  std::vector<Group> drawn(groups.begin(), groups.end());
  for (const Slot& slot : slots) {
    if (is_dropped(slot) && !is_too_old(slot)) drawn.push_back(slot.pending.group);
  }
  std::ranges::sort(drawn, {}, &Group::id);
  return drawn;
}

}  // namespace

Metrics step_metrics(std::span<const Group> groups, std::span<const Slot> slots,
                     const RolloutConfig& config) {
  const std::vector<Group> drawn =
      config.use_dynamic_sampling ? all_drawn(groups, slots) : std::vector<Group>();
  const std::span<const Group> described = config.use_dynamic_sampling ? drawn : groups;
  Metrics metrics = rollout_metrics(described);
  metrics.merge(reward_details(described, "train/"));
  if (config.use_dynamic_sampling)
    metrics["train/filtered_reward"] = rollout_metrics(groups).at("train/reward");
  metrics["train/dropped_prompts"] = static_cast<double>(std::ranges::count_if(slots, is_dropped));
  metrics.merge(timings(slots));
  return metrics;
}

Metrics age_metrics(std::span<const Group> groups, int64_t version) {
  Summary age;
  for (const Group& group : groups) {
    for (const Sample& sample : group.samples) {
      if (!sample.turns.empty())
        age.add(static_cast<double>(version - sample.turns[0].weight_version));
    }
  }
  return {{"train/avg_trajectory_age", age.mean()}, {"train/max_trajectory_age", age.max()}};
}

Metrics validation_metrics(std::span<const Group> groups) {
  Summary score;
  Summary length;
  Summary passed;
  for (const Group& group : groups) {
    Summary group_score;
    for (const Sample& sample : group.samples) {
      length.add(static_cast<double>(sample.policy_tokens()));
      if (sample.score) group_score.add(*sample.score);
    }
    score += group_score;
    if (group_score.count() > 0) passed.add(group_score.max() > 0 ? 1 : 0);
  }
  Metrics metrics{{"validation/accuracy", score.mean()},
                  {"validation/total_reward/mean", score.mean()},
                  {"validation/avg_length", length.mean()},
                  {"validation/pass_k", passed.mean()}};
  metrics.merge(reward_details(groups, "validation/"));
  return metrics;
}

void add_throughput(Metrics& metrics, const RunConfig& config, int64_t ranks) {
  const auto seconds = [&](const std::string& phase) {
    return metrics.at("timing/train/" + phase);
  };
  const auto rate = [&](const std::string& name, double amount, double time, int64_t sharers) {
    if (time > 0) metrics["performance/" + name] = amount / time / static_cast<double>(sharers);
  };
  const double tokens = metrics.at("train/total_num_tokens");
  const int64_t samples = config.rollout.samples_per_step();
  for (const auto& [name, amount] :
       {std::pair<std::string, double>{"tokens", tokens}, {"samples", samples}}) {
    rate(name + "_per_sec", amount, seconds("total_step_time"), 1);
    rate(name + "_per_sec_per_gpu", amount, seconds("total_step_time"), ranks);
  }
  if (config.has_sampler()) {
    rate("generation_tokens_per_sec_per_gpu", tokens, seconds("generation"),
         config.parallel.samplers(ranks).size);
  }
  const int64_t trainers = config.parallel.trainers(ranks).size;
  for (const std::string phase : {"policy_and_reference_logprobs", "policy_training"}) {
    rate(phase + "_tokens_per_sec_per_gpu", tokens, seconds(phase), trainers);
  }
  rate("training_worker_group_tokens_per_sec_per_gpu", tokens,
       seconds("policy_and_reference_logprobs") + seconds("policy_training"), trainers);
}

void add_usage(Metrics& metrics, std::span<const Usage> ranks) {
  const auto add = [&](const char* name, int64_t value) {
    metrics[name] = static_cast<double>(value);
  };
  const auto most = [&](int64_t Usage::* bytes) {
    return std::ranges::max(ranks, {}, bytes).*bytes;
  };
  add("memory/peak_bytes", most(&Usage::peak_bytes));
  add("memory/model_state_bytes", most(&Usage::state_bytes));
  add("memory/sampler_weight_bytes", most(&Usage::sampler_weight_bytes));
  if (std::ranges::none_of(ranks, [](const Usage& rank) { return rank.traffic.has_value(); }))
    return;
  Traffic traffic;
  for (const Usage& rank : ranks) traffic = traffic + rank.traffic.value_or(Traffic{});
  add("moe/dispatched_rows", traffic.rows);
  add("moe/cross_domain_rows", traffic.cross_domain_rows);
  add("moe/cross_domain_bytes", traffic.cross_domain_bytes);
  add("moe/dispatch_buffer_bytes", traffic.buffer_bytes);
}

}  // namespace samestep
