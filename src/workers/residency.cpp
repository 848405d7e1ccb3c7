#include "workers/residency.h"

#include "workers/trainer_rank.h"

namespace samestep {
namespace {

constexpr std::array kHoldings{Holding::kWeights, Holding::kReference, Holding::kGradients,
                               Holding::kOptimizer, Holding::kSamplerWeights};

bool is_used(Holding holding, Activity activity, const RunConfig& config) {
  using enum Activity;
  switch (holding) {
    case Holding::kWeights:
      return activity != kSampling || !config.sampler_has_own_model();
    case Holding::kReference:
      return activity == kLoading || activity == kReference;
    case Holding::kGradients:  // A step that is streamed alternates between the two kinds of pass.
      return activity == kReference || activity == kTraining || activity == kUpdate;
    case Holding::kOptimizer:
      return activity == kLoading || activity == kUpdate || activity == kRefit ||
             activity == kSaving;
    case Holding::kSamplerWeights:  // A save comes between a refit and sampling.
      return activity == kSampling || activity == kRefit || activity == kSaving;
  }
  TORCH_INTERNAL_ASSERT(false);
}

}  // namespace

// Below two fifths, there is room enough that the copies would cost more than they gain.
bool offloads(const RunConfig& config, int64_t held_bytes, std::optional<int64_t> device_bytes) {
  return config.parallel.offload.value_or(device_bytes && 5 * held_bytes > 2 * *device_bytes);
}

// Sharded weights would save nothing beside a sampler's whole ones.
bool is_resident(Holding holding, Activity activity, const RunConfig& config, bool offloads) {
  const bool may_leave =
      offloads || (holding == Holding::kSamplerWeights && config.parallel.trainer.shard_weights);
  return !may_leave || is_used(holding, activity, config);
}

bool can_drop_sampler_weights(const RunConfig& config) {
  return !config.lora && config.async_grpo.is_repeatable() && !config.async_grpo.streams();
}

Residency::Residency(const RunConfig& config, TrainerRank* training, const Model* sampled)
    : config_(config), training_(training), sampled_(sampled) {
  if (training == nullptr) return;
  const int64_t allocated = training->optimizer.state_bytes();
  const int64_t weights = training->policy.weight_bytes() + training->policy.bytes_to_load();
  const int64_t held = allocated + weights * (training->reference ? 2 : 1) +
                       (sampled != nullptr ? sampled->bytes_to_load() : 0);
  std::optional<int64_t> room = training->policy.backend().free_device_memory();
  if (room) *room += allocated;
  // Tensor ranks must give up their caches at the same times, to go on making the same plans.
  const int64_t wish = samestep::offloads(config, held, room) ? 1 : 0;
  offloads_ = total(training->policy.mesh().everyone.gather(wish)) > 0;
}

std::vector<Tensor> Residency::tensors_of(Holding holding) const {
  switch (holding) {
    case Holding::kWeights:
      return training_->policy.tensors();
    case Holding::kReference:
      return training_->reference ? training_->reference->tensors() : std::vector<Tensor>();
    case Holding::kGradients:
      return training_->optimizer.gradients().tensors();
    case Holding::kOptimizer:
      return training_->optimizer.tensors();
    case Holding::kSamplerWeights:
      return sampled_ != nullptr ? sampled_->tensors() : std::vector<Tensor>();
  }
  TORCH_INTERNAL_ASSERT(false);
}

Offload::Contents Residency::contents_of(Holding holding) const {
  if (holding == Holding::kReference) return Offload::Contents::kConstant;
  const bool is_lost = holding == Holding::kGradients ? !has_gradients_
                                                      : holding == Holding::kSamplerWeights &&
                                                            can_drop_sampler_weights(config_);
  return is_lost ? Offload::Contents::kLost : Offload::Contents::kKept;
}

void Residency::begin(Activity activity) {
  TORCH_INTERNAL_ASSERT(activity != Activity::kSampling || has_sampler_weights_);
  if (training_ == nullptr || std::exchange(activity_, activity) == activity) return;
  const auto stays = [&](Holding holding) {
    return is_resident(holding, activity, config_, offloads_);
  };
  for (const Holding holding : kHoldings) {
    if (stays(holding)) continue;
    by_holding_[static_cast<size_t>(holding)].move_out(tensors_of(holding), contents_of(holding));
  }
  for (const Holding holding : kHoldings) {
    if (stays(holding)) by_holding_[static_cast<size_t>(holding)].bring_back();
  }
  if (sampled_ != nullptr && !stays(Holding::kSamplerWeights) && can_drop_sampler_weights(config_))
    has_sampler_weights_ = false;
  if (activity == Activity::kLoading)
    by_holding_[static_cast<size_t>(Holding::kReference)].forget_copies();
  if (activity == Activity::kTraining) has_gradients_ = true;
}

}  // namespace samestep
