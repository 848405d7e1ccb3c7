#include "train/trainer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <deque>

#include "core/error.h"
#include "model/forward.h"
#include "model/vocabulary.h"
#include "moe/balance.h"
#include "ops/autograd.h"
#include "parallel/collectives.h"
#include "train/optimizer.h"
#include "train/packing.h"
#include "train/pipeline.h"

namespace samestep {
namespace {

// Which rows belong to each sample that counts in the loss, as moe/balance.h takes them.
Tensor members_of(const MicroBatch& samples, const BatchLayout& batch) {
  const auto counts = [](const SampleRef& ref) { return ref.sample->counts_in_loss(); };
  Tensor members = at::zeros({std::ranges::count_if(samples, counts), batch.rows()}, at::kFloat);
  float* next = members.data_ptr<float>();
  auto sample = samples.begin();
  for (const SequenceTree& tree : batch.recurrence) {
    int64_t row = tree.row + tree.trunk_rows;
    for (const int64_t rows : tree.branch_rows) {
      if (counts(*sample++)) {
        std::fill_n(next + tree.row, tree.trunk_rows, 1.0F);
        std::fill_n(next + row, rows, 1.0F);
        next += batch.rows();
      }
      row += rows;
    }
  }
  return members;
}

// The indices of the targets that these rows predict.
Tensor targets_within(const BatchLayout& batch, Interval rows) {
  std::vector<int64_t> indices;
  for (int64_t i = 0; i < std::ssize(batch.head_rows); ++i) {
    if (rows.contains(batch.head_rows[i])) indices.push_back(i);
  }
  return at::tensor(indices);
}

// Empty, unless the pass replays the routes that the sampler recorded.
RoutingTrace new_trace(const Model& model, const MicroBatch& samples, Interval rows,
                       const ScoringOptions& options) {
  const auto recorded = [](const SampleRef& ref) { return !ref.group->prompt_routes.empty(); };
  if (!options.replay_routes || std::ranges::none_of(samples, recorded)) return {};
  const int64_t layers = model.architecture().routed_layers();
  const int64_t top_k = model.architecture().experts.routing.top_k;
  const RouteRecord all = recorded_routes(samples, layers * top_k);
  const Interval own = rows.times(layers * top_k);
  return replay_routes(model.backend(), {all.begin() + own.begin, all.begin() + own.end()}, layers,
                       top_k);
}

// A row for each target. A sample that the teacher has not seen gets zeros.
Tensor teacher_ids(const MicroBatch& samples, int64_t k) {
  std::vector<int64_t> ids;
  for (const auto& [group, sample] : samples) {
    const size_t end = ids.size() + sample->policy_tokens() * k;
    std::ranges::copy(sample->teacher_top.ids, std::back_inserter(ids));
    ids.resize(end);
  }
  return at::tensor(ids).view({std::ssize(ids) / k, k});
}

// From the last columns of score_with_top.
TopTokens top_tokens(const Tensor& columns) {
  const std::vector<Tensor> halves = columns.chunk(2, 1);
  return {to_vector<Token>(halves[1]), to_vector<float>(halves[0])};
}

// A micro-batch between its forward pass and its backward pass.
struct InFlightBatch {
  ScoringBatch scored;
  Interval rows;  // Those of this context rank.
  RoutingTrace trace;
  Batch batch = {};
  Tensor input = {};
  Tensor output = {};
  Tensor gradient = {};  // Of the output, on the last stage.
};

// Runs one PassCommand on one rank.
class Stage {
 public:
  Stage(const Model& model, Gradients* gradients, const Objective* objective,
        const ScoringOptions& options, PassCommand& command)
      : model_(model),
        gradients_(gradients),
        objective_(objective),
        options_(options),
        command_(command) {}

  PassResult run() && {
    const bool differentiates = command_.kind == PassKind::kGradient;
    const c10::AutoGradMode gradients(differentiates);
    StageWork work{{}, std::bind_front(&Stage::run_forward, this)};
    work.device = model_.backend().device();
    if (differentiates) work.backward = std::bind_front(&Stage::run_backward, this);
    for (std::vector<Group>& groups : command_.batches)
      work.sizes.push_back(
          message_values(model_.architecture(), place(), rows_of(all_samples(groups))));
    run_pipeline(model_.mesh().pipeline, work);
    if (differentiates) gradients_->wait();
    model_.end_pass();
    if (failure_) std::rethrow_exception(failure_);
    if (place().context_rank() != 0) {  // They differ only in what they saw of the routers.
      result_.logprobs.clear();
      result_.losses.clear();
      result_.tops.clear();
    }
    return leads() ? std::move(result_) : PassResult{};
  }

