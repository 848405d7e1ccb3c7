#include "ops/cuda/decode_graphs.h"

#include <algorithm>
#include <bit>

#include "core/types.h"
#include "ops/cuda/check.h"

namespace samestep::cuda {

DecodeGraphs::DecodeGraphs(const Platform& platform, const DecodeLimits& limits)
    : platform_(platform), most_rows_(limits.rows), vocab_(limits.vocab) {
  if (platform.paths.has(Path::kLibraryProducts))
    most_rows_ = std::min(limits.rows, platform.library_rows - 1);
  if (!platform.paths.has(Path::kGraphs)) most_rows_ = 0;
}

// Powers of two up to a product's smallest tile, and from there under a quarter of padding.
int64_t DecodeGraphs::bucket_of(int64_t rows) const {
  constexpr int64_t kTileRows = 16;
  if (rows > most_rows_) return rows;
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
  return std::min(rows <= kTileRows ? power : round_up(rows, std::max(kTileRows, power / 8)),
                  most_rows_);
}

void DecodeGraphs::forget() {
  graphs_.clear();
  capture_ = nullptr;
}

void DecodeGraphs::run(int64_t rows, const DecodeStep& step) {
  if (rows > most_rows_) return step.launch();
  if (!capture_) capture_ = platform_.runtime.new_capture(platform_.card.device);
  if (!graphs_.contains(rows)) graphs_.emplace(rows, checked_graph(step));
  if (const Replay& replay = graphs_[rows]) return replay();
  most_rows_ = 0;
  forget();
  step.launch();
}

// The plain launch comes first, as it loads every kernel, connects the ranks, and shows whether any
// op is portable.
Replay DecodeGraphs::checked_graph(const DecodeStep& step) {
  const int64_t portable_runs = *platform_.portable_runs;
  const std::vector<int64_t> expected = step.rehearse(step.launch);
  if (step.on_any_rank(*platform_.portable_runs != portable_runs)) return {};
  const auto fails = [&](const std::function<std::string()>& check) {
    const std::string faults = faults_of(check);
    if (!faults.empty()) warn_of_failure(platform_, Path::kGraphs, faults);
    return step.on_any_rank(!faults.empty());
  };
  Replay replay;
  const auto capture = [&] {
    replay = capture_([&] {
      // One block for the most logits, or the pool would gain another for each larger bucket.
      if (graphs_.empty()) platform_.empty({most_rows_, vocab_});
      step.launch();
    });
    return "";
  };
  const auto compare = [&] {
    return step.rehearse(replay) == expected ? "" : "\n  a replay differs from the plain launch";
  };
  return fails(capture) || fails(compare) ? Replay() : replay;
}

}  // namespace samestep::cuda
