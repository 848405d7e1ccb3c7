#include "checkpoint/checkpoint_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "core/error.h"

namespace samestep {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kFormatVersion = 2;  // Format 1 differs only in its identity, which Python migrates.

constexpr std::string_view kPublished = "step_";
// A folder on its way in or out. It is never read, and may always be deleted.
constexpr std::string_view kTemporary = "tmp_step_";
constexpr std::string_view kDamaged = "damaged_step_";

constexpr std::string_view kEarlierRun = "earlier_";

constexpr const char* kChooseAnother = " Set checkpointing.checkpoint_dir to another folder.";

fs::path step_path(const fs::path& folder, std::string_view prefix, int64_t step) {
  return folder / concat(prefix, step);
}

// The N of each <prefix>N in the folder, highest first.
std::vector<int64_t> steps_in(const fs::path& folder, std::string_view prefix) {
  std::vector<int64_t> steps;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(prefix)) continue;
    int64_t step = -1;
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
    if (step >= 0 && name == concat(prefix, step)) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater{});
  return steps;
}

// Runs `action`, and rewords what std::filesystem throws as one of our errors.
template <class Error, class Action>
auto attempt(const char* verb, const Action& action) {
  try {
    return action();
  } catch (const fs::filesystem_error& error) {
    throw Error("cannot ", verb, " ", error.path1().string(), ": ", error.code().message());
  }
}

// On a file of its own, because NFS locks only what is open for writing. The lock dies with the
// process, so a killed run leaves nothing to clear up.
Descriptor lock(const fs::path& folder) {
  const fs::path path = folder / ".lock";
  Descriptor descriptor(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (descriptor.get() < 0) {
    throw fs::filesystem_error("open", path, std::error_code(errno, std::generic_category()));
  }
  // Any other failure means a file system without locks, which is no reason to refuse the run.
  if (::flock(descriptor.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError("another run is using ", folder.string(),
                     ". Stop it, or set checkpointing.checkpoint_dir to another folder.");
  }
  return descriptor;
}

json read_info(const fs::path& checkpoint) {
  const fs::path path = checkpoint / kInfoFile;
  json info = read_json(path);
  if (!info.is_object()) throw InputError(path.string(), " is not a JSON object");
  return info;
}

bool is_readable(const json& version) {
  return version.is_number_integer() && version >= 1 && version <= kFormatVersion;
}

// These must not count as damaged, or perfectly good checkpoints would be set aside.
void refuse_other_formats(const Checkpoint& checkpoint) {
  const std::string path = checkpoint.path.string();
  const auto version = checkpoint.info.find("format_version");
  if (version == checkpoint.info.end()) {
    throw InputError(path, " is another tool's checkpoint: its ", kInfoFile,
                     " has no format_version.", kChooseAnother);
  }
  if (!is_readable(*version)) {
    throw InputError(path, " has format_version ", *version,
                     ", and this Samestep reads only up to ", kFormatVersion,
                     ". Upgrade Samestep to resume it.");
  }
}

// The message of the InputError that `check` throws, if it throws one.
template <class Check>
std::optional<std::string> fault_of(const Check& check) {
  try {
    check();
    return std::nullopt;
  } catch (const InputError& error) {
    return error.what();
  }
}

// Fills in the checkpoint's info, and says what is wrong with it, if anything.
std::optional<std::string> inspect(Checkpoint& checkpoint, const Checksummer& checksummer) {
  if (auto fault = fault_of([&] { checkpoint.info = read_info(checkpoint.path); })) return fault;
  refuse_other_formats(checkpoint);
  return fault_of(
      [&] { check_manifest(checkpoint.path, checkpoint.info["manifest"], checksummer); });
}

void set_aside(const fs::path& folder, int64_t step) {
  const fs::path first_choice = step_path(folder, kDamaged, step);
  fs::path target = first_choice;
  for (int copy = 2; fs::exists(fs::symlink_status(target)); ++copy) {
    target = concat(first_choice.string(), '.', copy);
  }
  fs::rename(step_path(folder, kPublished, step), target);
}

constexpr double kNoMerit = -HUGE_VAL;

// Higher is better.
double merit(const json& info, const Retention& retention) {
  const auto metrics = info.find("metrics");
  if (!retention.metric_name || metrics == info.end()) return kNoMerit;
  const auto value = metrics->find(*retention.metric_name);
  if (value == metrics->end() || !value->is_number()) return kNoMerit;
  return retention.higher_is_better ? value->get<double>() : -value->get<double>();
}

using Ranking = std::vector<std::pair<double, int64_t>>;  // Merits and steps.

// Best first, ties to the newer. What we cannot tell to be ours is left out, so it is never pruned.
Ranking rank(const fs::path& folder, const Retention& retention) {
  Ranking ranking;
  for (const int64_t step : steps_in(folder, kPublished)) {
    if (step < retention.ranked_from) continue;
    json info;
    if (fault_of([&] { info = read_info(step_path(folder, kPublished, step)); })) continue;
    if (is_readable(info["format_version"])) ranking.emplace_back(merit(info, retention), step);
  }
  std::ranges::sort(ranking, std::greater{});
  return ranking;
}

// Renames first, so that a kill never leaves half a step_N.
void remove_checkpoint(const fs::path& folder, int64_t step) {
  const fs::path doomed = step_path(folder, kTemporary, step);
  fs::remove_all(doomed);
  fs::rename(step_path(folder, kPublished, step), doomed);
  sync_to_disk(folder);
  fs::remove_all(doomed);
}

}  // namespace

CheckpointFolder::CheckpointFolder(fs::path path, Checksummer checksummer)
    : path_(std::move(path)), checksummer_(std::move(checksummer)) {
  try {
    fs::create_directories(path_);
    lock_ = lock(path_);
    fs::create_directory(path_ / ".probe");  // Fails now if the first save would.
    fs::remove(path_ / ".probe");
  } catch (const fs::filesystem_error& error) {
    throw InputError("cannot write checkpoints to ", path_.string(), ": ", error.code().message(),
                     ".", kChooseAnother);
  }
}

std::optional<Checkpoint> CheckpointFolder::newest_whole(const Notify& notify) const {
  const auto steps = attempt<InputError>("list", [&] { return steps_in(path_, kPublished); });
  std::string newest_fault;
  for (const int64_t step : steps) {
    Checkpoint checkpoint{step, step_path(path_, kPublished, step), {}};
    const std::optional<std::string> fault = inspect(checkpoint, checksummer_);
    if (!fault) return checkpoint;
    notify(concat("Checkpoint ", checkpoint.path.string(), " is damaged: ", *fault));
    if (newest_fault.empty()) newest_fault = *fault;
  }
  if (steps.empty()) return std::nullopt;
  throw InputError("every checkpoint in ", path_.string(), " is damaged (", newest_fault,
                   "). Restore one, or start again with --fresh.");
}

fs::path CheckpointFolder::stage(int64_t step) {
  return attempt<RunError>("prepare", [&] {
    for (const int64_t leftover : steps_in(path_, kTemporary)) {
      fs::remove_all(step_path(path_, kTemporary, leftover));
    }
    fs::path staged = step_path(path_, kTemporary, step);
    fs::create_directory(staged);
    return staged;
  });
}

void CheckpointFolder::seal(int64_t step, json info) {
  const fs::path staged = step_path(path_, kTemporary, step);
  attempt<RunError>("seal", [&] {
    fs::remove(staged / kInfoFile);  // It cannot list its own checksum.
    info["format_version"] = kFormatVersion;
    if (const auto fault =
            fault_of([&] { info["manifest"] = make_manifest(staged, checksummer_); })) {
      throw RunError(*fault);  // These files are our own work, not the user's input.
    }
    write_file(staged / kInfoFile, info.dump(2) + '\n');
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(staged)) {
      sync_to_disk(entry.path());
    }
    sync_to_disk(staged);
  });
}

