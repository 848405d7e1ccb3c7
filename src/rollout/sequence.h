#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "rollout/page_table.h"
#include "rollout/request.h"
#include "rollout/state_slots.h"

namespace samestep {

// A fair-share request's record, which all its sequences share.
struct FairShareState {
  int64_t last_pass = 0;       // In which it last ran, or else arrived.
  int64_t running = 0;         // Of its sequences.
  bool is_recovering = false;  // It lost some pages, and has drawn no token since.
};

// A prompt, or one of its samples, in the scheduler.
struct Sequence {
  std::shared_ptr<const Request> request;
  std::vector<int64_t> samples;  // Those that it stands for: all until the fork, then one.
  Tokens tokens;
  std::vector<float> logprobs;
  int64_t first_version = 0;
  PageTable pages;
  StateSlot state = nullptr;  // Recurrent state after the computed tokens.
  bool is_new = false;        // It has not run, and continues none that has.
  bool is_stale = false;      // Some of its cache was computed by earlier weights.

  std::shared_ptr<FairShareState> fair_share = nullptr;  // Null for the engine's own requests.
  int64_t place = 0;                                     // Among that request's running sequences.
  int64_t granted = 0;                                   // The tokens that it may add to this pass.

  int64_t uncomputed() const { return std::ssize(tokens) - pages.length(); }
};

using Queue = std::deque<std::unique_ptr<Sequence>>;

}  // namespace samestep
