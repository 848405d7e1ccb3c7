#include "train/passes.h"

#include <algorithm>

#include "objectives/mismatch.h"
#include "train/trainer.h"

namespace samestep {
namespace {

// A pipeline drains after each round. With this many batches, stages idle for under 1/9 of it.
int64_t batches_per_round(const Layout& layout) {
  return layout.pipeline == 1 ? 1 : 8 * layout.pipeline;
}

// A sample whose group has no prompt gets a group of its own.
std::vector<Group> copy_of(const MicroBatch& samples) {
  std::vector<Group> groups;
  const Group* current = nullptr;
  for (const auto& [group, sample] : samples) {
    if (std::exchange(current, group) != group || group->prompt.empty()) {
      groups.push_back({.row = group->row,
                        .prompt = group->prompt,
                        .samples = {},
                        .prompt_routes = group->prompt_routes,
                        .id = group->id});
    }
    groups.back().samples.push_back(*sample);
  }
  return groups;
}

// Passes over parts of one set of samples, which add up to one BatchTotals.
class PassRunner {
 public:
  PassRunner(const TrainerGroup& trainers, const TrainerConfig& config, int64_t samples,
             const Heartbeat& heartbeat, BalanceTerms balance = {})
      : trainers_(trainers),
        config_(config),
        samples_(samples),
        heartbeat_(heartbeat),
        balance_(std::move(balance)) {
    start_again();
  }

  void start_again() {
    done_ = 0;
    totals_ = {};
    if (balance_.scope != BalanceScope::kNone) totals_.balance_loss = 0;
  }

  const BatchTotals& totals() const { return totals_; }

  void run(PassKind kind, std::vector<SampleRef> samples, bool ends_update = false) {
    std::erase_if(samples, [](const SampleRef& ref) { return ref.sample->tokens.empty(); });
    const Place& place = trainers_.place;
    const int64_t budget =
        kind == PassKind::kGradient ? config_.train_mb_tokens : config_.logprob_mb_tokens;
    const std::vector<MicroBatch> batches =
        pack_evenly(samples, budget, place.replicas() * place.layout.pipeline,
                    config_.keeps_groups_whole ? Groups::kWhole : Groups::kMayBeSplit);
    const size_t round = place.replicas() * batches_per_round(place.layout);
    for (size_t first = 0; first < batches.size(); first += round) {
      heartbeat_(done_, samples_);
      run_round(kind, std::span(batches).subspan(first, std::min(round, batches.size() - first)),
                ends_update && first + round >= batches.size());
    }
  }

 private:
  // Batch i goes to replica i % replicas, so those that run together are alike in size.
  void run_round(PassKind kind, std::span<const MicroBatch> batches, bool ends_update) {
    const int64_t replicas = trainers_.place.replicas();
    std::vector<PassCommand> commands(replicas, {kind, {}, {}, balance_, {}, ends_update});
    std::vector<MicroBatch> by_replica(replicas);
    for (int64_t i = 0; i < std::ssize(batches); ++i) {
      PassCommand& command = commands[i % replicas];
      command.batches.push_back(copy_of(batches[i]));
      command.padded_rows.push_back(rows_of(batches[i - i % replicas]));  // They descend.
      std::ranges::copy(batches[i], std::back_inserter(by_replica[i % replicas]));
      done_ += std::ssize(batches[i]);
    }
    int64_t rank = 0;
    for (PassResult& result : trainers_.run(std::move(commands))) {
      record(kind, result, by_replica[trainers_.place.of(rank++).replica()]);
    }
  }

  void record(PassKind kind, PassResult& result, std::span<const SampleRef> samples) {
    for (size_t i = 0; i < result.logprobs.size(); ++i) {
      Sample& sample = *samples[i].sample;
      if (kind == PassKind::kReferenceLogprobs) {
        sample.reference_logprobs = std::move(result.logprobs[i]);
      } else if (kind == PassKind::kTeacherLogprobs) {
        sample.teacher_logprobs = std::move(result.logprobs[i]);
        if (!result.tops.empty()) sample.teacher_top = std::move(result.tops[i]);
      } else if (kind == PassKind::kOldLogprobs || sample.old_logprobs.empty()) {
        sample.old_logprobs = std::move(result.logprobs[i]);
      }
    }
    for (const LossTotals& loss : result.losses) totals_.loss += loss;
    totals_.load += result.load;
    if (totals_.balance_loss) *totals_.balance_loss += result.balance_loss;
  }