fs::path CheckpointFolder::publish(int64_t step) {
  const fs::path staged = step_path(path_, kTemporary, step);
  return attempt<RunError>("rename", [&] {
    if (!fs::exists(staged / kInfoFile)) throw RunError(staged.string(), " has not been sealed");
    for (const int64_t other : steps_in(path_, kPublished)) {
      if (other >= step) set_aside(path_, other);
    }
    fs::path published = step_path(path_, kPublished, step);
    fs::rename(staged, published);
    sync_to_disk(path_);
    return published;
  });
}

void CheckpointFolder::amend(int64_t step, const json& changes) {
  const fs::path checkpoint = step_path(path_, kPublished, step);
  json info = read_info(checkpoint);
  info.update(changes);
  const fs::path draft = path_ / ".info.tmp";
  write_file(draft, info.dump(2) + "\n");
  sync_to_disk(draft);
  attempt<RunError>("rename", [&] { fs::rename(draft, checkpoint / kInfoFile); });
}

void CheckpointFolder::discard(int64_t step) {
  std::error_code ignored;
  fs::remove_all(step_path(path_, kTemporary, step), ignored);
}

bool CheckpointFolder::would_rank(double value, const Retention& retention) const {
  const Ranking ranking = attempt<RunError>("list", [&] { return rank(path_, retention); });
  const int64_t keep = retention.keep_top_k.value_or(1);
  const double to_beat = std::ssize(ranking) < keep ? kNoMerit : ranking[keep - 1].first;
  return (retention.higher_is_better ? value : -value) > to_beat;
}

bool CheckpointFolder::has_metric(const std::string& name) const {
  const Ranking ranking = attempt<RunError>("list", [&] { return rank(path_, {name, true, {}}); });
  return !ranking.empty() && ranking[0].first != kNoMerit;
}

void CheckpointFolder::prune(const Retention& retention) {
  if (!retention.keep_top_k) return;
  const int64_t keep = *retention.keep_top_k;
  attempt<RunError>("prune", [&] {
    const Ranking ranking = rank(path_, retention);
    if (ranking.empty()) return;
    const int64_t latest = std::ranges::max(ranking, {}, &Ranking::value_type::second).second;
    int64_t place = 0;
    for (const auto& [value, step] : ranking) {
      if (++place > keep && step != latest) remove_checkpoint(path_, step);
    }
  });
}

std::optional<fs::path> CheckpointFolder::set_all_aside() {
  return attempt<RunError>("set aside", [&]() -> std::optional<fs::path> {
    std::vector<int64_t> steps = steps_in(path_, kPublished);
    if (steps.empty()) return std::nullopt;
    const std::vector<int64_t> earlier = steps_in(path_, kEarlierRun);
    fs::path target = step_path(path_, kEarlierRun, earlier.empty() ? 1 : earlier[0] + 1);
    fs::create_directory(target);
    std::ranges::reverse(steps);  // The newest goes last, so a kill leaves that run to resume.
    for (const int64_t step : steps)
      fs::rename(step_path(path_, kPublished, step), step_path(target, kPublished, step));
    sync_to_disk(target);
    sync_to_disk(path_);
    return target;
  });
}

}  // namespace samestep
