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

// A prompt that may begin. The last three name its random stream.
struct Admission {
  Prompt prompt;
  int64_t rollout = 0;  // In order, the step that it is for. Otherwise the number of its batch.
  int64_t attempt = 0;  // Which of that step's batches it is in, under dynamic sampling.
  int64_t index = 0;    // In its batch.
};

// Decides which prompt is sampled next, which groups a step trains on, and which are dropped. It
// only keeps the books, and one thread at a time may call it. docs/deployments.md has its rules.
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

  // The samplers have the weights of the last step, so prompts may run the lag ahead of the next.
  void open_step();
  // Without `may_begin_rollout`, it only gives prompts of a rollout that is under way.
  std::optional<Admission> admit(int64_t version, bool may_begin_rollout);
  void deliver(PendingGroup pending);

  bool can_take() const { return !choose().empty(); }
  // Some or all of the groups that the step lacks, or none if too few are ready.
  std::vector<Group> take();
  // Once the step has its groups. Gives up their slots and those that were dropped on the way.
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
  int64_t step_;     // That is being filled.
  int64_t horizon_;  // The last step that prompts may begin for.
  // In order: the newest rollout, its batches so far, and the groups that it has kept.
  struct {
    int64_t step;
    int64_t attempts;
    int64_t kept;
  } newest_;
  int64_t without_signal_ = 0;  // Since the last step.
};

}  // namespace samestep
