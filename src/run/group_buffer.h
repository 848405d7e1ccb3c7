#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "config/run_config.h"
#include "rollout/episode_settings.h"
#include "run/edge.h"
#include "train/prompt_ledger.h"

namespace samestep {

// A prompt that may start sampling. The last three members select its random stream.
struct Admission {
  Prompt prompt;
  int64_t rollout = 0;  // Its step under the in_order sampler, or else its batch.
  int64_t attempt = 0;  // Which of that step's batches it is in, under dynamic sampling.
  int64_t index = 0;    // In its batch.
};

// Decides which prompt is sampled next, which groups a step trains on, and which are dropped. It
// does no sampling itself, and is not thread-safe. docs/gpus.md has its rules.
class GroupBuffer {
 public:
  enum class State : uint8_t { kWaiting, kSampling, kReady, kTaken, kDropped };

  struct Slot {
    Admission admission;
    State state = State::kWaiting;
    DropReason reason = {};
    int64_t version = 0;        // Of the weights that it began on.
    PendingGroup pending = {};  // Its group is here until it is taken.
  };

  // `step` steps have been trained.
  GroupBuffer(const RunConfig& config, PromptLedger ledger, int64_t step);

  // Call it once the samplers have the last step's weights. Prompts may then run ahead by the lag.
  void open_step();
  // Without `may_begin_rollout`, it only gives prompts of a rollout that is under way.
  std::optional<Admission> admit(int64_t version, bool may_begin_rollout);
  void deliver(PendingGroup pending);

  bool can_take() const { return !choose().empty(); }
  // Some or all of the groups that the step lacks, or none if too few are ready.
  std::vector<Group> take();
  // Call it once the step has its groups. Returns their slots, and those that were dropped.
  std::vector<Slot> close_step();

  DataCursor cursor() const { return ledger_.cursor(); }
  // The groups that are ready or taken.
  int64_t finished() const { return count(State::kReady) + count(State::kTaken); }

 private:
  bool is_in_order() const { return async_.sampler == SamplerKind::kInOrder; }
  int64_t count(State state) const { return counts_[static_cast<size_t>(state)]; }
  void move_to(Slot& slot, State state);
  void drop(Slot& slot, DropReason reason);
  void drop_if_too_old(Slot& slot);

  bool has_room(int64_t rollout) const;
  bool draw_in_order(bool may_begin_rollout);
  bool draw_for_pool();
  bool recall_too_old();
  void add(const Admission& admission);
  void refuse_more_batches(int64_t batches, int64_t kept) const;
  std::vector<int64_t> eligible() const;
  std::vector<int64_t> choose() const;

  const RunConfig& config_;
  const AsyncConfig& async_;
  const int64_t per_step_;
  PromptLedger ledger_;
  std::map<int64_t, Slot> slots_;  // By id, which is the order in which they are drawn.
  Counts counts_ = Counts(5);      // By state.
  std::deque<int64_t> waiting_;
  int64_t step_;     // The step that is being filled.
  int64_t horizon_;  // The last step that prompts may begin for.
  // For the in_order sampler: the newest rollout, its batches so far, and the groups it has kept.
  struct {
    int64_t step;
    int64_t attempts;
    int64_t kept;
  } newest_;
  int64_t without_signal_ = 0;  // Groups with equal rewards since the last step.
};

}  // namespace samestep
