#include "run/run.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "checkpoint/checkpoint_manager.h"
#include "config/model_rules.h"
#include "core/timer.h"
#include "run/dataset_source.h"
#include "run/metrics.h"
#include "run/rollout_source.h"
#include "train/learner.h"
#include "workers/stop_signals.h"

namespace samestep {
namespace {

// Thrown from a heartbeat, to abandon the work in hand.
struct Stop : std::exception {
  explicit Stop(Ending why) : ending(why) {}
  Ending ending;
};

// Runs `second` whatever `first` throws. then_in_any_case differs: it skips `second` after a Stop
// or a Python error, as it must for work that other ranks share.
template <class First, class Second>
void try_finally(const First& first, const Second& second) {
  try {
    first();
  } catch (...) {
    second();
    throw;
  }
  second();
}

void check_rows(const ModelFolder& folder, const RunConfig& config, const Edge& edge) {
  if (!config.has_sampler()) return DatasetSource::check(folder, config, edge);
  RolloutManager::check(folder, config, edge);
  RolloutManager::order_of(config, edge);
}

std::unique_ptr<SampleSource> make_source(Deployment& ranks, const ModelFolder& folder,
                                          const RunConfig& config, const Edge& edge) {
  if (!config.has_sampler()) return std::make_unique<DatasetSource>(ranks, config, edge);
  return std::make_unique<RolloutSource>(ranks, folder, config, edge);
}

RunConfig checked(RunConfig config, const ModelFolder& folder, const Edge& edge) {
  config = fitted(std::move(config), folder, edge.cluster.ranks,
                  [&](const std::string& text) { edge.observer->on_notice(text); });
  check_rows(folder, config, edge);
  return config;
}

}  // namespace

class Run::Controller {
 public:
  Controller(RunConfig config, Edge edge)
      : edge_(std::move(edge)),
        folder_(open_model(config)),
        config_(checked(std::move(config), folder_, edge_)),
        ranks_(config_, folder_, edge_),
        source_(make_source(ranks_, folder_, config_, edge_)) {
    std::optional<RunState> resumed;
    if (const auto& directory = config_.checkpointing.checkpoint_dir) {
      checkpoints_ = std::make_unique<CheckpointManager>(
          *directory, config_, folder_, ranks_.checkpoint_hooks(edge_, config_.lora.has_value()));
      resumed = checkpoints_->resume(source_->order());
    }
    if (!resumed) ranks_.trainer_workers().run_all(&Worker::load);
    state_ = resumed.value_or(RunState{});
    source_->begin(state_.step, state_.data);
    first_step_ = state_.step;
    updates_at_step_ = updates();
  }

  const RunState& state() const { return state_; }
  const Backend& backend() const { return ranks_.own_worker().backend(); }

  int64_t last_step() const {
    return state_.step + std::clamp<int64_t>(config_.max_num_steps - state_.step, 0,
                                             source_->steps_left(state_.data));
  }

  std::optional<int64_t> saved_step() const {
    if (!checkpoints_ || !checkpoints_->latest_path()) return std::nullopt;
    return checkpoints_->latest_step();
  }

  Outcome train(const std::string& log_dir) {
    const StopSignals signals;
    if (checkpoints_) checkpoints_->begin();
    state_.log_dir = log_dir;
    Ending ending = Ending::kDone;
    try {
      try_finally([&] { loop(); }, [&] { source_->abandon(); });
    } catch (const Stop& stop) {
      ending = stop.ending;
      if (ending == Ending::kSignalled)
        edge_.observer->on_notice("Stopping. Signal again to exit without saving");
      if (ending == Ending::kOutOfTime)
        edge_.observer->on_notice("Stopping for checkpoint_must_save_by. Run again to go on");
    } catch (...) {
      save_despite_failure();
      throw;
    }
    save_last_whole_step();
    return {ending, StopSignals::received(), state_.step,
            checkpoints_ ? checkpoints_->latest_path() : std::nullopt,
            ending == Ending::kDone ? explain_end() : ""};
  }

 private:
  void loop() {
    catch_up_on_validation();
    while (!finished()) {
      const Stopwatch watch;
      stop_if_asked(/*seconds_needed=*/2 * longest_step_);
      if (!take_step()) return end_for_lack_of_data();
      // Save and log the step even if validation fails.
      try_finally([&] { validate_if_due(); }, [&] { save_and_log(watch); });
      if (edge_.observer->wants_stop() && !finished()) throw Stop(Ending::kAsked);
    }
  }

