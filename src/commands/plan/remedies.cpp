#include "commands/plan/remedies.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <optional>
#include <ranges>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

#include "config/layouts.h"
#include "core/error.h"
#include "model/lora_targets.h"

namespace samestep {
namespace {

// A job, and the overrides that made it.
struct Trial {
  Job job;
  int64_t automatic_cache_tokens;  // Before any of them.
  std::map<std::string, std::string> overrides = {};

  // Returns whether the value has changed.
  template <class Value>
  bool set(const std::string& key, Value& field, const std::type_identity_t<Value>& value) {
    overrides[key] = concat(std::boolalpha, value);
    return std::exchange(field, value) != value;
  }
};

// One step of one setting. If there is no further step it returns false, and spoils the trial.
struct Change {
  bool (*step)(Trial&);
  const char* cost;
};

bool checkpoint_activations(Trial& trial) {
  bool& is_on = trial.job.config.learner.trainer.scoring.activation_checkpointing;
  return trial.set("policy.activation_checkpointing", is_on, true);
}

bool halve_micro_batches(Trial& trial) {
  TrainerConfig& config = trial.job.config.learner.trainer;
  const std::string& key = trial.job.facts.micro_batch_key;
  const int64_t limit = trial.job.config.generation.limits.max_sequence_tokens;
  const int64_t unit = key.ends_with("_size") ? limit : 1;  // That key counts whole sequences.
  const int64_t tokens = std::max(config.train_mb_tokens / 2, longest_lengths(trial.job).sequence);
  if (round_up(tokens, unit) >= config.train_mb_tokens) return false;
  config.train_mb_tokens = round_up(tokens, unit);
  trial.overrides[key] = concat(config.train_mb_tokens / unit);
  if (config.logprob_mb_tokens <= config.train_mb_tokens) return true;
  config.logprob_mb_tokens = config.train_mb_tokens;
  const std::string twin =
      key.substr(0, key.rfind('.')) + (unit > 1 ? ".logprob_batch_size" : ".logprob_mb_tokens");
  trial.overrides[twin] = trial.overrides[key];
  return true;
}

bool halve(Trial& trial, const std::string& key, int64_t& field, int64_t least) {
  return field > least && trial.set(key, field, std::max(field / 2, least));
}

bool halve_logit_chunks(Trial& trial) {
  return halve(trial, "policy.logprob_chunk_size",
               trial.job.config.learner.trainer.scoring.chunk_size, 32);
}

bool halve_prefill(Trial& trial) {
  return halve(trial, "policy.generation.max_batch_tokens",
               trial.job.config.generation.limits.max_batch_tokens, 256);
}

bool halve_running_samples(Trial& trial) {
  return halve(trial, "policy.generation.max_batch_sequences",
               trial.job.config.generation.limits.max_batch_sequences, 8);
}

bool halve_cache(Trial& trial) {
  SamplerLimits& limits = trial.job.config.generation.limits;
  int64_t tokens = limits.cache_tokens.value_or(trial.automatic_cache_tokens);
  if (!halve(trial, "policy.generation.cache_tokens", tokens, limits.max_sequence_tokens)) {
    return false;
  }
  limits.cache_tokens = tokens;
  return true;
}

bool stream_gradients(Trial& trial) {
  bool& defers = trial.job.config.learner.optimizer.defer_grad_sync;
  return trial.set("policy.defer_grad_sync", defers, false);
}

// After a change to what is asked. Returns whether the model suits it.
bool settle(Trial& trial) {
  Job& job = trial.job;
  job.config.parallel = job.asked;
  try {
    job.config.parallel =
        settle_layouts(*job.model, job.config, job.ranks, [](const std::string&) {});
    return true;
  } catch (const InputError&) {
    return false;
  }
}

bool offload(Trial& trial) {
  if (trial.job.on_cpu() || trial.job.asked.offload == true) return false;
  trial.overrides["policy.offload"] = "true";
  trial.job.asked.offload = trial.job.config.parallel.offload = true;
  return true;
}

bool split_residual(Trial& trial) {
  Layout& trainer = trial.job.asked.trainer;
  return trainer.tensor > 1 &&
         trial.set("policy.sequence_parallel", trainer.sequence_parallel, true) && settle(trial);
}

// The sampler follows if it can. Experts that are not spread over ranks are split by width.
bool widen(Trial& trial, const std::string& name, int64_t Layout::* size) {
  ParallelConfig& asked = trial.job.asked;
  const auto double_it = [&](Layout& layout) {
    layout.*size *= 2;
    layout.expert_tensor = layout.expert == 1 ? layout.tensor : 1;
    layout.ranks_per_domain = std::gcd(layout.expert, layout.domain_ranks);
    return settle(trial);
  };
  if (!double_it(asked.trainer)) return false;
  if (const Layout before = asked.sampler; !double_it(asked.sampler)) asked.sampler = before;
  trial.overrides["policy." + name] = concat(asked.trainer.*size);
  if (trial.job.config.has_sampler())
    trial.overrides["policy.generation." + name] = concat(asked.sampler.*size);
  if (trial.job.model->routed_layers() > 0) {
    trial.overrides["policy.expert_tensor_parallel_size"] = concat(asked.trainer.expert_tensor);
  }
  return settle(trial);
}

bool spread_experts(Trial& trial) {
  // Until now the recipe's dispatcher had no effect, so the job does not say which it is.
  const ParallelConfig& asked = trial.job.asked;
  if (asked.trainer.expert == 1 && asked.sampler.expert == 1) {
    trial.overrides["policy.moe_dispatcher"] = "alltoall";
  }
  return widen(trial, "expert_parallel_size", &Layout::expert);
}

bool split_layers(Trial& trial) {
  trial.set("policy.sequence_parallel", trial.job.asked.trainer.sequence_parallel, true);
  return widen(trial, "tensor_parallel_size", &Layout::tensor);
}

bool shard_weights(Trial& trial) {
  return trial.set("policy.shard_weights", trial.job.asked.trainer.shard_weights, true) &&
         settle(trial) && trial.job.config.parallel.trainer.shard_weights;
}

bool split_sequences(Trial& trial) {
  int64_t& ranks = trial.job.asked.trainer.context;
  return trial.set("policy.context_parallel_size", ranks, 2 * ranks) && settle(trial);
}

bool add_stages(Trial& trial) {
  int64_t& stages = trial.job.asked.trainer.pipeline;
  return trial.set("policy.pipeline_parallel_size", stages, 2 * stages) && settle(trial);
}

bool add_hosts(Trial& trial) {
  constexpr int64_t kMostRanks = 1 << 14;
  Job& job = trial.job;
  const int64_t trainers = job.trainer().ranks;
  if (trainers % job.ranks_on_host != 0 || job.ranks + trainers > kMostRanks) return false;
  job.ranks += trainers;
  trial.overrides["cluster.num_nodes"] = concat(job.ranks / job.ranks_on_host);
  return settle(trial);
}

bool drop_reference(Trial& trial) {
  LossConfig& loss = trial.job.config.grpo.loss;
  return loss.needs_reference() &&
         trial.set("loss_fn.reference_policy_kl_penalty", loss.reference_policy_kl_penalty, 0);
}

bool adapt(Trial& trial) {
  RunConfig& config = trial.job.config;
  if (config.lora) return false;
  Architecture adapted = *trial.job.model;
  add_trained_adapters(adapted, config.lora.emplace(), trial.job.named_adapters);
  trial.job.model = std::make_shared<Architecture>(std::move(adapted));
  trial.overrides[trial.job.facts.lora_section + ".enabled"] = "true";
  if (trial.job.named_adapters.empty())
    trial.overrides[trial.job.facts.lora_section + ".dim"] = concat(config.lora->dim);
  double& bias_rate = config.learner.trainer.balance.moe_router_bias_update_rate;
  if (bias_rate != 0) trial.set("policy.moe_router_bias_update_rate", bias_rate, 0);
  return true;
}

// These cost only time. The slowest come first, so they are the first to be undone.
constexpr std::array kSavings{
    Change{halve_running_samples, "samples fewer sequences at once"},
    Change{halve_cache, "caches fewer tokens"},
    Change{checkpoint_activations, "runs each forward pass twice"},
    Change{offload, "keeps idle state in the host's memory"},
    Change{stream_gradients, "sends gradients in every micro-batch"},
    Change{halve_prefill, "prefills in smaller pieces"},
    Change{halve_micro_batches, "trains in smaller micro-batches"},
    Change{halve_logit_chunks, "scores in smaller chunks"},
    Change{split_residual, "splits the residual stream over tensor ranks"}};
constexpr std::array kLayouts{Change{shard_weights, "shards the weights within a domain"},
                              Change{split_sequences, "splits sequences over more ranks"},
                              Change{spread_experts, "spreads experts over more ranks"},
                              Change{split_layers, "splits layers over more ranks"},
                              Change{add_stages, "has more pipeline stages"},
                              Change{add_hosts, "takes more nodes"}};
constexpr std::array kSacrifices{Change{drop_reference, "trains without a KL penalty"},
                                 Change{adapt, "trains LoRA adapters only"}};

// In the order in which they are taken.
using Steps = std::vector<const Change*>;

class Search {
 public:
  Search(const Trial& start, int64_t Needs::* goal)
      : start_(start), available_(available_bytes(start.job)), goal_(goal) {}

