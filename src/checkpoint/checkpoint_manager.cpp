#include "checkpoint/checkpoint_manager.h"

#include <algorithm>
#include <map>
#include <random>
#include <utility>

#include "core/json_fields.h"

namespace samestep {
namespace {

using Identity = std::map<std::string, std::string>;

nlohmann::json state_to_json(const RunState& state) {
  return {{"total_steps", state.step},
          {"current_epoch", state.data.position.epoch},
          {"epoch_offset", state.data.position.offset},
          {"backlog", state.data.backlog},
          {"settled_prompts", state.data.settled},
          {"consumed_samples", state.consumed_samples},
          {"total_valid_tokens", state.total_valid_tokens},
          {"metrics", state.metrics},
          {"log_dir", state.log_dir}};
}

RunState state_from_json(const JsonFields& info) {
  RunState state;
  info.read("total_steps", state.step);
  info.read("current_epoch", state.data.position.epoch);
  info.read("epoch_offset", state.data.position.offset);
  info.read("backlog", state.data.backlog);
  info.read("consumed_samples", state.consumed_samples);
  info.read("settled_prompts", state.data.settled);
  info.read("total_valid_tokens", state.total_valid_tokens);
  info.read("log_dir", state.log_dir);
  for (const auto& [name, value] : info.raw("metrics").items()) {
    if (value.is_number()) state.metrics[name] = value;  // JSON writes NaN as null.
  }
  return state;
}

// Keys at their defaults are absent, so a later version can add keys and still resume this one's
// runs.
std::vector<std::string> describe_changes(const Identity& saved, Identity current) {
  const std::string unset = "the default";
  for (const auto& [key, value] : saved) current.try_emplace(key, unset);
  std::vector<std::string> changes;
  for (const auto& [key, now] : current) {
    const std::string before = saved.contains(key) ? saved.at(key) : unset;
    if (before != now) changes.push_back(concat(key, ": was ", before, ", is ", now));
  }
  return changes;
}

void check_backlog(const JsonFields& info, const DataCursor& cursor, int64_t prompts) {
  for (const int64_t row : cursor.backlog) {
    if (row < 0 || row >= prompts)
      info.refuse("backlog", "names row ", row, ", which data.train does not have");
  }
}

// Each change begins with the recipe key that it concerns.
bool any_under(const std::vector<std::string>& changes, std::string_view prefix) {
  return std::ranges::any_of(changes, [&](const auto& each) { return each.starts_with(prefix); });
}

bool is_of_validation(const std::string& metric) { return metric.starts_with("validation"); }

std::vector<ModelFingerprint> fingerprints_of(const ModelFolder& model, const RunConfig& config) {
  std::vector<ModelFingerprint> fingerprints{ModelFingerprint(model.source())};
  if (config.teacher) fingerprints.emplace_back(config.teacher->model, kTeacherRole);
  return fingerprints;
}

}  // namespace

CheckpointManager::CheckpointManager(const std::filesystem::path& directory,
                                     const RunConfig& config, const ModelFolder& model,
                                     CheckpointHooks hooks)
    : folder_(directory, hooks.checksums),
      config_(config),
      model_(model),
      fingerprints_(fingerprints_of(model, config)),
      hooks_(std::move(hooks)) {
  if (hooks_.ranks > 1) check_that_ranks_share_folder();
}

// Checked at the start, so that a run does not fail at its first save.
void CheckpointManager::check_that_ranks_share_folder() {
  const std::filesystem::path probe = folder_.path() / concat(".probe-", std::random_device()());
  write_file(probe, "");
  try {
    then_in_any_case([&] { hooks_.checksums(std::vector<std::string>(hooks_.ranks, probe)); },
                     [&] { std::filesystem::remove(probe); });
  } catch (const InputError& error) {
    throw InputError("checkpointing.checkpoint_dir must be a folder that every host sees. ",
                     error.what());
  }
}

std::optional<RunState> CheckpointManager::resume(const DataOrder& order) {
  if (config_.checkpointing.fresh) return std::nullopt;
  const auto saved = folder_.newest_whole(hooks_.notify);
  if (!saved) return std::nullopt;
  const JsonFields info(saved->info, saved->path / kInfoFile);
  RunState state = state_from_json(info);
  Review found;
  for (const auto& [key, value] : info.raw("recipe").items())
    found.recipe[key] = info.section("recipe").get<std::string>(key);
  if (hooks_.provenance != nullptr) found = hooks_.provenance->review(saved->info.dump());
  std::vector<std::string> changes = describe_changes(found.recipe, config_.checkpointing.identity);
  for (const ModelFingerprint& fingerprint : fingerprints_)
    std::ranges::copy(fingerprint.describe_changes(saved->info), std::back_inserter(changes));
  std::ranges::copy(found.changes, std::back_inserter(changes));
  refuse_changes(*saved, changes);
  // Scores from before a change of data or reward cannot be ranked against those after it.
  const bool is_rescaled = !found.changes.empty() || any_under(changes, "env.") ||
                           any_under(changes, "data.") || any_under(changes, "grpo.reward_");
  ranked_from_ = is_rescaled ? state.step + 1 : info.get_or<int64_t>("ranked_from_step", 0);
  if (found.has_other_rows) {
    state.data.position.offset = 0;
    state.data.backlog.clear();
  } else if (found.renumbered.empty()) {
    check_backlog(info, state.data, order.rows());
  } else {
    check_backlog(info, state.data, std::ssize(found.renumbered));
    state.data = renumber(state.data, order, found.renumbered);
  }
  const bool has_moments = info.get<bool>("has_optimizer_state");
  hooks_.load(saved->path, has_moments ? info.get<int64_t>("optimizer_updates") : 0);
  hooks_.notify(concat("Resuming from ", saved->path.string(),
                       has_moments ? "" : ", with a fresh optimizer: save_optimizer was off"));
  if (!found.notice.empty()) hooks_.notify(found.notice);
  latest_step_ = state.step;
  latest_path_ = saved->path;
  return state;
}

void CheckpointManager::refuse_changes(const Checkpoint& saved,
                                       const std::vector<std::string>& changes) const {
  if (changes.empty()) return;
  std::string report = concat("This run differs from the one saved in ", saved.path.string(), ":");
  for (const std::string& change : changes) report += "\n  " + change;
  if (any_under(changes, "lora.")) {
    throw InputError(report, "\nLoRA's settings cannot change within a run. To start again, add ",
                     "--fresh. To build on it, run `samestep export ", saved.path.string(),
                     " FOLDER`, and give policy.model_name=FOLDER and another ",
                     "checkpointing.checkpoint_dir");
  }
  if (!config_.checkpointing.allow_changes) {
    throw InputError(report, "\nTo start again and set that run aside, add --fresh (in Python, ",
                     "fresh=True). To go on from it all the same, set ",
                     "checkpointing.allow_changes=true. To keep both, give this one another ",
                     "checkpointing.checkpoint_dir");
  }
  hooks_.notify(report);
}

void CheckpointManager::begin() {
  if (!config_.checkpointing.fresh) return;
  if (const auto earlier = folder_.set_all_aside())
    hooks_.notify("The earlier run's checkpoints are now in " + earlier->string());
}

Retention CheckpointManager::retention() const {
  const CheckpointConfig& config = config_.checkpointing;
  return {config.metric_name, config.higher_is_better, config.keep_top_k, ranked_from_};
}

bool CheckpointManager::wants(const RunState& state) {
  warn_if_metric_is_missing(state.metrics);
  const CheckpointConfig& config = config_.checkpointing;
  if (config.save_period > 0 && state.step % config.save_period == 0) return true;
  // Every step has a training metric, so those choose only among the steps that are due.
  if (!config.metric_name || !is_of_validation(*config.metric_name)) return false;
  const auto found = state.metrics.find(*config.metric_name);
  return found != state.metrics.end() && folder_.would_rank(found->second, retention());
}

bool has_validation(const Metrics& metrics) {
  return std::ranges::any_of(metrics, is_of_validation, &Metrics::value_type::first);
}

void CheckpointManager::warn_if_metric_is_missing(const Metrics& metrics) {
  const std::optional<std::string>& name = config_.checkpointing.metric_name;
  if (!name || metrics.contains(*name)) return;
  if (is_of_validation(*name) && !has_validation(metrics)) return;
  if (std::exchange(has_warned_, true)) return;
  hooks_.notify(concat("checkpointing.metric_name asks for ", *name,
                       ", which this run has not logged. ",
                       "No checkpoint is deleted until it has. metrics.jsonl shows the names"));
}

void CheckpointManager::write_files(const std::filesystem::path& staged, int64_t updates) const {
  for (const char* name : {"state", "model"}) std::filesystem::create_directory(staged / name);
  hooks_.save(staged, updates);
  const Tokens& stop_ids = config_.generation.stop_token_ids;
  if (config_.lora) {
    model_.write_adapter_configs(staged / "model", stop_ids);
    // A copy, since a link would dangle once either folder was taken elsewhere.
    std::filesystem::copy(staged / "model", staged / "adapter");
  } else {
    model_.write_configs(staged / "model", config_.precision, stop_ids);
  }
  if (hooks_.save_tokenizer) hooks_.save_tokenizer(staged / "model");
}

void CheckpointManager::write(const RunState& state, int64_t updates) {
  const bool with_moments = config_.checkpointing.save_optimizer;
  nlohmann::json info = state_to_json(state);
  info["recipe"] = config_.checkpointing.identity;
  if (hooks_.provenance != nullptr) info.update(nlohmann::json::parse(hooks_.provenance->record()));
  for (const ModelFingerprint& fingerprint : fingerprints_) fingerprint.record_in(info);
  info["ranked_from_step"] = ranked_from_;
  info["has_optimizer_state"] = with_moments;
  info["optimizer_updates"] = updates;
  try {
    const std::filesystem::path staged = folder_.stage(state.step);
    write_files(staged, with_moments ? updates : 0);
    folder_.seal(state.step, std::move(info));
  } catch (const FatalError&) {
    throw;  // Other ranks may still be writing. The next save clears up.
  } catch (const std::exception& error) {
    folder_.discard(state.step);
    throw RunError("Step ", state.step, " could not be saved: ", error.what(),
                   "\nEarlier checkpoints are intact");
  }
}

void CheckpointManager::amend_metrics(const RunState& state) {
  if (latest_path_ && state.step == latest_step_)
    folder_.amend(state.step, {{"metrics", state.metrics}});
}

void CheckpointManager::publish(int64_t step) {
  latest_path_ = folder_.publish(step);
  latest_step_ = step;
  // Every validation gives the default metric, so steps that lack it can never be the best. Any
  // other name may be a mistake, and ranking by it would delete the steps that were meant.
  const std::optional<std::string>& name = config_.checkpointing.metric_name;
  if (!name || *name == "validation/accuracy" || folder_.has_metric(*name))
    folder_.prune(retention());
}

}  // namespace samestep
