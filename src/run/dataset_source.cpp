#include "run/dataset_source.h"

#include <algorithm>

#include "core/error.h"
#include "core/timer.h"

namespace samestep {
namespace {

constexpr int64_t kValidationRowsAtOnce = 1024;

bool is_trained(Token token) { return token < 0; }

Sample sample_of(std::span<const Token> marked) {
  Sample sample;
  for (const Token token : marked) {
    const int64_t at = std::ssize(sample.tokens);
    sample.tokens.push_back(is_trained(token) ? ~token : token);
    if (!is_trained(token)) continue;
    if (sample.turns.empty() || sample.turns.back().end != at) sample.turns.push_back({at, at});
    ++sample.turns.back().end;
  }
  return sample;
}

// The prompt is what the sequences share before any is trained on. A rejected sample scores 0.
Group group_of(int64_t row, const std::vector<Tokens>& sequences) {
  const Tokens& first = sequences.front();
  auto end = std::ranges::find_if(first, is_trained);
  for (const Tokens& other : sequences)
    end = std::mismatch(first.begin(), end, other.begin(), other.end()).first;
  Group group{row, {first.begin(), end}, {}};
  for (const Tokens& sequence : sequences) {
    Sample sample = sample_of(std::span(sequence).subspan(group.prompt.size()));
    sample.score = sample.reward = group.samples.empty() ? 1 : 0;
    group.samples.push_back(std::move(sample));
  }
  return group;
}

void check_ids(const Task& task, const char* name, const Architecture& model) {
  const Token largest = task.demonstrations->largest_id();
  check_sequence(model, {&largest, 1}, 1, name);
}

}  // namespace

Group DatasetSource::Rows::group(int64_t row) const {
  Group group = group_of(row, source_.sequences(row));
  for (size_t i = 0; i < group.samples.size() && !reference_totals_.empty(); ++i)
    group.samples[i].reference_total = reference_totals_[row * group.samples.size() + i];
  return group;
}

void DatasetSource::Rows::remember(std::span<const Group> groups) {
  for (const Group& group : groups) {
    const size_t each = group.samples.size();
    for (size_t i = 0; i < each && group.samples[i].reference_total; ++i) {
      reference_totals_.resize(source_.size() * each);
      reference_totals_[group.row * each + i] = group.samples[i].reference_total;
    }
  }
}

void DatasetSource::check(const ModelFolder& folder, const RunConfig& config, const Edge& edge) {
  check_ids(edge.train, "data.train", *folder.architecture());
  if (edge.validation) check_ids(*edge.validation, "data.validation", *folder.architecture());
  const int64_t rows = edge.train.demonstrations->size();
  if (rows >= config.rollout.num_prompts_per_step) return;
  throw InputError("data.train has ", rows, " usable rows, but a step takes ",
                   config.rollout.num_prompts_per_step,
                   ". Add rows, or lower policy.train_global_batch_size");
}

DatasetSource::DatasetSource(Deployment& ranks, const RunConfig& config, const Edge& edge)
    : ranks_(ranks),
      config_(config),
      order_(edge.train.demonstrations->size(), config.rollout.num_prompts_per_step,
             config.rollout.max_num_epochs, config.rollout.shuffle, RandomKey(config.seed)),
      training_(*edge.train.demonstrations) {}

void DatasetSource::begin(int64_t step, const DataCursor& cursor) {
  ledger_.emplace(order_, cursor);
  ranks_.refit(step);
}

std::vector<Group> DatasetSource::take(const Heartbeat& /*heartbeat*/) {
  std::vector<Group> groups;
  if (ledger_->prompts_left() < order_.batch_size()) return groups;
  for (const auto& [id, row] : ledger_->draw()) groups.emplace_back(training_.group(row)).id = id;
  return groups;
}

StepResult DatasetSource::close_step(std::span<const Group> groups) {
  training_.remember(groups);
  size_t tokens = 0;
  for (const Group& group : groups) {
    ledger_->settle(group.id);
    for (const Sample& sample : group.samples) tokens += group.prompt.size() + sample.tokens.size();
  }
  return {{{"train/total_num_tokens", static_cast<double>(tokens)}}, ledger_->cursor(), {}, {}};
}

Metrics DatasetSource::refit(int64_t step, const Heartbeat& /*heartbeat*/) {
  ranks_.refit(step);
  return {};
}

Metrics DatasetSource::validate(const Task& task, const Heartbeat& heartbeat) {
  const Stopwatch watch;
  if (!held_out_) held_out_.emplace(*task.demonstrations);
  const int64_t rows = config_.validation.prompts_of(task.demonstrations->size());
  const int64_t each = config_.rollout.num_generations_per_prompt;
  Learner learner = ranks_.learner(/*step=*/0);
  for (int64_t first = 0; first < rows; first += kValidationRowsAtOnce) {
    std::vector<Group> groups;
    for (int64_t row = first; row < std::min(first + kValidationRowsAtOnce, rows); ++row)
      groups.push_back(held_out_->group(row));
    learner.validate(groups, [&](int64_t done, int64_t) { heartbeat(first + done / each, rows); });
    held_out_->remember(groups);
  }
  Metrics metrics = learner.validation_metrics();
  metrics["timing/validation/total_validation_time"] = watch.seconds();
  return metrics;
}

}  // namespace samestep
