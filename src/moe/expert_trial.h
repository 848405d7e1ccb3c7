#pragma once

#include <cstdint>
#include <vector>

#include "ops/backend.h"

namespace samestep {

// Random weights for a layer of experts, which take as much memory as real ones.
ExpertWeights random_experts(const Backend& ops, const ExpertShape& shape, WeightFormat format,
                             int64_t seed);

// Random batches of one size, on which tiles are tried.
class ExpertTrial {
 public:
  // `known` gives the output that all other tiles must match.
  ExpertTrial(const Backend& ops, const ExpertShape& shape, const ExpertWeights& weights,
              int64_t tokens, const ExpertTiles& known, int64_t seed);

  // The mean time of a forward pass. Throws a RunError if a bit of its output is not as expected.
  double seconds(const ExpertTiles& tiles) const;

  // How long a call of `seconds` takes, roughly.
  double cost() const { return cost_; }
  int64_t batches() const { return std::ssize(inputs_); }
  int64_t most_rows_of_an_expert() const;

 private:
  struct Input {
    Routes routes;
    Tensor expected;
  };

  const Backend& ops_;
  const ExpertWeights& weights_;
  Tensor x_;
  std::vector<Input> inputs_;
  double cost_ = 0;
};

}  // namespace samestep
