#include "run/checkpoints.h"

#include <map>
#include <random>

#include "core/json_fields.h"
#include "run/crew.h"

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
  state.data.backlog = info.get_or<std::vector<int64_t>>("backlog", {});
  info.read("consumed_samples", state.consumed_samples);
  state.data.settled = info.get_or("settled_prompts", state.consumed_samples);
  info.read("total_valid_tokens", state.total_valid_tokens);
  info.read("log_dir", state.log_dir);
  for (const auto& [name, value] : info.raw("metrics").items()) {
    if (value.is_number()) state.metrics[name] = value;  // JSON writes NaN as null.
  }
  return state;
}

// Keys at their defaults are absent, so a later version can add keys and still resume this one's
// runs.
std::string describe_changes(const JsonFields& info, Identity current) {
  const std::string unset = "the default";
  const JsonFields saved = info.section("recipe");
  for (const auto& [key, value] : info.raw("recipe").items()) current.try_emplace(key, unset);
  std::string changes;
  for (const auto& [key, now] : current) {
    const std::string before = saved.get_or(key, unset);
    if (before != now) changes += concat("\n  ", key, ": was ", before, ", is ", now);
  }
  return changes;
}

JsonFields fields_of(const Checkpoint& saved) { return {saved.info, saved.path / kInfoFile}; }

std::vector<uint64_t> checksums_over(Crew& crew, const std::vector<std::string>& paths) {
  std::vector<std::vector<std::string>> shares(crew.ranks());
  for (size_t i = 0; i < paths.size(); ++i) shares[i % shares.size()].push_back(paths[i]);
  const auto by_rank = crew.run(&Worker::checksums, shares);
  std::vector<uint64_t> sums(paths.size());
  for (size_t i = 0; i < paths.size(); ++i) sums[i] = by_rank[i % shares.size()][i / shares.size()];
  return sums;
}

}  // namespace

Checkpoints::Checkpoints(const std::filesystem::path& directory, const RunConfig& config,
                         const Edge& edge, const ModelFolder& model, Crew& crew)
    : folder_(directory, [&crew](const auto& paths) { return checksums_over(crew, paths); }),
      config_(config),
      edge_(edge),
      model_(model),
      crew_(crew) {
  if (crew.ranks() > 1) check_that_ranks_share_folder();
}

// Better now than at the first save.
void Checkpoints::check_that_ranks_share_folder() {
  const std::filesystem::path probe = folder_.path() / concat(".probe-", std::random_device()());
  write_file(probe, "");
  try {
    then_in_any_case([&] { crew_.run_all(&Worker::checksums, {probe}); },
                     [&] { std::filesystem::remove(probe); });
  } catch (const InputError& error) {
    throw InputError("checkpointing.checkpoint_dir must be a folder that every host sees. ",
                     error.what());
  }
}

std::optional<RunState> Checkpoints::resume() {
  Observer& observer = *edge_.observer;
  const auto saved =
      folder_.newest_whole([&](const std::string& text) { observer.on_notice(text); });
  if (!saved) return std::nullopt;
  const JsonFields info = fields_of(*saved);
  RunState state = state_from_json(info);
  refuse_changes(*saved, state);
  for (const int64_t row : state.data.backlog) {
    if (row < 0 || row >= edge_.train.prompts->size())
      info.refuse("backlog", "names row ", row, ", which data.train does not have");
  }
  const bool has_moments = info.get<bool>("has_optimizer_state");
  crew_.run_all(&Worker::load,
                {saved->path, has_moments ? info.get<int64_t>("optimizer_updates") : 0});
  observer.on_notice(concat("Resuming from ", saved->path.string(),
                            has_moments ? "" : ", with a fresh optimizer: save_optimizer was off"));
  latest_step_ = state.step;
  latest_path_ = saved->path;
  return state;
}

void Checkpoints::refuse_changes(const Checkpoint& saved, RunState& state) const {
  const JsonFields info = fields_of(saved);
  std::string changes = describe_changes(info, config_.checkpointing.identity);
  if (info.get<std::string>("data_fingerprint") != edge_.data_fingerprint) {
    changes += "\n  data.train: its prompts or answers differ, so the epoch would start afresh";
    state.data.position.offset = 0;
    state.data.backlog.clear();
  }
  if (changes.empty()) return;
  const std::string report =
      concat("This run differs from the one saved in ", saved.path.string(), ":", changes);
  if (changes.find("\n  lora.") != std::string::npos) {
    throw InputError(report, "\nLoRA's settings cannot change within a run. To build on it, give ",
                     "policy.model_name=", (saved.path / "model").string(),
                     " and another checkpointing.checkpoint_dir");
  }
  if (!config_.checkpointing.allow_changes) {
    throw InputError(report, "\nSet checkpointing.allow_changes=true to go on all the same, or ",
                     "another checkpointing.checkpoint_dir to start afresh");
  }
  edge_.observer->on_notice(report);
}

void Checkpoints::write(const RunState& state, int64_t updates) {
  const bool with_moments = config_.checkpointing.save_optimizer;
  nlohmann::json info = state_to_json(state);
  info["recipe"] = config_.checkpointing.identity;
  info["data_fingerprint"] = edge_.data_fingerprint;
  info["has_optimizer_state"] = with_moments;
  info["optimizer_updates"] = updates;
  try {
    const std::filesystem::path staged = folder_.stage(state.step);
    for (const char* name : {"state", "model"}) std::filesystem::create_directory(staged / name);
    crew_.run_all(&Worker::save, {staged, with_moments ? updates : 0});
    if (config_.lora) {
      std::filesystem::create_directory(staged / "adapter");
      crew_.run_all(&Worker::export_adapters, {staged});
    }
    model_.write_configs(staged / "model", config_.precision);
    if (edge_.save_tokenizer) edge_.save_tokenizer(staged / "model");
    folder_.seal(state.step, std::move(info));
  } catch (const FatalError&) {
    throw;  // Other ranks may still be writing. The next save clears up.
  } catch (const std::exception& error) {
    folder_.discard(state.step);
    throw RunError("Step ", state.step, " could not be saved: ", error.what(),
                   "\nEarlier checkpoints are intact");
  }
}

void Checkpoints::amend_metrics(const RunState& state) {
  if (latest_path_ && state.step == latest_step_)
    folder_.amend(state.step, {{"metrics", state.metrics}});
}

void Checkpoints::publish(int64_t step) {
  const CheckpointConfig& config = config_.checkpointing;
  latest_path_ = folder_.publish(step);
  latest_step_ = step;
  folder_.prune({config.metric_name, config.higher_is_better, config.keep_top_k});
}

}  // namespace samestep