  // False if the data ran out first.
  bool take_step() {
    const RolloutConfig& rollout = config_.rollout;
    Learner learner = ranks_.learner(state_.step);
    std::vector<Group> groups;
    while (std::ssize(groups) < rollout.num_prompts_per_step) {
      std::vector<Group> arrived = source_->take(heartbeat("sampling"));
      if (arrived.empty()) return false;
      learner.prepare(arrived, heartbeat("logprobs"));
      learner.train(arrived, heartbeat("training"));
      std::ranges::move(arrived, std::back_inserter(groups));
    }
    StepResult result = source_->close_step(groups);
    result.metrics.merge(learner.metrics(groups));
    result.metrics.merge(source_->refit(state_.step + 1, heartbeat("sampling")));
    advance(std::move(result), groups);
    return true;
  }

  void advance(StepResult result, std::span<const Group> groups) {
    const auto tokens = static_cast<int64_t>(result.metrics.at("train/global_valid_toks"));
    ++state_.step;
    state_.data = std::move(result.cursor);
    state_.consumed_samples += std::ssize(groups);
    state_.total_valid_tokens += tokens;
    state_.metrics = std::move(result.metrics);
    updates_at_step_ = updates();
    if (tokens == 0) {
      edge_.observer->on_notice(
          concat("Step ", state_.step, " had no token to train on, and was skipped"));
    }
    if (result.warning) edge_.observer->on_notice(*result.warning);
    if (!result.dropped.empty()) edge_.observer->on_dropped(state_.step, result.dropped);
    const int64_t logged = config_.rollout_groups_per_step.value_or(std::ssize(groups));
    edge_.observer->on_rollouts(state_.step, groups.first(std::min(logged, std::ssize(groups))));
  }

  bool validation_is_due() const {
    const ValidationConfig& config = config_.validation;
    if (!edge_.validation || has_validation(state_.metrics)) return false;
    if (state_.step == 0) return config.val_at_start;
    return (config.val_at_end && finished()) ||
           (config.val_period > 0 && state_.step % config.val_period == 0 &&
            state_.step >= config.val_start_at);
  }

  Metrics validate_if_due() {
    if (!validation_is_due()) return {};
    Metrics found = source_->validate(*edge_.validation, heartbeat("validating"));
    state_.metrics.insert(found.begin(), found.end());
    return found;
  }

  // Validates a step that is already logged: step 0, one whose validation was cut short, or one
  // that turned out to be the last.
  void catch_up_on_validation() {
    const Metrics found = validate_if_due();
    if (found.empty()) return;
    edge_.observer->on_step(state_.step, found);
    if (checkpoints_) checkpoints_->amend_metrics(state_);
  }

  void end_for_lack_of_data() {
    const std::string cause =
        concat("The data ran out before ",
               config_.rollout.use_dynamic_sampling ? "dynamic sampling" : "the sampler",
               " had filled a step. Raise ", config_.section(), ".max_num_epochs to go on");
    if (state_.step == 0) throw RunError(cause);
    edge_.observer->on_notice(cause);
    out_of_data_ = true;
    catch_up_on_validation();
  }

  void save_and_log(const Stopwatch& step_watch) {
    if (!ranks_.trainer_workers().is_whole()) return;  // Validation lost a rank.
    const bool saving = checkpoints_ && (checkpoints_->wants(state_) || finished());
    if (saving) {
      const ScopedTimer timer(state_.metrics, "timing/train/checkpointing");
      write_checkpoint();
    }
    state_.metrics["timing/train/total_step_time"] = step_watch.seconds();
    longest_step_ = std::max(longest_step_, step_watch.seconds());
    add_throughput(state_.metrics, config_, edge_.cluster.ranks);
    add_usage(state_.metrics, ranks_.usage());
    try_finally([&] { edge_.observer->on_step(state_.step, state_.metrics); },
                [&] {
                  if (saving) checkpoints_->publish(state_.step);
                });
  }

  void write_checkpoint() {
    edge_.observer->on_progress("saving", 0, 1);
    attempted_save_ = state_.step;
    checkpoints_->write(state_, updates());
  }

