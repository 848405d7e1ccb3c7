#include "run/rollout_metrics.h"

#include <algorithm>
#include <map>

#include "objectives/summary.h"

namespace samestep {
namespace {

using Slot = GroupBuffer::Slot;

bool is_dropped(const Slot& slot) { return slot.state == GroupBuffer::State::kDropped; }
bool is_too_old(const Slot& slot) { return is_dropped(slot) && slot.reason == DropReason::kTooOld; }

// Scoring counts only where sampling does not hide it. A step's batches follow one another.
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

// With those that dynamic sampling passed over, in the order in which they were drawn.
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

}  // namespace samestep
