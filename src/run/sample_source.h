#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "run/edge.h"
#include "train/prompt_ledger.h"

namespace samestep {

// What became of the rows on the way to a step.
struct StepResult {
  Metrics metrics;
  DataCursor cursor;
  std::vector<Dropped> dropped;
  std::optional<std::string> warning;  // For the user, if the step could teach nothing.
};

// Where the training loop gets its groups. For each step it calls `take` until it has enough, then
// `close_step`, then `refit`.
class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual const DataOrder& order() const = 0;
  // An upper bound, as rows may be dropped.
  virtual int64_t steps_left(const DataCursor& cursor) const = 0;

  // Says where the run stands, once the trainer has its weights.
  virtual void begin(int64_t step, const DataCursor& cursor) = 0;
  // Some or all of the groups that the step lacks. None if the data has run out.
  virtual std::vector<Group> take(const Heartbeat& heartbeat) = 0;
  virtual StepResult close_step(std::span<const Group> groups) = 0;
  // Has the source use the weights of the step that was just trained, and returns its timings. An
  // error from the heartbeat or a sampler is held back, so that the step can still be saved.
  virtual Metrics refit(int64_t step, const Heartbeat& heartbeat) = 0;
  // With those weights.
  virtual Metrics validate(const Task& task, const Heartbeat& heartbeat) = 0;
  // Ends any work in the background.
  virtual void abandon() = 0;
};

}  // namespace samestep
