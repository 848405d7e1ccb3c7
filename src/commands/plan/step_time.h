// Predicts the time of a step from its work and the hardware's stated figures.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "commands/plan/step_work.h"

namespace samestep {

// Seconds, by what they are spent on. No overlap is assumed, except that a decode pass takes the
// longer of its arithmetic and its reading.
struct Seconds {
  double compute = 0;
  double memory = 0;
  double link = 0;
  double network = 0;
  double host = 0;
  double calls = 0;

  double total() const { return compute + memory + link + network + host + calls; }
  Seconds operator+(const Seconds& other) const;
  Seconds operator*(double times) const;
};

struct StepTime {
  std::vector<std::pair<std::string, Seconds>> phases;
  double seconds = 0;  // Less than their sum if the sampler works ahead.
  double calls = 0;    // The collectives that one rank makes.
};

// The job's hardware must be known.
StepTime predict_step_time(const Job& job, const ClusterState& state, const StepPasses& step);

}  // namespace samestep
