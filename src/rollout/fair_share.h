// How a server's requests share the forward passes, so that none waits for a much larger one.
//
// Running requests are scheduled round-robin. A sequence keeps its pages while it is left out, so
// that costs nothing. But the cache is sized for one batch, so only a little over a batch of
// similar requests is admitted. Otherwise a flood, such as Gym's, would evict its own work.
#pragma once

#include <cstdint>
#include <limits>

#include "rollout/sequence.h"

namespace samestep {

// A share of one forward pass.
struct Room {
  int64_t sequences = 0;
  int64_t tokens = 0;
};

// What the engine's own requests leave of a pass, but at least a quarter.
Room room_to_share(Room whole, const Queue& running, const Queue& waiting);

// Sets each sequence's `place`, and each request's count of running sequences.
void count_places(const Queue& running, const Queue& waiting);

// Shares sequences equally among running requests, and tokens among those sequences, as far as they
// can use them. Sets each sequence's `granted`, and returns the total.
Room share_tokens(const Queue& running, Room room, int64_t pass);

// Finds the tail of the queue that must give up its pages for the newcomer.
Queue::iterator find_yielding(Queue& running, const Sequence& newcomer);

// Decides which waiting sequences may start before one pass. Ask it in queue order.
class AdmissionGate {
 public:
  AdmissionGate(const Queue& running, Room room);

  bool is_open_to(const Sequence& next);
  // Notes that `next` waits for memory. Only a much smaller request may then overtake it.
  void leave_waiting(const Sequence& next);

 private:
  static constexpr int64_t kNone = std::numeric_limits<int64_t>::max();

  bool may_overtake(int64_t size) const;
  bool has_sequence_slot(int64_t size) const;
  bool has_tokens(int64_t prompt) const;

  const Queue& running_;
  Room room_;
  int64_t largest_running_ = 0;
  // The smallest request that was refused for each reason. Larger ones need no check.
  int64_t without_memory_ = kNone;
  int64_t without_slot_ = kNone;
  int64_t without_tokens_ = kNone;
};

}  // namespace samestep
