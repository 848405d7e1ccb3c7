#pragma once

#include <optional>

#include "model/batch.h"

namespace samestep {

// A forward pass as a layer sees it: the rank's weights with their adapters, the ops and the batch.
// It is cheap to copy, so that activation checkpointing can keep it for backward.
class Pass {
 public:
  Pass(const Model& model, const Batch& batch, RoutingTrace* trace, bool as_reference)
      : model_(model), batch_(batch), trace_(trace), as_reference_(as_reference) {}

  const Model& model() const { return model_; }
  const Backend& ops() const { return model_.backend(); }
  const Place& place() const { return model_.mesh().place; }
  const Batch& batch() const { return batch_; }
  // Null if nobody follows the routers.
  RoutingTrace* trace() const { return trace_; }

  // One for each of Architecture::carried, with all of the batch's rows and this tensor rank's
  // columns. Each is undefined until a layer sets it. Copies of the pass share them.
  std::vector<Tensor>& carried() const { return *carried_; }
  Pass carrying(std::vector<Tensor> others) const;

  const Weight& weight(ParameterId id) const { return model_.weight(id); }
  Weight weight_or_empty(std::optional<ParameterId> id) const {
    return id ? weight(*id) : Weight{};
  }

  Tensor norm(const Tensor& x, ParameterId id, int64_t groups = 1) const {
    return ops().rms_norm(x, weight(id), groups, model_.architecture().norm_eps);
  }

  // All three apply the projection's adapters. This one gives the backend's activation type.
  Tensor project(const Tensor& x, const Projection& projection,
                 std::optional<Activation> activation = {}) const;
  Tensor logits(const Tensor& x, const Projection& projection) const;
  // A layer's last projection, plus the residual if it is defined. If tensor ranks split its
  // inputs, this sums their terms. Otherwise `x` has the residual's rows.
  Tensor project_out(const Tensor& x, const Projection& projection, const Tensor& residual) const;
  // Backend::linear_by_head, with the weight's adapter.
  Tensor project_by_head(const Tensor& x, ParameterId id, Summed summed) const;
  // That of a parameter which has at most one, such as a stack of experts.
  std::optional<AdapterWeights> only_adapter(ParameterId id) const;

  // A layer's input has all of the batch's rows. The residual stream has them too, or under
  // sequence parallelism this tensor rank's block. This turns the second into the first.
  Tensor all_rows(const Tensor& x) const;
  // These two give the residual's rows: from a term of all rows on each tensor rank, and from a
  // block of them on each.
  Tensor sum(const Tensor& term) const;
  Tensor join(const Tensor& block) const;

 private:
  std::span<const Adapter> adapters_of(ParameterId id) const;
  Linear layer_of(const Projection& projection, std::optional<Activation> activation = {},
                  int64_t segment = 0) const;
  Tensor project_segment(const Tensor& x, Projection projection, int64_t segment) const;

  const Model& model_;
  const Batch& batch_;
  RoutingTrace* trace_;
  bool as_reference_;
  std::shared_ptr<std::vector<Tensor>> carried_ =
      std::make_shared<std::vector<Tensor>>(model_.architecture().carried.size());
};

}  // namespace samestep
