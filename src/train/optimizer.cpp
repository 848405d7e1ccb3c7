#include "train/optimizer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/random.h"
#include "model/files/model_weights.h"
#include "model/parameter_table.h"
#include "ops/buffers.h"
#include "ops/weight.h"

namespace samestep {
namespace {

constexpr const char* kMeanStem = "exp_avg";
constexpr const char* kMeanSquareStem = "exp_avg_sq";

// Rollouts take the seed's streams from 0 up.
constexpr int64_t kAdapterStream = -1;

double standard_normal(const RandomKey& key) {
  return std::sqrt(-2 * std::log1p(-key.child(0).uniform())) *
         std::cos(2 * std::numbers::pi * key.child(1).uniform());
}

double draw_lora_value(const LoraConfig& config, int64_t inputs, const RandomKey& key) {
  if (config.init == LoraInit::kKaiming) return (2 * key.uniform() - 1) / std::sqrt(inputs);
  const double xavier = std::sqrt(2 / static_cast<double>(inputs + config.dim));
  return standard_normal(key) * (config.init == LoraInit::kXavier ? xavier : 0.2);
}

// The initial values of these boxes of an adapter's `a`, flat. Each depends only on the seed and
// its position, so every layout starts from the same adapter.
Tensor initial_lora_values(const LoraConfig& config, const ParameterTable& table,
                           const Adapter& adapter, const Boxes& boxes) {
  const int64_t inputs = table.parameters[adapter.a].columns;
  const RandomKey key =
      RandomKey(config.seed).child(kAdapterStream).child(static_cast<int64_t>(adapter.a));
  Tensor values = at::empty({values_in(boxes)}, at::kFloat);
  float* next = values.data_ptr<float>();
  for (const auto& [rows, columns] : boxes) {
    for (int64_t row = rows.begin; row < rows.end(); ++row) {
      for (int64_t column = columns.begin; column < columns.end(); ++column) {
        *next++ =
            static_cast<float>(draw_lora_value(config, inputs, key.child(row * inputs + column)));
      }
    }
  }
  return values;
}

}  // namespace

bool can_split_master(const Parameter& parameter, const Slice& slice, const OptimizerConfig& config,
                      Precision precision) {
  return parameter.is_product() && slice.segments == 1 && has_gradient(parameter, config) &&
         parameter.precision_under(precision) == Precision::kBfloat16;
}

Optimizer::Optimizer(Model& model, OptimizerConfig config)
    : Optimizer(
          model, std::move(config),
          Placements(model.architecture(), model.mesh().place.layout, model.mesh().place.ranks)) {}

Optimizer::Optimizer(Model& model, OptimizerConfig config, const Placements& placements)
    : model_(model),
      config_(std::move(config)),
      owned_(placements.owned),
      gradients_(model, config_, placements),
      refit_(model.mesh().everyone, model.architecture().table, model.backend().precision(), owned_,
             placements.shares),
      writer_(model.architecture().table, model.mesh().everyone, owned_) {
  for (ParameterId id = 0; id < owned_.size(); ++id) {
    const bool owns_all = !own_boxes(id).empty() && stores_alike(placements.held[id], owned_[id]);
    const bool is_split = owns_all && can_split_master(model.architecture().table.parameters[id],
                                                       model.shard().slices[id], config_,
                                                       model.backend().precision());
    states_.push_back(AdamWState::on(model.backend().device(), values_in(own_boxes(id)),
                                     is_split ? &model.weight(id) : nullptr));
  }
}

Tensor Optimizer::master(ParameterId id) const {
  return states_[id].whole_master(model_.backend());
}

Tensor Optimizer::weight_source(ParameterId id) const {
  const AdamWState& state = states_[id];
  return state.is_split() ? model_.backend().unpack(*state.weight).view(-1) : state.master;
}

void Optimizer::fill_master(ParameterId id, const std::function<void(const Tensor&)>& fill) {
  const AdamWState& state = states_[id];
  refit_due_ = true;
  if (!state.is_split()) return fill(state.master);
  const Tensor values = recycled_beside(state.mean, state.mean.sizes());
  fill(values);
  state.split(model_.backend(), values.view(model_.shard().slices[id].shape));
}

void Optimizer::load_pretrained(const ModelSource& source) {
  ModelWeights weights(model_.architecture(), source);
  for (ParameterId id = 0; id < states_.size(); ++id)
    fill_master(id, [&](const Tensor& into) { weights.read(id, own_boxes(id), into); });
}

void Optimizer::start_adapters(const LoraConfig& config) {
  const ParameterTable& table = model_.architecture().table;
  for (const Parameter& parameter : table.parameters) {
    for (const Adapter& adapter : parameter.adapters) {
      fill_master(adapter.a, [&](const Tensor& into) {
        into.copy_(initial_lora_values(config, table, adapter, own_boxes(adapter.a)));
      });
      fill_master(adapter.b, [](const Tensor& into) { into.zero_(); });
    }
  }
}

void Optimizer::load_state(const std::filesystem::path& folder, int64_t updates) {
  const auto read_moment = [&](const char* stem, Tensor AdamWState::* moment) {
    const ParameterReader reader(model_.architecture().table.trained(), folder, stem);
    for (ParameterId id = 0; id < states_.size(); ++id)
      reader.read(id, own_boxes(id), states_[id].*moment);
  };
  const ParameterReader masters = saved_masters(folder);
  if (updates > 0) {
    read_moment(kMeanStem, &AdamWState::mean);
    read_moment(kMeanSquareStem, &AdamWState::mean_square);
  }
  for (ParameterId id = 0; id < states_.size(); ++id)
    fill_master(id, [&](const Tensor& into) { masters.read(id, own_boxes(id), into); });
  updates_ = updates;
}

void Optimizer::save_state(const std::filesystem::path& folder, int64_t updates) const {
  const auto write = [&](const char* stem, const ParameterWriter::Values& values_of) {
    writer_.write(folder, stem, Precision::kFloat32, values_of);
  };
  const auto mean = [&](ParameterId id) { return states_[id].mean; };
  const auto mean_square = [&](ParameterId id) { return states_[id].unsigned_mean_square(); };
  const auto write_moments = [&] {
    if (updates == 0) return;
    then_in_any_case([&] { write(kMeanStem, mean); }, [&] { write(kMeanSquareStem, mean_square); });
  };
  then_in_any_case([&] { write(kMasterStem, std::bind_front(&Optimizer::master, this)); },
                   write_moments);
}

ParameterReader Optimizer::saved_masters(const std::filesystem::path& folder) const {
  return {model_.architecture().table.trained(), folder, kMasterStem};
}

void Optimizer::export_weights(const std::filesystem::path& folder,
                               const TensorFiles* passengers) const {
  writer_.write(folder, kModelStem, model_.backend().precision(),
                std::bind_front(&Optimizer::weight_source, this), passengers);
}

double Optimizer::gradient_norm() const {
  std::vector<Tensor> gradients;
  for (ParameterId id = 0; id < states_.size(); ++id) {
    const Tensor& gradient = gradients_.owned(id);
    if (gradient.defined()) gradients.push_back(gradient);
  }
  const double own = model_.backend().total_of_squares(gradients);
  const Tensor all = model_.mesh().everyone.gather(at::tensor(own));
  return std::sqrt(
      std::accumulate(all.data_ptr<double>(), all.data_ptr<double>() + all.numel(), 0.0));
}

double Optimizer::step(double denominator, int64_t rollout) {
  gradients_.reduce_rest();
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
    const Tensor& gradient = gradients_.owned(id);
    if (!gradient.defined()) continue;
    const bool is_vector = model_.architecture().table.parameters[id].is_vector();
    step.weight_decay = config_.decay_vectors || !is_vector ? weight_decay : 0;
    model_.backend().adamw(step, states_[id], gradient);
  }
  refit_due_ = true;
  return norm;
}

void Optimizer::add_to_master(ParameterId id, const Tensor& change) {
  int64_t used = 0;
  for (const auto& [rows, columns] : own_boxes(id)) {
    master(id)
        .narrow(0, std::exchange(used, used + rows.size), rows.size)
        .add_(change.narrow(0, rows.begin, rows.size));
  }
  refit_due_ = true;
}

void Optimizer::refit() {
  if (!std::exchange(refit_due_, false)) return;
  // A split master's weight is never behind.
  const auto source = [&](ParameterId id) {
    return states_[id].is_split() ? Tensor() : states_[id].master;
  };
  refit_.run(source, model_.backend().device(), &model_);
}

std::vector<Tensor> Optimizer::tensors() const {
  std::vector<Tensor> all;
  for (const AdamWState& state : states_)
    all.insert(all.end(), {state.master, state.mean, state.mean_square});
  return all;
}

}  // namespace samestep
