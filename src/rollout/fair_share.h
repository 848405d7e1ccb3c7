// How a server's requests share the passes, so that none waits for a much larger one to finish.
//
// Those that are running take turns. A sequence keeps its pages while it sits out, so that costs
// nothing. But the cache is sized for one batch, so little more than a batch of like requests run
// at once. Otherwise a flood of them, such as Gym's rollouts, would evict each other's work.
#pragma once

#include <cstdint>
#include <limits>

#include "rollout/sequence.h"

namespace samestep {

// Some of a pass.
struct Room {
  int64_t sequences = 0;
  int64_t tokens = 0;
};

// What the engine's own requests leave of a pass, but at least a quarter.
Room room_to_share(Room whole, const Queue& running, const Queue& waiting);

// Sets each sequence's `place`, and each request's count of running sequences.
void count_places(const Queue& running, const Queue& waiting);

// Gives the running requests equally many sequences, and the sequences equally many tokens, as far
// as they can use them. Sets each sequence's `turn`, and returns what they add up to.
Room share_tokens(const Queue& running, Room room, int64_t pass);

// Where the sequences at the end of the queue begin that are to give up their pages for this one.
Queue::iterator find_yielding(Queue& running, const Sequence& newcomer);

// Decides which waiting sequences may start before one pass. It is asked in their order.
class AdmissionGate {
 public:
  AdmissionGate(const Queue& running, Room room);

  bool is_open_to(const Sequence& next);
  // It waits for memory, which only a much smaller request may then take first.
  void leave_waiting(const Sequence& next);

 private:
  static constexpr int64_t kNone = std::numeric_limits<int64_t>::max();

  bool may_overtake(int64_t size) const;
  bool has_seat(int64_t size) const;
  bool has_tokens(int64_t prompt) const;

  const Queue& running_;
  Room room_;
  int64_t largest_running_ = 0;
  // The smallest that lacked each thing. Nothing larger need be considered.
  int64_t without_memory_ = kNone;
  int64_t without_seat_ = kNone;
  int64_t without_tokens_ = kNone;
};

}  // namespace samestep