 private:
  const Place& place() const { return model_.mesh().place; }
  Tensor upload(const Tensor& host) const { return model_.backend().upload(host); }
  // Tensor ranks compute the same results, so only the first returns them.
  bool leads() const { return place().tensor_rank() == 0; }
  bool is_last(int64_t index) const {
    return command_.ends_update && index + 1 == std::ssize(command_.batches);
  }
  bool has_loss() const {
    return command_.kind == PassKind::kLoss || command_.kind == PassKind::kGradient;
  }

  Tensor run_forward(int64_t index, const Tensor& message) {
    const MicroBatch samples = all_samples(command_.batches[index]);
    const Interval rows = context_rows(place(), rows_of(samples));
    InFlightBatch& current =
        in_flight_.emplace_back(lay_out(samples), rows, new_trace(model_, samples, rows, options_));
    current.scored.batch.padded_rows = command_.padded_rows[index];
    if (!place().is_first_stage())
      current.input = message.detach().requires_grad_(c10::GradMode::is_enabled());
    const bool traced =
        has_loss() || command_.kind == PassKind::kRouterChoices || !current.trace.empty();
    PassSettings settings{nullptr, traced ? &current.trace : nullptr,
                          options_.activation_checkpointing, current.input};
    settings.as_reference = options_.as_reference;
    if (command_.kind == PassKind::kGradient) {
      settings.on_unit_done = [this, index](size_t unit) {
        gradients_->reduce_unit(unit, is_last(index));
      };
    }
    current.batch = upload_own_rows(model_, current.scored.batch);
    current.output = forward(model_, current.batch, settings);
    if (leads()) follow_routers(samples, current);
    if (place().is_last_stage() && command_.kind != PassKind::kRouterChoices)
      score(samples, current);
    Tensor output = current.output.detach();
    if (command_.kind != PassKind::kGradient) in_flight_.pop_back();
    return output;
  }

  Tensor run_backward(int64_t index, const Tensor& gradient) {
    InFlightBatch& current = in_flight_.front();
    backpropagate(current.output, place().is_last_stage() ? current.gradient : gradient);
    gradients_->reduce_unit(0, is_last(index));
    Tensor input_gradient = current.input.defined() ? current.input.grad() : Tensor();
    in_flight_.pop_front();
    return input_gradient;
  }

  void follow_routers(const MicroBatch& samples, InFlightBatch& current) {
    const bool counting = command_.kind == PassKind::kRouterChoices;
    if (current.trace.empty() || !(counting || has_loss())) return;
    const Tensor members = upload(members_of(samples, current.scored.batch)
                                      .narrow(1, current.rows.begin, current.rows.size)
                                      .contiguous());
    if (members.size(0) == 0) return;
    const ExpertShape& shape = model_.architecture().experts;
    const BalanceLoss loss(model_.backend(), shape, command_.balance, model_.mesh().context);
    result_.load += counting ? loss.router_choices(current.trace, members)
                             : load_of(current.trace, members, shape.experts);
    if (has_loss() && command_.balance.scope != BalanceScope::kNone) {
      result_.balance_loss += loss.differentiate(current.trace, members);
    }
  }

  // For the targets with these indices.
  Tensor run_head(const MicroBatch& samples, const InFlightBatch& current,
                  const Tensor& own) const {
    const Tensor targets = upload(at::tensor(current.scored.targets).index_select(0, own));
    if (const auto [k, vocab] = command_.top; k > 0)
      return score_with_top(model_, current.output, targets, k, vocab, options_);
    if (const int64_t k = has_loss() ? objective_->teacher_top_k() : 0; k > 0) {
      const Tensor ids = upload(teacher_ids(samples, k).index_select(0, own));
      return score_with_ids(model_, current.output, targets, ids, options_);
    }
    if (has_loss() && objective_->reads_entropy())
      return score_with_entropy(model_, current.output, targets, options_);
    return score_targets(model_, current.output, targets, options_);
  }

