#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "checkpoint/provenance.h"
#include "parallel/cluster.h"
#include "rollout/request.h"
#include "rollout/task.h"

namespace samestep {

class Service;

enum class DropReason : uint8_t {
  kEqualRewards,  // This and the next are dynamic sampling's.
  kSurplus,
  kTooOld,
};

// A prompt that was sampled, and will never be trained on.
struct Dropped {
  int64_t row = 0;
  DropReason reason = {};
};

// Receives a run's metrics, rollouts and messages. By default it ignores them.
class Observer {
 public:
  virtual ~Observer() = default;
  // Called before the step's checkpoint appears, so a resumed run never misses a step's record.
  // Step 0 is the validation before training. A late validation comes as a second call for the
  // latest step, and adds to its record.
  virtual void on_step(int64_t /*step*/, const Metrics& /*metrics*/) {}
  // Asked after each step. The run then saves and ends.
  virtual bool wants_stop() { return false; }
  // The samplers have got the weights of this step, and have not yet used them.
  virtual void on_refit(int64_t /*step*/) {}
  virtual void on_rollouts(int64_t /*step*/, std::span<const Group> /*groups*/) {}
  virtual void on_dropped(int64_t /*step*/, std::span<const Dropped> /*prompts*/) {}
  virtual void on_progress(const std::string& /*phase*/, int64_t /*done*/, int64_t /*total*/) {}
  virtual void on_notice(const std::string& /*text*/) {}
};

// What a run needs from outside the engine. All of it must outlive the run.
struct Edge {
  Cluster cluster;
  Task train;
  std::optional<Task> validation;
  Observer* observer = nullptr;
  Service* service = nullptr;        // It is answered during rollouts and validation.
  Provenance* provenance = nullptr;  // Without it, resuming compares only the recipe and the model.
  Detokenizer detokenize;            // For stop strings.
  // Adds a tokenizer's files to an exported model's folder.
  std::function<void(const std::filesystem::path&)> save_tokenizer;
};

}  // namespace samestep
