#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "config/run_config.h"
#include "ops/offload.h"

namespace samestep {

class Model;
struct TrainerRank;

// What a rank is doing, and what it has from step to step.
enum class Activity : uint8_t {
  kLoading,
  kSampling,
  kReference,
  kTraining,
  kUpdate,
  kRefit,
  kSaving
};
enum class Holding : uint8_t { kWeights, kReference, kGradients, kOptimizer, kSamplerWeights };

// Whether a rank with so many bytes of holdings keeps only what it is using on its device.
bool offloads(const RunConfig& config, int64_t held_bytes, std::optional<int64_t> device_bytes);
// `samestep plan` asks these two as well.
bool is_resident(Holding holding, Activity activity, const RunConfig& config, bool offloads);
// Whether the sampler never reads its weights between a training pass and the next refit.
bool can_drop_sampler_weights(const RunConfig& config);

// Moves a rank's holdings off its device and back, as it goes from one activity to another.
class Residency {
 public:
  // Either may be null. `sampled` is a model of the sampler's own. All trainers make theirs
  // together.
  Residency(const RunConfig& config, TrainerRank* training, const Model* sampled);

  bool offloads() const { return offloads_; }
  void begin(Activity activity);
  // After these succeed, the gradients are zero, and the sampler's weights whole.
  void note_update() { has_gradients_ = false; }
  void note_refit() { has_sampler_weights_ = true; }

 private:
  std::vector<Tensor> tensors_of(Holding holding) const;
  Offload::Contents contents_of(Holding holding) const;

  const RunConfig& config_;
  TrainerRank* training_;
  const Model* sampled_;
  bool offloads_ = false;
  std::optional<Activity> activity_;
  std::array<Offload, 5> by_holding_;
  bool has_gradients_ = false;
  bool has_sampler_weights_ = true;
};

}  // namespace samestep
