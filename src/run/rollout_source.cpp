#include "run/rollout_source.h"

#include "core/error.h"
#include "core/timer.h"
#include "objectives/evaluation.h"
#include "run/metrics.h"
#include "workers/stop_signals.h"

namespace samestep {

RolloutSource::RolloutSource(Deployment& ranks, const ModelFolder& folder, const RunConfig& config,
                             const Edge& edge)
    : ranks_(ranks),
      rollouts_(ranks.sampling(), folder, config, edge),
      config_(config),
      observer_(*edge.observer),
      loop_(is_concurrent(), std::bind_front(&RolloutSource::run_iteration, this)) {}

// Whether the samplers have anything to do while the trainer works.
bool RolloutSource::is_concurrent() const {
  const AsyncConfig& async = config_.async_grpo;
  return !config_.parallel.is_colocated() && (!async.is_repeatable() || async.streams());
}

void RolloutSource::begin(int64_t step, const DataCursor& cursor) {
  buffer_.emplace(config_, PromptLedger(rollouts_.order(), cursor), step);
  refit(step, [](int64_t, int64_t) {});
}

bool RolloutSource::run_iteration(bool winding_down) {
  const auto admit = [&](GroupBuffer& buffer) { return buffer.admit(version_, !winding_down); };
  try {
    while (const auto admission = with_buffer(admit)) rollouts_.begin(*admission);
    if (rollouts_.is_idle()) return false;
    for (PendingGroup& pending : rollouts_.advance()) {
      if (DataPlane* plane = ranks_.data_plane()) plane->deposit(pending.group);
      with_buffer([&](GroupBuffer& buffer) { buffer.deliver(std::move(pending)); });
    }
  } catch (...) {
    rollouts_.abandon_all();  // Validation may still want the samplers.
    throw;
  }
  finished_in_flight_ = rollouts_.finished_samples();
  return true;
}

void RolloutSource::report_progress(const Heartbeat& heartbeat) {
  const RolloutConfig& rollout = config_.rollout;
  const int64_t groups = with_buffer(std::mem_fn(&GroupBuffer::finished));
  const int64_t done = groups * rollout.num_generations_per_prompt + finished_in_flight_;
  heartbeat(std::min(done, rollout.samples_per_step()), rollout.samples_per_step());
}

void RolloutSource::wait_for(const BackgroundLoop::Condition& is_enough,
                             const Heartbeat& heartbeat) {
  loop_.wake();
  loop_.wait(is_enough, [&] { report_progress(heartbeat); });
}

std::vector<Group> RolloutSource::take(const Heartbeat& heartbeat) {
  if (lost_sampler_) std::rethrow_exception(lost_sampler_);
  const Stopwatch watch;
  with_buffer(std::mem_fn(&GroupBuffer::open_step));
  // This is deferred until now, so that a failing store cannot lose the step that was just trained.
  if (DataPlane* plane = ranks_.data_plane()) plane->forget(settled_);
  settled_.clear();
  wait_for([&] { return with_buffer(std::mem_fn(&GroupBuffer::can_take)); }, heartbeat);
  std::vector<Group> groups = with_buffer(std::mem_fn(&GroupBuffer::take));
  if (groups.empty()) loop_.throw_if_failed();
  loop_.wake();
  waited_seconds_ += watch.seconds();
  return groups;
}

StepResult RolloutSource::close_step(std::span<const Group> groups) {
  StepResult result;
  const std::vector<GroupBuffer::Slot> slots = with_buffer([&](GroupBuffer& buffer) {
    std::vector<GroupBuffer::Slot> settled = buffer.close_step();
    result.cursor = buffer.cursor();
    return settled;
  });
  for (const GroupBuffer::Slot& slot : slots) {
    settled_.push_back(slot.admission.prompt.id);
    if (slot.state == GroupBuffer::State::kDropped)
      result.dropped.push_back({slot.admission.prompt.row, slot.reason});
  }
  Metrics& metrics = result.metrics = step_metrics(groups, slots, config_.rollout);
  if (is_concurrent() || !config_.async_grpo.is_repeatable()) {
    metrics.merge(age_metrics(groups, version_));
    metrics["timing/train/exposed_generation"] = waited_seconds_;
  }
  waited_seconds_ = 0;
  if (DataPlane* plane = ranks_.data_plane())
    metrics["data_plane/stored_bytes"] = static_cast<double>(plane->take_stored_bytes());
  result.warning = warn_of_equal_rewards(groups);
  return result;
}

// Warns at the first step whose groups all have equal rewards, then the 10th, the 100th and so on.
std::optional<std::string> RolloutSource::warn_of_equal_rewards(std::span<const Group> groups) {
  const AdvantageConfig& advantages = config_.grpo.advantages;
  if (advantages.estimator == Estimator::kReinforcePlusPlus && !advantages.minus_baseline)
    return {};
  if (config_.teacher || advantages.custom) return {};
  const std::optional<std::string> advice = explain_equal_rewards(groups);
  if (!advice || ++equal_steps_ < next_warning_) return {};
  next_warning_ *= 10;
  const std::string count = equal_steps_ > 1 ? concat(" (", equal_steps_, " such steps)") : "";
  return concat("No group of step ", version_ + 1, " had differing rewards", count,
                ", so they taught nothing. ", *advice);
}

Metrics RolloutSource::refit(int64_t step, const Heartbeat& heartbeat) {
  const Stopwatch watch;
  Metrics metrics;
  const auto publish = [&] {
    const ScopedTimer timer(metrics,
                            "timing/train/prepare_for_generation/transfer_and_update_weights");
    try {
      ranks_.refit(step);
      version_ = step;
      observer_.on_refit(step);
    } catch (const LostContact&) {
      if (!ranks_.trainer_workers().is_whole()) throw;
      lost_sampler_ = std::current_exception();
    }
  };
  loop_.interrupt(/*wind_down=*/!config_.async_grpo.in_flight_weight_updates, publish, [&] {
    if (StopSignals::received() != 0) throw RunError("The rollout was abandoned");
    report_progress(heartbeat);
  });
  const double seconds = metrics["timing/train/prepare_for_generation/total"] = watch.seconds();
  if (!config_.async_grpo.is_repeatable()) metrics["timing/train/weight_sync"] = seconds;
  return metrics;
}

Metrics RolloutSource::validate(const Task& task, const Heartbeat& heartbeat) {
  if (lost_sampler_) std::rethrow_exception(lost_sampler_);
  if (is_concurrent()) wait_for([] { return false; }, heartbeat);
  if (!rollouts_.is_idle()) loop_.throw_if_failed();  // It was cut short.
  const Stopwatch watch;
  std::vector<Group> groups =
      rollouts_.evaluate_rows(task, rollouts_.validation_rows(task), version_, heartbeat);
  Metrics metrics = validation_metrics(groups);
  if (config_.objective()->teacher_top_k() > 0) {
    Learner learner = ranks_.learner(version_);
    learner.validate(groups, heartbeat);
    metrics.merge(learner.validation_metrics());
  }
  // Training's samples are then old, so its own gap cannot show a sampler that has fallen behind.
  const auto probe = std::ranges::find_if(groups, [](const Group& group) {
    return std::ranges::any_of(group.samples, &Sample::policy_tokens);
  });
  if (!config_.async_grpo.is_repeatable() && probe != groups.end())
    metrics["validation/max_logprob_gap"] = gap_of(std::move(*probe), heartbeat);
  metrics["timing/validation/total_validation_time"] = watch.seconds();
  return metrics;
}

double RolloutSource::gap_of(Group group, const Heartbeat& heartbeat) {
  group.id = -1;  // In the data plane, training's groups have the others.
  if (DataPlane* plane = ranks_.data_plane()) plane->deposit(group);
  settled_.push_back(group.id);
  return measure_gap(ranks_.trainers(), group, config_.validation.filter, config_.learner.trainer,
                     heartbeat);
}

void RolloutSource::abandon() {
  loop_.stop();
  if (!rollouts_.is_idle()) rollouts_.abandon_all();
}

}  // namespace samestep
