#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "rl/sample.h"

namespace samestep {

// Scored groups on their way from the rollouts to the trainer. It holds one step's worth, in the
// order in which their prompts were drawn.
class TrajectoryStore {
 public:
  explicit TrajectoryStore(int64_t groups_per_step) : capacity_(groups_per_step) {}

  int64_t size() const { return std::ssize(groups_); }
  bool full() const { return size() == capacity_; }

  // A group that comes too late for this step is discarded.
  void add(Group group) {
    if (!full()) groups_.push_back(std::move(group));
  }
  std::vector<Group> drain() { return std::exchange(groups_, {}); }

 private:
  int64_t capacity_;
  std::vector<Group> groups_;
};

}  // namespace samestep