  std::vector<Remedy> run() {
    for (const Change& saving : kSavings | std::views::reverse) {
      if (const auto steps = repeated(saving, &Search::fits)) offer(*steps);
    }
    if (found_.empty() && fits_with_savings({})) offer(with_fewest_savings({}));
    if (!found_.empty()) return found_;
    for (const Change& layout : kLayouts) offer_with_savings(layout);
    if (found_.empty()) grow();
    for (const Change& sacrifice : kSacrifices) offer_with_savings(sacrifice);
    return found_;
  }

 private:
  static bool advance(Trial& trial, const Change& change) {
    Trial next = trial;
    if (!change.step(next)) return false;
    trial = std::move(next);
    return true;
  }

  std::optional<Trial> after(const Steps& steps) const {
    Trial trial = start_;
    const bool possible =
        std::ranges::all_of(steps, [&](const Change* change) { return change->step(trial); });
    return possible ? std::optional(std::move(trial)) : std::nullopt;
  }

  // Building a ClusterState takes most of the time and few steps change it, so the last is cached.
  Needs predict(Job job) const {
    const auto shape = [](const Job& of) {
      return std::tie(of.model, of.ranks, of.config.parallel.trainer, of.config.parallel.sampler);
    };
    if (!latest_ || shape(latest_->first) != shape(job)) latest_.emplace(job, ClusterState(job));
    fall_back_to_hybrid_ep(job, latest_->second);
    return needs_of(job, latest_->second);
  }