  const TrainerGroup& trainers_;
  const TrainerConfig& config_;
  int64_t samples_;
  const Heartbeat& heartbeat_;
  BalanceTerms balance_;
  int64_t done_ = 0;
  BatchTotals totals_;
};

// Runs a pass of its own, if the balance loss is over the whole batch.
BalanceTerms balance_terms(const TrainerGroup& trainers, std::span<const SampleRef> samples,
                           const TrainerConfig& config, const Objective& objective,
                           const Heartbeat& heartbeat) {
  if (!config.balance.has_loss()) return {};
  std::vector<SampleRef> counted;
  int64_t denominator = 0;  // The optimizer divides the whole gradient by the policy loss's.
  for (const SampleRef& ref : samples) {
    if (!ref.sample->counts_in_loss()) continue;
    counted.push_back(ref);
    denominator += objective.is_token_level() ? ref.sample->policy_tokens() : 1;
  }
  BalanceTerms terms{config.balance.moe_router_load_balancing_type, std::ssize(counted),
                     *config.balance.moe_aux_loss_coeff * static_cast<double>(denominator)};
  if (!config.balance.needs_own_pass()) return terms;
  const Heartbeat no_progress = [&](int64_t, int64_t total) { heartbeat(0, total); };
  PassRunner passes(trainers, config, std::ssize(samples), no_progress);
  passes.run(PassKind::kRouterChoices, counted);
  terms.router_choices = passes.totals().load;
  return terms;
}

struct ByGradient {
  std::vector<SampleRef> with;
  std::vector<SampleRef> without;
};

// `all_have_one` speaks of those that count in the loss.
ByGradient by_gradient(std::span<const SampleRef> samples, const Objective& objective,
                       bool all_have_one) {
  ByGradient parts;
  for (const SampleRef& ref : samples) {
    const bool has_gradient =
        all_have_one ? ref.sample->counts_in_loss() : objective.needs_backward(*ref.sample);
    (has_gradient ? parts.with : parts.without).push_back(ref);
  }
  return parts;
}

}  // namespace

BatchTotals& BatchTotals::operator+=(const BatchTotals& other) {
  loss += other.loss;
  load += other.load;
  if (other.balance_loss) balance_loss = balance_loss.value_or(0) + *other.balance_loss;
  return *this;
}

TrainerGroup TrainerGroup::alone(const Trainer& trainer) {
  return {{},
          [&](std::vector<PassCommand> commands) {
            return std::vector{trainer.run(std::move(commands[0]))};
          },
          [&](const UpdateCommand& command) { return trainer.update(command); }};
}

void compute_logprobs(const TrainerGroup& trainers, PassKind kind,
                      std::span<const SampleRef> samples, const TrainerConfig& config,
                      const Heartbeat& heartbeat) {
  PassRunner(trainers, config, std::ssize(samples), heartbeat)
      .run(kind, {samples.begin(), samples.end()});
}

double measure_gap(const TrainerGroup& trainers, Group& group, const SamplingFilter& filter,
                   const TrainerConfig& config, const Heartbeat& heartbeat) {
  TrainerGroup filtered = trainers;
  filtered.run = [&](std::vector<PassCommand> commands) {
    for (PassCommand& command : commands) command.filter = filter;
    return trainers.run(std::move(commands));
  };
  const std::span groups(&group, 1);
  compute_logprobs(filtered, PassKind::kOldLogprobs, all_samples(groups), config, heartbeat);
  MismatchCheck check(std::nullopt);
  check.judge(groups);
  return check.metrics().at("train/max_logprob_gap");
}

LossTotals measure_loss(const TrainerGroup& trainers, std::span<const SampleRef> samples,
                        const TrainerConfig& config, const Heartbeat& heartbeat) {
  PassRunner passes(trainers, config, std::ssize(samples), heartbeat);
  passes.run(PassKind::kLoss, {samples.begin(), samples.end()});
  return passes.totals().loss;
}

BatchTotals accumulate_gradient(const TrainerGroup& trainers, std::span<const SampleRef> samples,
                                const TrainerConfig& config, const Objective& objective,
                                const Heartbeat& heartbeat, bool ends_update) {
  PassRunner passes(trainers, config, std::ssize(samples), heartbeat,
                    balance_terms(trainers, samples, config, objective, heartbeat));
  // The samples without a gradient still run forward, for the denominators and the metrics.
  ByGradient parts = by_gradient(samples, objective, /*all_have_one=*/config.balance.has_loss());
  passes.run(PassKind::kLoss, parts.without);
  if (passes.totals().loss.has_gradient) {  // A user's loss may have one without an advantage.
    passes.start_again();
    parts = by_gradient(samples, objective, /*all_have_one=*/true);
    passes.run(PassKind::kLoss, parts.without);
  }
  passes.run(PassKind::kGradient, parts.with, ends_update);
  return passes.totals();
}

}  // namespace samestep
