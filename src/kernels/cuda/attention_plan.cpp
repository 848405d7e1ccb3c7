#include "kernels/cuda/attention_plan.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/interval.h"

namespace samestep::cuda {
namespace {

template <class Entry, class... Fields>
Entry entry_of(Fields... fields) {
  return {static_cast<int32_t>(fields)...};
}

// How many keys two contexts begin with that lie in the same slots.
int64_t shared_keys(std::span<const KeyTile> a, std::span<const KeyTile> b) {
  int64_t keys = 0;
  for (size_t i = 0; i < std::min(a.size(), b.size()) && a[i].index == b[i].index; ++i) {
    keys += std::min(a[i].count, b[i].count);
    if (a[i].count != b[i].count) break;
  }
  return keys;
}

class Planner {
 public:
  Planner(const AttentionLayout& layout, const AttentionOptions& options, AttentionPlan& plan)
      : layout_(layout), options_(options), plan_(plan) {
    if (options.is_cached) return;
    row_of_tile_.resize(layout.tiles_written());
    for (int64_t row = 0; row < std::ssize(layout.slots); ++row) {
      if (layout.slots[row] % kTileSlots == 0) row_of_tile_[layout.slots[row] / kTileSlots] = row;
    }
  }

  void add(const Segment& segment) {
    const int64_t first_run = std::ssize(plan_.runs);
    add_runs(layout_.context_of(segment));
    for (int64_t i = 1; i <= segment.rows; ++i)
      plan_.rows.push_back(entry_of<AttentionRow>(segment.position + i));
    if (segment.rows == 1 && options_.partials_per_row > 0) return add_split(segment, first_run);
    const int64_t most_rows = std::max<int64_t>(kWholeTaskQueries / options_.group, 1);
    for (int64_t done = 0; done < segment.rows; done += most_rows) {
      const int64_t rows = std::min(most_rows, segment.rows - done);
      const int64_t position = segment.position + done;
      const int64_t first_key = first_read(position + 1, options_.window);
      plan_.whole.push_back(entry_of<QueryTask>(
          segment.row + done, rows, first_key, position + rows, run_holding(first_key, first_run)));
    }
  }

 private:
  int64_t run_holding(int64_t key, int64_t run) const {
    while (plan_.runs[run].end <= key) ++run;
    return run;
  }

  void add_runs(std::span<const KeyTile> context) {
    int64_t position = 0;
    for (const auto& [tile, count] : context) {
      const int64_t offset =
          (options_.is_cached ? tile * kTileSlots : row_of_tile_[tile]) - position;
      if (position > 0 && plan_.runs.back().offset == offset) plan_.runs.pop_back();
      position += count;
      plan_.runs.push_back(entry_of<KeyRun>(position, offset));
    }
  }

  // A row joins the tasks of the row before for the spans that they share, which are then read
  // once.
  void add_split(const Segment& segment, int64_t run) {
    const int64_t keys = segment.position + 1;
    const int64_t end_span = ceil_div(keys, kSpanKeys);
    const int64_t begin = first_read(keys, options_.window);
    const int64_t first_span = std::max(end_span - options_.partials_per_row, begin / kSpanKeys);
    plan_.rows.back() =
        entry_of<AttentionRow>(keys, plan_.partials - first_span, first_span, end_span);
    plan_.partials += end_span - first_span;
    const std::span<const KeyTile> context = layout_.context_of(segment);
    const int64_t shared = shared_keys(std::exchange(last_context_, context), context);
    task_of_span_.resize(std::max(std::ssize(task_of_span_), end_span), -1);
    for (int64_t span = first_span; span < end_span; ++span) {
      const int64_t first_key = span == first_span ? begin : span * kSpanKeys;
      const int64_t end_key = std::min((span + 1) * kSpanKeys, keys);
      run = run_holding(first_key, run);
      const auto own = entry_of<QueryTask>(segment.row, 1, first_key, end_key, run, span);
      if (end_key <= shared && join(task_of_span_[span], own)) continue;
      task_of_span_[span] = std::ssize(plan_.split);
      plan_.split.push_back(own);
    }
  }

  bool join(int64_t index, const QueryTask& next) {
    if (index < 0) return false;
    QueryTask& task = plan_.split[index];
    const bool joins = task.first_row + task.rows == next.first_row &&
                       task.first_key == next.first_key && task.end_key == next.end_key &&
                       (task.rows + 1) * options_.group <= kSplitTaskQueries;
    if (joins) ++task.rows;
    return joins;
  }

  const AttentionLayout& layout_;
  const AttentionOptions& options_;
  AttentionPlan& plan_;
  std::vector<int64_t> row_of_tile_;
  std::span<const KeyTile> last_context_;
  std::vector<int64_t> task_of_span_;  // The latest.
};

}  // namespace

AttentionPlan::AttentionPlan(const AttentionLayout& layout, const AttentionOptions& options) {
  Planner planner(layout, options, *this);
  for (const Segment& segment : layout.segments) planner.add(segment);
  // The longest go first, so that the card does not end by waiting for one of them.
  std::ranges::stable_sort(whole, std::greater(),
                           [](const QueryTask& task) { return task.end_key - task.first_key; });
}

KeyPlan::KeyPlan(const AttentionLayout& layout, int64_t window) {
  constexpr int64_t kLeastReaders = 512;
  std::vector<KeyTask> unsplit;
  int64_t work = 0;
  for (const Segment& segment : layout.segments) {
    for (int64_t done = 0; done < segment.rows; done += kKeyTaskKeys) {
      const int64_t row = segment.row + done;
      const int64_t keys = std::min<int64_t>(kKeyTaskKeys, segment.rows - done);
      // A window that ends within the segment reaches none of its continuations.
      const bool ends_within = window > 0 && done + keys + window <= segment.rows;
      const int64_t readers = ends_within ? keys + window : segment.readers_end - row;
      unsplit.push_back(entry_of<KeyTask>(row, keys, segment.position + done, row, readers, -1));
      work += unsplit.back().readers;
    }
  }
  const int64_t most_readers = std::max(kLeastReaders, ceil_div(work, kMostKeyPartials / 2));
  for (const KeyTask& all : unsplit) {
    const int64_t pieces = ceil_div(all.readers, most_readers);
    if (pieces > 1) sums.push_back(entry_of<KeySum>(all.first_row, all.keys, partials, pieces));
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const Interval readers = Interval{all.first_reader, all.readers}.part(piece, pieces);
      tasks.push_back(entry_of<KeyTask>(all.first_row, all.keys, all.position, readers.begin,
                                        readers.size, pieces > 1 ? partials++ : -1));
    }
  }
  std::ranges::stable_sort(tasks, std::greater(), &KeyTask::readers);
}

}  // namespace samestep::cuda
