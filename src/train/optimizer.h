#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "model/model.h"
#include "train/config.h"

namespace samestep {

class TensorFiles;

// AdamW over FP32 masters. It gives the model's weights their gradient buffers, and the model
// computes with the masters as they were at the last refit.
class Optimizer {
 public:
  Optimizer(Model& model, OptimizerConfig config);

  // From a Hugging Face folder, with fresh moments.
  void load_pretrained(const std::filesystem::path& folder);
  // With `updates` at 0, the moments are neither read nor written.
  void load_state(const std::filesystem::path& folder, int64_t updates);
  void save_state(const std::filesystem::path& folder, int64_t updates) const;
  // Writes the weights that the model computes with, under their Hugging Face names, and the
  // passenger tensors of the given files, if any.
  void export_weights(const std::filesystem::path& folder, const TensorFiles* passengers) const;

  // Divides the accumulated gradient by `denominator`, clips it, applies it and zeroes it. The
  // schedules are read at `rollout`. Returns the norm before clipping; if that is not finite, it
  // throws and changes nothing.
  double step(double denominator, int64_t rollout);
  // For a parameter that has no gradient.
  void add_to_master(ParameterId id, const Tensor& change);
  // Repacks the model's weights, if the masters have changed.
  void refit();

  int64_t updates() const { return updates_; }
  const Tensor& master(ParameterId id) const { return states_[id].master; }

 private:
  void read(Tensor AdamWState::* field, const std::filesystem::path& folder,
            const std::string& stem);
  void write(Tensor AdamWState::* field, const std::filesystem::path& folder,
             const std::string& stem) const;
  void begin(int64_t updates);
  double gradient_norm() const;

  Model& model_;
  OptimizerConfig config_;
  std::vector<AdamWState> states_;
  int64_t updates_ = 0;
  bool refit_due_ = false;
};

}  // namespace samestep
