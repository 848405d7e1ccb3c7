#include "train/packing.h"

#include <algorithm>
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

// Runs of one group's samples that fit in a micro-batch with their prompt.
std::vector<Bundle> bundle_groups(std::span<const SampleRef> samples, int64_t max_tokens) {
  std::vector<Bundle> bundles;
  for (const SampleRef& ref : samples) {
    const int64_t rows = std::ssize(input_tokens(*ref.sample));
    if (bundles.empty() || bundles.back().samples[0].group != ref.group ||
        bundles.back().rows + rows > max_tokens) {
      bundles.push_back({{}, std::ssize(ref.group->prompt)});
    }
    bundles.back().samples.push_back(ref);
    bundles.back().rows += rows;
  }
  return bundles;
}

}  // namespace

std::vector<SampleRef> all_samples(std::span<Group> groups) {
  std::vector<SampleRef> samples;
  for (Group& group : groups) {
    for (Sample& sample : group.samples) samples.push_back({&group, &sample});
  }
  return samples;
}

std::vector<MicroBatch> pack_micro_batches(std::span<const SampleRef> samples, int64_t max_tokens) {
  std::vector<Bundle> bundles = bundle_groups(samples, max_tokens);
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

ScoringBatch lay_out(const MicroBatch& samples) {
  ScoringBatch scored;
  Batch& batch = scored.batch;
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
