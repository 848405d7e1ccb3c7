#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "model/batch_layout.h"
#include "rollout/fair_share.h"
#include "rollout/request.h"
#include "rollout/route_log.h"
#include "rollout/sequence.h"

namespace samestep {

// One forward pass, and the tokens to draw from it.
struct Work {
  BatchLayout batch;
  std::vector<Draw> draws;
};

// What the cache holds besides keys and values, and whether it survives a weight update.
struct CacheExtras {
  bool recurrent_state = false;
  int64_t route_ids_per_token = 0;
  bool outlasts_updates = false;
  int64_t window = 0;  // Of the layers that have one.
};

struct SchedulerCounts {
  int64_t computed_tokens = 0;
  int64_t preemptions = 0;
};

// Continuous batching over a paged KV cache. It touches no tensors.
//
// A request starts as one sequence, and forks into its samples once its prompt is computed. The
// oldest sequence has first claim on pages, and a preempted one is recomputed later. A finished one
// may be parked with its pages and state, until a prompt continues it or its memory is needed. A
// server's requests get fair shares (fair_share.h).
class Scheduler {
 public:
  explicit Scheduler(const SamplerLimits& limits, const CacheExtras& extras = {});

  CacheSize cache_size() const;
  int64_t state_slots() const { return states_.capacity(); }
  RouteLog& routes() { return routes_; }
  const SchedulerCounts& counts() const { return counts_; }
  bool idle() const { return running_.empty() && waiting_.empty(); }

  // The prompt must leave room for a token, and there must be at least one key.
  void submit(Request request);
  void cancel(int64_t request_id);
  void abandon_all();
  // The cache has lost its contents. Sequences in flight will be computed again.
  void lose_cache();

  // Each step is: plan, run the model and log its routes, accept the drawn tokens. A new weight
  // version invalidates the cache, but with `outlasts_updates` running sequences keep theirs.
  Work plan(int64_t weight_version);
  std::vector<Completion> accept(std::span<const DrawnToken> drawn);

 private:
  struct Need {
    int64_t pages = 0;
    int64_t recent_pages = 0;
    int64_t states = 0;

    Need operator+(const Need& other) const {
      return {pages + other.pages, recent_pages + other.recent_pages, states + other.states};
    }
  };

  void change_weights();
  void fill(Work& work, Room room);
  bool admit_next();
  void admit_fairly(Room room);
  bool admit_fairly(std::unique_ptr<Sequence>& next);
  bool take_cached(Sequence& sequence);
  void give_back_cached(Sequence& sequence, bool was_parked);
  Queue::iterator find_parked(const Tokens& tokens);
  void park(std::unique_ptr<Sequence> sequence);
  Need to_compute(const Sequence& sequence, int64_t tokens) const;
  bool has_memory(const Need& need);
  bool has_memory_to_start(const Sequence& next);
  void forget_contexts();
  void preempt_newest();
  bool make_room(size_t index, int64_t tokens);
  void schedule(Sequence& sequence, int64_t tokens, Work& work);
  SequenceTree move_state(Sequence& sequence, int64_t row, int64_t rows);
  std::optional<Finish> append(Sequence& sequence, DrawnToken drawn) const;
  Completion completion_of(const Sequence& sequence, std::optional<Finish> finish) const;

  SamplerLimits limits_;
  bool outlasts_updates_;
  PagePools pools_;
  StatePool states_;
  RouteLog routes_;
  std::vector<StateSlot> being_read_;  // States that the planned pass reads.
  Queue waiting_;
  Queue running_;  // In the order of their claims on pages.
  Queue parked_;   // Oldest first.
  int64_t passes_ = 0;
  int64_t weight_version_ = 0;
  SchedulerCounts counts_;
};

}  // namespace samestep
