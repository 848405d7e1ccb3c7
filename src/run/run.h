#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "config/run_config.h"
#include "run/edge.h"

namespace samestep {

enum class Ending : uint8_t {
  kDone,
  kOutOfTime,  // Saved ahead of must_save_by_seconds. Run again to go on.
  kSignalled,
  kAsked,  // By the Observer, before the last step.
};

struct Outcome {
  Ending ending = Ending::kDone;
  int signal = 0;
  int64_t step = 0;
  std::optional<std::filesystem::path> checkpoint;
  std::string cause = {};  // Why a finished run ended, as a sentence.
};

// A training run, on rank 0. This header is free of tensors, so that it is quick to include.
class Run {
 public:
  // Checks every input, and loads the newest checkpoint or else the pretrained model. Throws an
  // InputError before it has changed any file.
  Run(RunConfig config, Edge edge);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  // The steps already taken, and the most that there will be.
  int64_t step() const;
  int64_t last_step() const;
  // The log_dir that was passed to `train` when the resumed checkpoint was saved.
  std::string log_dir() const;
  std::string kernels() const;
  std::optional<int64_t> saved_step() const;  // Of the newest checkpoint.

  // Call it once. On a signal or a failure, it first tries to save the last complete step.
  Outcome train(const std::string& log_dir = "");

 private:
  class Controller;
  std::unique_ptr<Controller> controller_;
};

// Throws the InputError that a Run would throw for these prompts. It reads no weights.
void check_data(const RunConfig& config, const Edge& edge);

// What every other rank runs, from the same configuration. It returns when rank 0's run ends.
void follow(const RunConfig& config, const Cluster& cluster, Detokenizer detokenize);

}  // namespace samestep