  void score(const MicroBatch& samples, InFlightBatch& current) {
    const Tensor own = targets_within(current.scored.batch, current.rows);
    current.output = run_head(samples, current, own);
    const Tensor part = at::zeros({std::ssize(current.scored.targets), current.output.size(1)})
                            .index_copy_(0, own, current.output.detach().cpu());
    const Tensor scores = sum_over(model_.mesh().context, part).detach();  // Each rank needs all.
    const Tensor filtered = scores.select(1, 0).contiguous();
    const Tensor unfiltered = scores.select(1, 1).contiguous();
    const Tensor top = scores.slice(1, 2).contiguous();
    std::vector<ScoredSample> scored;
    for (int64_t first = 0; const auto& [group, sample] : samples) {
      const int64_t count = sample->policy_tokens();
      const auto rows_in = [&](const Tensor& all, int64_t width) {
        return std::span(all.const_data_ptr<float>() + first * width, count * width);
      };
      scored.push_back(
          {sample, rows_in(filtered, 1), rows_in(unfiltered, 1), rows_in(top, top.size(1))});
      result_.logprobs.emplace_back(scored.back().logprobs.begin(), scored.back().logprobs.end());
      if (command_.top.k > 0) result_.tops.push_back(top_tokens(top.narrow(0, first, count)));
      if (has_loss() && sample->old_logprobs.empty())
        sample->old_logprobs = result_.logprobs.back();
      first += count;
    }
    if (!has_loss()) return;
    Tensor gradient = at::zeros(scores.sizes());
    try {
      if (!failure_) gradient = loss_gradient(scored, top.sizes());
    } catch (const RunError&) {
      failure_ = std::current_exception();  // The other ranks need this one until the pass ends.
    }
    current.gradient = upload(gradient.index_select(0, own));
  }

  Tensor loss_gradient(std::span<const ScoredSample> samples, at::IntArrayRef top_shape) {
    LossTotals& totals = result_.losses.emplace_back();
    std::vector<float> d_filtered;
    std::vector<float> d_unfiltered;
    std::vector<float> d_top;
    for (const SampleLoss& loss : objective_->loss(samples)) {
      totals += loss.totals;
      std::ranges::copy(loss.gradient, std::back_inserter(d_filtered));
      std::ranges::copy(loss.unfiltered_gradient, std::back_inserter(d_unfiltered));
      std::ranges::copy(loss.top_gradient, std::back_inserter(d_top));
    }
    for (const std::vector<float>* values : {&d_filtered, &d_unfiltered, &d_top})
      totals.has_gradient |= std::ranges::any_of(*values, [](float value) { return value != 0; });
    const Tensor d_targets = at::stack({at::tensor(d_filtered), at::tensor(d_unfiltered)}, 1);
    return at::cat({d_targets, at::tensor(d_top).view(top_shape)}, 1);
  }

  const Model& model_;
  Gradients* gradients_;
  const Objective* objective_;
  const ScoringOptions& options_;
  PassCommand& command_;
  // Oldest first. Backward refers into them, so they must not move.
  std::deque<InFlightBatch> in_flight_;
  PassResult result_;
  std::exception_ptr failure_;  // Of the objective's loss.
};

}  // namespace

PassResult Trainer::run(PassCommand command) const {
  for (std::vector<Group>& groups : command.batches) {
    for (Group& group : groups) {
      if (group.prompt.empty()) extend_prompt(group, 1);  // A forward pass needs one.
    }
  }
  const bool is_reference = command.kind == PassKind::kReferenceLogprobs;
  if (is_reference || command.kind == PassKind::kTeacherLogprobs) {
    ScoringOptions unfiltered = config_.scoring;
    unfiltered.filter = {.temperature = config_.scoring.filter.temperature};
    unfiltered.replay_routes = false;  // Either is a policy of its own.
    unfiltered.as_reference = is_reference;
    return Stage(is_reference ? *reference_ : policy_, nullptr, nullptr, unfiltered, command).run();
  }
  if (optimizer_ != nullptr) optimizer_->refit();
  Gradients* gradients = optimizer_ != nullptr ? &optimizer_->gradients() : nullptr;
  ScoringOptions scoring = config_.scoring;
  scoring.filter = command.filter.value_or(scoring.filter);
  return Stage(policy_, gradients, objective_, scoring, command).run();
}

double Trainer::update(const UpdateCommand& command) const {
  const double norm = optimizer_->step(command.denominator, command.rollout);
  const double rate = config_.balance.moe_router_bias_update_rate;
  const std::vector<RoutedLayer>& routed = policy_.architecture().routed;
  for (int64_t layer = 0; layer < std::ssize(routed); ++layer) {
    if (rate == 0 || !routed[layer].selection_bias) continue;
    const Tensor change = at::tensor(command.load.shortfall_signs(layer)).mul(rate);
    optimizer_->add_to_master(*routed[layer].selection_bias, policy_.backend().upload(change));
  }
  return norm;
}

}  // namespace samestep
