// A run that is to be planned, and the work that its steps do at their longest.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "config/run_config.h"
#include "core/types.h"
#include "model/architecture.h"
#include "model/lora_targets.h"
#include "parallel/layout.h"

namespace samestep {

// What one rank sustains, in FLOP/s and bytes a second.
struct Hardware {
  double flops = 0;
  double memory = 0;
  double link = 0;     // Within its domain.
  double network = 0;  // To other domains.
  double host = 0;     // Between a GPU and its host.
  double call_seconds = 0;
};

// What the edge knows and the recipe does not say.
struct Facts {
  std::optional<int64_t> memory_bytes_per_rank;  // The ranks of a host pool theirs, on CPUs.
  int64_t runtime_bytes = 0;                     // Taken before any weight is.
  int64_t shortest_prompt_tokens = 1;
  std::optional<int64_t> longest_prompt_tokens;  // Without a sampler, of a whole sequence.
  std::optional<int64_t> validation_prompts;
  bool episodes = false;        // A sample may go on over turns, up to the length limit.
  std::string micro_batch_key;  // The recipe key that decides train_mb_tokens.
  std::string lora_section;     // Where the recipe would enable LoRA.
  std::optional<Hardware> hardware;
};

struct RankState;

struct Job {
  RunConfig config;
  std::shared_ptr<const Architecture> model;
  int64_t ranks = 1;
  int64_t ranks_on_host = 1;
  Facts facts;
  ParallelConfig asked = {};                      // Before settle_layouts.
  std::vector<AdapterShape> named_adapters = {};  // Which LoRA would go on training.
  std::shared_ptr<const Architecture> teacher_model = {};
  std::shared_ptr<const RankState> teacher = {};  // Its share on the last rank.

  bool on_cpu() const { return config.device == "cpu"; }
  // Whether a rank samples, given whether it trains.
  bool samples_on(bool trains) const {
    return config.has_sampler() && (!trains || config.parallel.is_colocated());
  }
  const TrainerConfig& trainer_config() const { return config.learner.trainer; }

  // The last rank of each role, which has the largest share where shares are uneven.
  Place trainer(int64_t stage = 0) const;
  Place sampler() const;
  // The same run with the teacher in the policy's place, to cost its weights and forward passes.
  Job of_teacher() const;
};

// The prompt and the samples that give a group its most tokens, and the longest lone sequence.
struct Lengths {
  int64_t prompt;
  int64_t generated;
  int64_t sequence;
};
Lengths longest_lengths(const Job& job);

// The size of one forward pass.
struct PassSize {
  int64_t rows = 0;  // Of a replica, whose context ranks share them.
  int64_t head_rows = 0;
  int64_t count = 1;  // Such passes that a replica makes for one optimizer batch.
};

// The largest that packing makes under a budget of rows.
PassSize largest_micro_batch(const Job& job, int64_t budget);

}  // namespace samestep
