#include "run/group_buffer.h"

#include <algorithm>
#include <limits>

#include "core/error.h"

namespace samestep {
namespace {

using SlotIterator = std::map<int64_t, GroupBuffer::Slot>::const_iterator;

bool is_too_old(int64_t version, int64_t step, const AsyncConfig& async) {
  return async.sampler == SamplerKind::kWindowed &&
         step - 1 - version > async.max_trajectory_age_steps;
}

// Finds the first group that must wait for one that is still being sampled.
SlotIterator first_held_up(SlotIterator begin, SlotIterator end, const RunConfig& config) {
  const auto straggler = std::find_if(begin, end, [](const auto& entry) {
    const GroupBuffer::State state = entry.second.state;
    return state == GroupBuffer::State::kWaiting || state == GroupBuffer::State::kSampling;
  });
  if (straggler == end) return end;
  const AsyncConfig& async = config.async_grpo;
  // Which groups are surplus is known only when the whole batch is in.
  if (async.sampler == SamplerKind::kInOrder && config.rollout.use_dynamic_sampling) return begin;
  if (async.is_repeatable()) return straggler;
  if (async.sampler != SamplerKind::kWeightFifo) return end;
  return std::find_if(straggler, end, [&](const auto& entry) {
    return entry.second.version > straggler->second.version;
  });
}

// An agent's turns come without a version, and are no older than their group.
void fill_in_versions(Group& group, int64_t version) {
  for (Sample& sample : group.samples) {
    for (Turn& turn : sample.turns) {
      if (turn.weight_version == kUnknownVersion) turn.weight_version = version;
    }
  }
}

}  // namespace

GroupBuffer::GroupBuffer(const RunConfig& config, PromptLedger ledger, int64_t step)
    : config_(config),
      async_(config.async_grpo),
      per_step_(config.rollout.num_prompts_per_step),
      ledger_(std::move(ledger)),
      step_(step + 1),
      horizon_(step),
      newest_{step, 0, per_step_} {}

void GroupBuffer::move_to(Slot& slot, State state) {
  --counts_[static_cast<size_t>(std::exchange(slot.state, state))];
  ++counts_[static_cast<size_t>(state)];
}

void GroupBuffer::drop(Slot& slot, DropReason reason) {
  slot.reason = reason;
  move_to(slot, State::kDropped);
}

void GroupBuffer::drop_if_too_old(Slot& slot) {
  if (slot.state == State::kReady && is_too_old(slot.version, step_, async_)) {
    drop(slot, DropReason::kTooOld);
  }
}

void GroupBuffer::open_step() {
  const int64_t steps_after = config_.max_num_steps - step_;
  // The windowed sampler runs ahead freely, and drops what has grown too old. Colocated samplers
  // cannot overlap with training, so they would gain nothing by that.
  const bool runs_free =
      async_.sampler == SamplerKind::kWindowed && !config_.parallel.is_colocated();
  horizon_ =
      step_ + (runs_free ? steps_after : std::min(steps_after, async_.max_trajectory_age_steps));
}

std::optional<Admission> GroupBuffer::admit(int64_t version, bool may_begin_rollout) {
  // This happens between a step and its refit. A prompt that began now could only be dropped.
  if (is_too_old(version, step_, async_)) return std::nullopt;
  if (waiting_.empty() && !(is_in_order() ? draw_in_order(may_begin_rollout) : draw_for_pool())) {
    return std::nullopt;
  }
  Slot& slot = slots_.at(waiting_.front());
  if (!has_room(slot.admission.rollout)) return std::nullopt;
  waiting_.pop_front();
  slot.version = version;
  move_to(slot, State::kSampling);
  return slot.admission;
}

bool GroupBuffer::has_room(int64_t rollout) const {
  constexpr int64_t kAny = std::numeric_limits<int64_t>::max();
  const int64_t in_flight = count(State::kSampling);
  if (in_flight >= async_.max_inflight_prompts.value_or(kAny)) return false;
  const bool fits = in_flight + count(State::kReady) < async_.max_buffered_rollouts.value_or(kAny);
  if (is_in_order()) return fits || rollout == step_;  // Nothing else could make room for it.
  return fits && step_ + (in_flight + finished()) / per_step_ <= horizon_;
}

bool GroupBuffer::draw_in_order(bool may_begin_rollout) {
  // Under dynamic sampling, where the next step's prompts start depends on this one's rewards.
  const bool is_dynamic = config_.rollout.use_dynamic_sampling;
  if ((is_dynamic || !async_.max_inflight_prompts) && count(State::kSampling) > 0) return false;
  if (ledger_.prompts_left() < config_.rollout.prompts_per_batch()) return false;
  if (is_dynamic && newest_.kept < per_step_) {
    refuse_more_batches(newest_.attempts, newest_.kept);
  } else if (may_begin_rollout && newest_.step < horizon_) {
    newest_ = {newest_.step + 1, 0, 0};
  } else {
    return false;
  }
  for (int64_t index = 0; const Prompt& prompt : ledger_.draw())
    add({prompt, newest_.step, newest_.attempts, index++});
  ++newest_.attempts;
  return true;
}

bool GroupBuffer::draw_for_pool() {
  if (!has_room(0)) return false;
  if (ledger_.prompts_left() == 0) return recall_too_old();
  const int64_t batch = config_.rollout.prompts_per_batch();
  if (finished() < per_step_) refuse_more_batches(without_signal_ / batch, finished());
  for (const Prompt& prompt : ledger_.draw()) {
    const int64_t ordinal = ledger_.ordinal_of(prompt.id);
    add({prompt, ordinal / batch + 1, 0, ordinal % batch});
  }
  return true;
}

// Once the data has run out, prompts are sampled again rather than dropped, if that fills a step.
bool GroupBuffer::recall_too_old() {
  const int64_t lacking = per_step_ - finished();
  if (lacking <= 0 || count(State::kSampling) > 0) return false;
  std::vector<int64_t> ids;
  for (const auto& [id, slot] : slots_) {
    if (slot.state == State::kDropped && slot.reason == DropReason::kTooOld) ids.push_back(id);
  }
  if (std::ssize(ids) < lacking) return false;
  waiting_.assign(ids.begin(), ids.begin() + lacking);
  for (const int64_t id : waiting_) move_to(slots_.at(id), State::kWaiting);
  return true;
}

void GroupBuffer::add(const Admission& admission) {
  slots_.emplace(admission.prompt.id, Slot{admission});
  waiting_.push_back(admission.prompt.id);
  ++counts_[static_cast<size_t>(State::kWaiting)];
}

void GroupBuffer::refuse_more_batches(int64_t batches, int64_t kept) const {
  if (batches <= config_.rollout.dynamic_sampling_max_gen_batches) return;
  throw RunError("After ", batches, " batches, dynamic sampling has only ", kept, " of ", per_step_,
                 " groups whose rewards differ. Raise grpo.dynamic_sampling_max_gen_batches, or "
                 "use prompts of middling difficulty");
}

void GroupBuffer::deliver(PendingGroup pending) {
  Slot& slot = slots_.at(pending.group.id);
  fill_in_versions(pending.group, slot.version);
  slot.pending = std::move(pending);
  const RolloutConfig& rollout = config_.rollout;
  if (rollout.use_dynamic_sampling && !has_signal(slot.pending.group, rollout.reward_scaling)) {
    ++without_signal_;
    return drop(slot, DropReason::kEqualRewards);
  }
  if (slot.admission.rollout == newest_.step) ++newest_.kept;
  move_to(slot, State::kReady);
  drop_if_too_old(slot);
}

// The ready groups that this step may have now, oldest first.
std::vector<int64_t> GroupBuffer::eligible() const {
  const auto is_for_a_later_step = [&](const auto& entry) {
    return is_in_order() && entry.second.admission.rollout != step_;
  };
  const auto end_of_step = std::ranges::find_if(slots_, is_for_a_later_step);
  const auto end = first_held_up(slots_.begin(), end_of_step, config_);
  std::vector<int64_t> ids;
  for (auto it = slots_.begin(); it != end; ++it) {
    if (it->second.state == State::kReady) ids.push_back(it->first);
  }
  return ids;
}

std::vector<int64_t> GroupBuffer::choose() const {
  const int64_t lacking = per_step_ - count(State::kTaken);
  const int64_t least = std::min(async_.min_groups_for_streaming_train.value_or(lacking), lacking);
  if (count(State::kReady) < least) return {};
  std::vector<int64_t> ids = eligible();
  if (std::ssize(ids) < least) return {};
  if (async_.sample_freshest_first)
    std::ranges::stable_sort(ids, std::greater(),
                             [&](int64_t id) { return slots_.at(id).version; });
  // How a step is split changes how its gradient rounds, so timing must not decide that either.
  ids.resize(std::min(std::ssize(ids), async_.is_repeatable() ? least : lacking));
  return ids;
}

std::vector<Group> GroupBuffer::take() {
  std::vector<Group> groups;
  for (const int64_t id : choose()) {
    Slot& slot = slots_.at(id);
    move_to(slot, State::kTaken);
    groups.push_back(std::move(slot.pending.group));
  }
  return groups;
}

std::vector<GroupBuffer::Slot> GroupBuffer::close_step() {
  std::vector<Slot> settled;
  for (auto it = slots_.begin(); it != slots_.end();) {
    Slot& slot = it->second;
    if (is_in_order() && slot.admission.rollout != step_) break;
    if (is_in_order() && slot.state == State::kReady) drop(slot, DropReason::kSurplus);
    if (slot.state != State::kTaken && slot.state != State::kDropped) {
      ++it;
      continue;
    }
    ledger_.settle(it->first);
    --counts_[static_cast<size_t>(slot.state)];
    settled.push_back(std::move(slot));
    it = slots_.erase(it);
  }
  ++step_;
  without_signal_ = 0;
  for (auto& [id, slot] : slots_) drop_if_too_old(slot);
  return settled;
}

}  // namespace samestep