  void save_last_whole_step() {
    if (!checkpoints_ || !weights_are_whole() || !ranks_.trainer_workers().is_whole()) return;
    if (state_.step == checkpoints_->latest_step() || state_.step == attempted_save_) return;
    write_checkpoint();
    checkpoints_->publish(state_.step);
  }

  void save_despite_failure() {
    try {
      save_last_whole_step();
    } catch (const LostContact&) {
      return;  // The run's ending says which rank has gone.
    } catch (const std::exception& error) {
      edge_.observer->on_notice(error.what());  // The first failure is the one to report.
    }
  }

  // Once a step has begun to update the weights, a stop waits for it to finish.
  Heartbeat heartbeat(std::string phase) {
    return [this, phase = std::move(phase)](int64_t done, int64_t total) {
      if (weights_are_whole()) stop_if_asked(/*seconds_needed=*/longest_step_);
      edge_.observer->on_progress(phase, done, total);
    };
  }

  int64_t updates() const { return ranks_.own_worker().updates(); }
  bool weights_are_whole() const { return updates() == updates_at_step_; }

  bool finished() const {
    return reached_threshold() || out_of_data_ || state_.step == last_step();
  }

  bool reached_threshold() const {
    const ValidationConfig& config = config_.validation;
    if (!config.stop_at_validation_metric || !config.stop_at_validation_threshold) return false;
    const auto found = state_.metrics.find("validation/" + *config.stop_at_validation_metric);
    return found != state_.metrics.end() && found->second >= *config.stop_at_validation_threshold;
  }

  std::string explain_end() const {
    if (reached_threshold()) return "Validation reached grpo.stop_at_validation_threshold.";
    if (state_.step >= config_.max_num_steps)
      return concat(config_.section(), ".max_num_steps is ", config_.max_num_steps, ".");
    return concat("The data ran out: ", config_.section(), ".max_num_epochs is ",
                  config_.rollout.max_num_epochs, ", and an epoch has ", source_->order().rows(),
                  config_.has_sampler() ? " prompts." : " rows.");
  }

  // The longest step stands in for the time that a save takes. A process always takes one step, so
  // that running it again makes progress.
  void stop_if_asked(double seconds_needed) const {
    if (StopSignals::received() != 0) throw Stop(Ending::kSignalled);
    const auto& limit = config_.checkpointing.must_save_by_seconds;
    if (checkpoints_ && limit && state_.step > first_step_ &&
        age_.seconds() + seconds_needed > *limit) {
      throw Stop(Ending::kOutOfTime);
    }
  }

  Stopwatch age_;
  Edge edge_;
  ModelFolder folder_;
  RunConfig config_;
  Deployment ranks_;
  std::unique_ptr<SampleSource> source_;
  std::unique_ptr<CheckpointManager> checkpoints_;
  RunState state_;
  int64_t updates_at_step_ = 0;
  int64_t attempted_save_ = 0;
  int64_t first_step_ = 0;
  double longest_step_ = 0;
  bool out_of_data_ = false;
};

// The caller may be in torch's inference mode, under which nothing can be trained.
Run::Run(RunConfig config, Edge edge) {
  const c10::InferenceMode off(false);
  controller_ = std::make_unique<Controller>(std::move(config), std::move(edge));
}

Run::~Run() = default;

int64_t Run::step() const { return controller_->state().step; }
int64_t Run::last_step() const { return controller_->last_step(); }
std::string Run::log_dir() const { return controller_->state().log_dir; }
std::string Run::kernels() const { return std::string(controller_->backend().name()); }
std::optional<int64_t> Run::saved_step() const { return controller_->saved_step(); }
Outcome Run::train(const std::string& log_dir) {
  const c10::InferenceMode off(false);
  return controller_->train(log_dir);
}

void check_data(const RunConfig& config, const Edge& edge) {
  check_rows(open_model(config), config, edge);
}

void follow(const RunConfig& config, const Cluster& cluster, Detokenizer detokenize) {
  const c10::InferenceMode off(false);
  const StopSignals signals;  // Signals are passed on to rank 0, which decides.
  const Notify silent = [](const std::string&) {};
  const ModelFolder folder = open_model(config);
  const RunConfig own = fitted(config, folder, cluster.ranks, silent);
  Worker worker(own, folder, cluster, std::move(detokenize), silent);
  WorkerGroup::follow(worker);
}

}  // namespace samestep
