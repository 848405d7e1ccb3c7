#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "parallel/layout.h"
#include "train/commands.h"
#include "train/config.h"
#include "train/packing.h"

// The learner's passes over samples. Each packs them, sends them to the replicas in rounds, and
// sums the results. The heartbeat comes between rounds, when no rank is in a collective.
namespace samestep {

class Trainer;

// The trainer's ranks, as the learner sees them.
struct TrainerGroup {
  // One rank, in this process.
  static TrainerGroup alone(const Trainer& trainer);

  Place place;
  // Takes a command for each replica, and returns a result from each rank.
  std::function<std::vector<PassResult>(std::vector<PassCommand>)> run;
  std::function<double(const UpdateCommand&)> update;
};

struct BatchTotals {
  LossTotals loss;
  ExpertLoad load;
  std::optional<double> balance_loss;  // The layers' mean, without its coefficient.

  BatchTotals& operator+=(const BatchTotals& other);
};

// Fills each sample's old, reference or teacher logprobs.
void compute_logprobs(const TrainerGroup& trainers, PassKind kind,
                      std::span<const SampleRef> samples, const TrainerConfig& config,
                      const Heartbeat& heartbeat);

// The largest difference between the policy's logprobs and the sampler's, for a group that was
// drawn with this filter. It overwrites the old logprobs.
double measure_gap(const TrainerGroup& trainers, Group& group, const SamplingFilter& filter,
                   const TrainerConfig& config, const Heartbeat& heartbeat);

// The objective's loss, without a gradient.
LossTotals measure_loss(const TrainerGroup& trainers, std::span<const SampleRef> samples,
                        const TrainerConfig& config, const Heartbeat& heartbeat);

// Accumulates the gradient of one optimizer batch, or of a part that may end it, and gives old
// logprobs to samples that lack them.
BatchTotals accumulate_gradient(const TrainerGroup& trainers, std::span<const SampleRef> samples,
                                const TrainerConfig& config, const Objective& objective,
                                const Heartbeat& heartbeat, bool ends_update = true);

}  // namespace samestep
