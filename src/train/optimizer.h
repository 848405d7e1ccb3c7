#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <vector>

#include "model/files/parameter_reader.h"
#include "model/files/parameter_writer.h"
#include "model/lora_config.h"
#include "model/model.h"
#include "train/config.h"
#include "train/gradients.h"
#include "train/refit.h"

namespace samestep {

// Whether a rank that alone holds this weight keeps its master split, as AdamWState describes.
bool can_split_master(const Parameter& parameter, const Slice& slice, const OptimizerConfig& config,
                      Precision precision);

// AdamW over FP32 master weights, sharded as in ZeRO: each master, with its moments and gradient,
// is owned by one of the ranks that hold its weight. The model must be refitted after the masters
// change. Ranks load on their own, but must step, refit and save together.
class Optimizer {
 public:
  static constexpr int64_t kMoments = 2;  // In FP32.

  Optimizer(Model& model, OptimizerConfig config);

  // With fresh moments. Under LoRA only the adapters have masters, so the model must have its own.
  void load_pretrained(const ModelSource& source);
  // Replaces load_pretrained when a LoRA run begins a new adapter.
  void start_adapters(const LoraConfig& config);
  // With `updates` at 0, the moments are neither read nor written.
  void load_state(const std::filesystem::path& folder, int64_t updates);
  void save_state(const std::filesystem::path& folder, int64_t updates) const;
  ParameterReader saved_masters(const std::filesystem::path& folder) const;
  // Writes the weights that the model computes with, under their Hugging Face names, and the
  // passenger tensors of the given files, if any.
  void export_weights(const std::filesystem::path& folder, const TensorFiles* passengers) const;

  // Divides the accumulated gradient by `denominator`, clips it, applies it and zeroes it. The
  // schedules are read at `rollout`. Returns the norm before clipping; if that is not finite, it
  // throws and changes nothing.
  double step(double denominator, int64_t rollout);
  // For a vector that has no gradient. `change` is the whole of it.
  void add_to_master(ParameterId id, const Tensor& change);

  // Brings the model up to date, if the masters have changed.
  void refit();
  bool is_refit_due() const { return refit_due_; }

  Gradients& gradients() { return gradients_; }
  // Of the masters and moments.
  std::vector<Tensor> tensors() const;
  int64_t updates() const { return updates_; }
  // Flat FP32, of the boxes that this rank owns. Either may be a copy. The second is quicker, and
  // only rounds to the same weights.
  Tensor master(ParameterId id) const;
  Tensor weight_source(ParameterId id) const;
  int64_t state_bytes() const { return bytes_in(tensors()) + bytes_in(gradients_.tensors()); }

 private:
  Optimizer(Model& model, OptimizerConfig config, const Placements& placements);

  const Boxes& own_boxes(ParameterId id) const { return owned_[id][model_.mesh().place.rank]; }
  void fill_master(ParameterId id, const std::function<void(const Tensor&)>& fill);
  double gradient_norm() const;

  Model& model_;
  OptimizerConfig config_;
  std::vector<Placement> owned_;
  Gradients gradients_;
  Refit refit_;
  ParameterWriter writer_;
  std::vector<AdamWState> states_;
  int64_t updates_ = 0;
  bool refit_due_ = false;
};

}  // namespace samestep
