#include "train/packing.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace samestep {
namespace {

// Nothing is predicted from a sample's last token, so it needs no row.
std::span<const Token> input_tokens(const Sample& sample) {
  return std::span(sample.tokens).first(sample.tokens.size() - 1);
}

struct Bundle {
  MicroBatch samples;
  int64_t rows = 0;
};

bool shares_prompt(const MicroBatch& samples, const SampleRef& next) {
  return !samples.empty() && samples.back().group == next.group;
}

int64_t added_rows(const MicroBatch& samples, const SampleRef& next) {
  return std::ssize(input_tokens(*next.sample)) +
         (shares_prompt(samples, next) ? 0 : std::ssize(next.group->prompt));
}

enum class Runs : uint8_t { kOfOneGroup, kOfAnyGroups };

// Runs of consecutive samples that fit in a micro-batch with their prompts.
std::vector<Bundle> bundle(std::span<const SampleRef> samples, int64_t max_tokens, Runs runs) {
  std::vector<Bundle> bundles;
  for (const SampleRef& ref : samples) {
    if (bundles.empty() ||
        (runs == Runs::kOfOneGroup && !shares_prompt(bundles.back().samples, ref)) ||
        bundles.back().rows + added_rows(bundles.back().samples, ref) > max_tokens) {
      bundles.emplace_back();
    }
    bundles.back().rows += added_rows(bundles.back().samples, ref);
    bundles.back().samples.push_back(ref);
  }
  return bundles;
}

// Tries two packings. Sorting suits long samples, and in order a group can be cut anywhere.
std::vector<MicroBatch> pack_in_fewest(std::span<const SampleRef> samples, int64_t max_tokens,
                                       Groups groups) {
  std::vector<MicroBatch> sorted = pack_micro_batches(samples, max_tokens, groups);
  if (groups == Groups::kWhole) return sorted;
  std::vector<MicroBatch> in_order;
  for (Bundle& run : bundle(samples, max_tokens, Runs::kOfAnyGroups))
    in_order.push_back(std::move(run.samples));
  return in_order.size() < sorted.size() ? in_order : sorted;
}

}  // namespace

std::vector<SampleRef> all_samples(std::span<Group> groups) {
  std::vector<SampleRef> samples;
  for (Group& group : groups) {
    for (Sample& sample : group.samples) samples.push_back({&group, &sample});
  }
  return samples;
}

std::vector<MicroBatch> pack_micro_batches(std::span<const SampleRef> samples, int64_t max_tokens,
                                           Groups groups) {
  const int64_t most = groups == Groups::kWhole ? std::numeric_limits<int64_t>::max() : max_tokens;
  std::vector<Bundle> bundles = bundle(samples, most, Runs::kOfOneGroup);
  std::ranges::stable_sort(bundles, std::greater(), &Bundle::rows);
  std::vector<MicroBatch> batches;
  std::vector<int64_t> room;
  for (const Bundle& bundle : bundles) {
    const size_t index =
        std::ranges::find_if(room, [&](int64_t rows) { return rows >= bundle.rows; }) -
        room.begin();
    if (index == room.size()) {
      batches.emplace_back();
      room.push_back(max_tokens);
    }
    batches[index].insert(batches[index].end(), bundle.samples.begin(), bundle.samples.end());
    room[index] -= bundle.rows;
  }
  return batches;
}

int64_t rows_of(const MicroBatch& samples) {
  int64_t rows = 0;
  const Group* current = nullptr;
  for (const auto& [group, sample] : samples) {
    if (std::exchange(current, group) != group) rows += std::ssize(group->prompt);
    rows += std::ssize(input_tokens(*sample));
  }
  return rows;
}

std::vector<MicroBatch> pack_evenly(std::span<const SampleRef> samples, int64_t max_tokens,
                                    int64_t multiple, Groups groups) {
  if (multiple == 1) return pack_micro_batches(samples, max_tokens, groups);
  std::vector<MicroBatch> best = pack_in_fewest(samples, max_tokens, groups);
  const int64_t count = round_up(std::ssize(best), multiple);
  // Bisects for the smallest budget that needs no more micro-batches.
  for (int64_t low = 0, high = max_tokens; high - low > 1;) {
    const int64_t budget = (low + high) / 2;
    std::vector<MicroBatch> trial = pack_in_fewest(samples, budget, groups);
    const bool fits = std::ssize(trial) <= count;
    (fits ? high : low) = budget;
    if (fits) best = std::move(trial);
  }
  best.resize(count);
  std::ranges::stable_sort(best, std::greater(), rows_of);
  return best;
}

ScoringBatch lay_out(const MicroBatch& samples) {
  ScoringBatch scored;
  BatchLayout& batch = scored.batch;
  const Group* current = nullptr;
  int64_t last_prompt_row = 0;
  for (const auto& [group, sample] : samples) {
    if (std::exchange(current, group) != group) {
      batch.recurrence.push_back({batch.rows(), std::ssize(group->prompt)});
      batch.add_tokens(group->prompt);
      batch.attention.add_prompt(std::ssize(group->prompt));
      last_prompt_row = batch.rows() - 1;
    }
    for (const Turn& turn : sample->turns) {
      for (int64_t i = turn.begin; i < turn.end; ++i) {
        batch.head_rows.push_back(i == 0 ? last_prompt_row : batch.rows() + i - 1);
        scored.targets.push_back(sample->tokens[i]);
      }
    }
    batch.add_tokens(input_tokens(*sample));
    batch.attention.add_continuation(std::ssize(input_tokens(*sample)));
    batch.recurrence.back().branch_rows.push_back(std::ssize(input_tokens(*sample)));
  }
  return scored;
}

RouteRecord recorded_routes(const MicroBatch& samples, int64_t ids_per_token) {
  RouteRecord routes;
  const auto append = [&](const RouteRecord& recorded, size_t tokens) {
    routes.insert(routes.end(), recorded.begin(), recorded.end());
    if (recorded.empty()) routes.resize(routes.size() + tokens * ids_per_token, -1);
  };
  const Group* current = nullptr;
  for (const auto& [group, sample] : samples) {
    if (std::exchange(current, group) != group) append(group->prompt_routes, group->prompt.size());
    append(sample->routes, input_tokens(*sample).size());
  }
  return routes;
}

}  // namespace samestep
