#pragma once

#include <map>
#include <string>

#include "ops/checks/check_inputs.h"

namespace samestep {

using Results = std::map<std::string, Tensor>;

// Feeds one backend a fixed series of inputs, and keeps all that comes out.
class Trial : CheckInputs {
 public:
  Trial(const Backend& backend, const CheckSizes& sizes, at::ScalarType grid)
      : CheckInputs(backend, sizes, grid) {}

  Results run(std::span<const CheckedOp> ops) &&;

 private:
  static constexpr float kEps = 1e-5F;

  void exercise(CheckedOp op);
  Tensor random_ids();
  Tensor input(int64_t width);
  Tensor representable(at::IntArrayRef shape);
  Tensor activation_input(int64_t width, double size = 1);
  Weight projection();
  void differentiate(const std::string& op, const Tensor& output);

  // trial_rows.cpp
  void embed();
  void linear();
  void project(const std::string& name, int64_t outputs, std::optional<Activation> activation);
  void geglu();
  void fused_projections();
  void fp32_linear();
  void linear_by_head();
  void rms_norm();
  void head_norm_and_rope();
  void activate();
  void gates();
  void gelu_gate_and_cap();
  void eight_bit_linear();
  void quantised(WeightFormat format, const std::string& name);

  // trial_sequences.cpp
  void attention();
  void cached_attention();
  void sinks();
  void mamba();
  void cached_mamba();
  void delta_rule();
  void released_store();

  // trial_experts.cpp
  void routes();
  void route(Scoring scoring);
  void grouped_route();
  Tensor on_second_rank(const Tensor& choices);
  void all_experts();
  void experts(Activation activation, const std::string& name);
  void held_experts(const std::string& name, const Tensor& ids);
  void adapted_experts();
  void clamped_experts();
  void sum_rows();
  void bf16_experts();
  void eight_bit_experts();
  Weight frozen(at::IntArrayRef shape, WeightFormat format);
  void frozen_experts(WeightFormat format);

  // trial_update.cpp
  std::vector<Draw> clear_draws(const Tensor& logits, const SamplingFilter& filter);
  void heads();
  void head(const SamplingFilter& filter, const std::string& name);
  void fused_head();
  void optimizer();

  std::vector<Tensor> inputs_;
  Results results_;
};

}  // namespace samestep
