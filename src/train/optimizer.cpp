#include "train/optimizer.h"

#include <algorithm>
#include <cmath>

#include "model/parameter_files.h"
#include "ops/buffers.h"

namespace samestep {
namespace {

constexpr const char* kMasterStem = "master";
constexpr const char* kMeanStem = "exp_avg";
constexpr const char* kMeanSquareStem = "exp_avg_sq";

}  // namespace

Optimizer::Optimizer(Model& model, OptimizerConfig config)
    : model_(model),
      config_(std::move(config)),
      states_(model.architecture().table.parameters.size()) {}

void Optimizer::read(Tensor AdamWState::* field, const std::filesystem::path& folder,
                     const std::string& stem) {
  const ParameterReader reader(model_.architecture().table, folder, stem);
  for (ParameterId id = 0; id < states_.size(); ++id) {
    const Tensor values = reader.read(id);
    states_[id].*field = lasting_tensor(values.sizes()).copy_(values);
  }
}

void Optimizer::write(Tensor AdamWState::* field, const std::filesystem::path& folder,
                      const std::string& stem) const {
  write_parameters(model_.architecture().table, folder, stem, Precision::kFloat32,
                   [&](ParameterId id) { return states_[id].*field; });
}

void Optimizer::load_pretrained(const std::filesystem::path& folder) {
  read(&AdamWState::master, folder, kModelStem);
  begin(0);
}

void Optimizer::load_state(const std::filesystem::path& folder, int64_t updates) {
  read(&AdamWState::master, folder, kMasterStem);
  if (updates > 0) {
    read(&AdamWState::mean, folder, kMeanStem);
    read(&AdamWState::mean_square, folder, kMeanSquareStem);
  }
  begin(updates);
}

void Optimizer::begin(int64_t updates) {
  updates_ = updates;
  for (ParameterId id = 0; id < states_.size(); ++id) {
    const auto zeros = [&] { return lasting_tensor(master(id).sizes()); };
    const Role role = model_.architecture().table.parameters[id].role;
    const bool frozen =
        role == Role::kSelectionBias || (role == Role::kRouter && config_.freeze_moe_router);
    if (!frozen) model_.weight(id).gradient = zeros();
    if (updates == 0) states_[id] = {master(id), zeros(), zeros()};
  }
  refit_due_ = true;
  refit();
}

void Optimizer::save_state(const std::filesystem::path& folder, int64_t updates) const {
  write(&AdamWState::master, folder, kMasterStem);
  if (updates == 0) return;
  write(&AdamWState::mean, folder, kMeanStem);
  write(&AdamWState::mean_square, folder, kMeanSquareStem);
}

void Optimizer::export_weights(const std::filesystem::path& folder,
                               const TensorFiles* passengers) const {
  write_parameters(
      model_.architecture().table, folder, kModelStem, model_.backend().precision(),
      [&](ParameterId id) { return master(id); }, passengers);
}

double Optimizer::gradient_norm() const {
  double sum = 0;
  for (ParameterId id = 0; id < states_.size(); ++id) {
    const Tensor& gradient = model_.weight(id).gradient;
    if (gradient.defined()) sum += model_.backend().sum_of_squares(gradient);
  }
  return std::sqrt(sum);
}

double Optimizer::step(double denominator, int64_t rollout) {
  const double norm = gradient_norm() / denominator;
  if (!std::isfinite(norm)) {
    throw RunError("The gradient of step ", rollout + 1, " is not finite, so it was not applied");
  }
  const double clip = std::min(1.0, config_.max_grad_norm.value_or(INFINITY) / (norm + 1e-6));
  AdamWStep step{.learning_rate = value_at(config_.lr_schedule, rollout),
                 .beta1 = config_.beta1,
                 .beta2 = config_.beta2,
                 .eps = config_.eps,
                 .gradient_scale = clip / denominator,
                 .count = ++updates_};
  const double weight_decay = value_at(config_.weight_decay_schedule, rollout);
  for (ParameterId id = 0; id < states_.size(); ++id) {
    const Tensor& gradient = model_.weight(id).gradient;
    if (!gradient.defined()) continue;
    step.weight_decay = config_.decay_vectors || master(id).dim() > 1 ? weight_decay : 0;
    model_.backend().adamw(step, states_[id], gradient);
  }
  refit_due_ = true;
  return norm;
}

void Optimizer::add_to_master(ParameterId id, const Tensor& change) {
  master(id).add_(change);
  refit_due_ = true;
}

void Optimizer::refit() {
  if (std::exchange(refit_due_, false)) model_.refit([&](ParameterId id) { return master(id); });
}

}  // namespace samestep