  int64_t need(const Steps& steps) const { return predict(after(steps)->job).*goal_; }
  bool fits(const Steps& steps) const { return need(steps) <= available_; }
  bool fits_with_savings(const Steps& steps) const { return fits(with_all_savings(steps)); }

  Steps with_all_savings(Steps steps) const {
    Trial trial = *after(steps);
    for (const Change& saving : kSavings) {
      while (advance(trial, saving)) steps.push_back(&saving);
    }
    return steps;
  }

  // A peak has several causes, so one saving alone may not help. Hence this applies them all, and
  // then undoes each for as long as the job still fits.
  Steps with_fewest_savings(const Steps& first) const {
    Steps steps = with_all_savings(first);
    for (const Change& saving : kSavings) {
      for (Steps fewer = steps; std::ranges::count(fewer, &saving) > 0; steps = fewer) {
        fewer.erase(std::ranges::find(fewer, &saving));
        if (!after(fewer) || !fits(fewer)) break;
      }
    }
    return steps;
  }

  std::optional<Steps> repeated(const Change& change,
                                bool (Search::*is_enough)(const Steps&) const) const {
    for (Steps steps{&change}; after(steps); steps.push_back(&change)) {
      if ((this->*is_enough)(steps)) return steps;
    }
    return std::nullopt;
  }

  void offer_with_savings(const Change& change) {
    const auto steps = repeated(change, &Search::fits_with_savings);
    if (steps) offer(with_fewest_savings(*steps));
  }

  // Takes whichever step helps most. Nodes come last, as they alone cost money.
  void grow() {
    for (Steps steps; true;) {
      const Change* best = &kLayouts.back();
      int64_t least = need(with_all_savings(steps));
      if (least <= available_) return offer(with_fewest_savings(steps));
      for (const Change& layout : std::span(kLayouts).first(kLayouts.size() - 1)) {
        steps.push_back(&layout);
        const int64_t bytes = after(steps) ? need(with_all_savings(steps)) : least;
        steps.pop_back();
        if (bytes < least * 9 / 10) std::tie(best, least) = std::pair(&layout, bytes);
      }
      steps.push_back(best);
      if (!after(steps)) return;
    }
  }

  void offer(const Steps& steps) {
    const Trial trial = *after(steps);
    const auto is_taken = [&](const Change& change) {
      return std::ranges::count(steps, &change) > 0;
    };
    const bool is_mild =
        trial.job.ranks == start_.job.ranks && std::ranges::none_of(kSacrifices, is_taken);
    Remedy& remedy = found_.emplace_back(Remedy{{}, "", predict(trial.job), is_mild});
    for (const auto& [key, value] : trial.overrides)
      remedy.overrides.push_back(concat(key, "=", value));
    for (auto step = steps.begin(); step != steps.end(); ++step) {
      if (std::find(steps.begin(), step, *step) != step) continue;
      remedy.note += concat(remedy.note.empty() ? "It " : ", ", (*step)->cost);
    }
    remedy.note += remedy.needs.skewed > available_ ? ". Uneven routing may still not fit." : ".";
  }

  const Trial& start_;
  int64_t available_;
  int64_t Needs::* goal_;
  std::vector<Remedy> found_;
  mutable std::optional<std::pair<Job, ClusterState>> latest_;
};

}  // namespace

std::vector<Remedy> find_remedies(const Job& job) {
  const ClusterState state(job);
  const Needs needs = needs_of(job, state);
  const Trial start{job, predict_memory(job, state, Spread::kEven).cache.tokens};
  if (needs.skewed <= available_bytes(job)) return {};
  std::vector<Remedy> safe = Search(start, &Needs::skewed).run();
  if (needs.longest <= available_bytes(job) || std::ranges::any_of(safe, &Remedy::is_mild))
    return safe;
  std::vector<Remedy> found = Search(start, &Needs::longest).run();
  if (!safe.empty()) std::erase_if(found, [](const Remedy& remedy) { return !remedy.is_mild; });
  found.insert(found.end(), safe.begin(), safe.end());
  return found;
}

}  // namespace samestep
