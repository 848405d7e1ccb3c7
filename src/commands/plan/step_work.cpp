#include "commands/plan/step_work.h"

#include <algorithm>
#include <cmath>

#include "parallel/redistribution.h"
#include "train/learner.h"

namespace samestep {
namespace {

// A group that spans micro-batches has its prompt in each.
Passes trainer_passes(const Job& job, int64_t budget, double updates) {
  const Lengths lengths = longest_lengths(job);
  const RolloutConfig& rollout = job.config.rollout;
  const double samples = static_cast<double>(rollout.samples_per_step()) / job.trainer().replicas();
  const double count = updates * largest_micro_batch(job, budget).count;
  const double prompts = std::max(count, samples / rollout.num_generations_per_prompt);
  const double of_prompts = prompts * lengths.prompt;
  const double of_samples = samples * (lengths.generated - 1);
  const double pairs =
      of_prompts * lengths.prompt / 2 + of_samples * (lengths.prompt + lengths.generated / 2.0);
  return {count, (of_prompts + of_samples) / count, samples * lengths.generated / count,
          pairs / (of_prompts + of_samples)};
}

void add(NamedMessages& to, const NamedMessages& more, double times = 1) {
  for (const auto& [name, messages] : more) to[name] += messages * times;
}

// One direction of one pass. `value_bytes` is the size of an activation in its messages.
class PassMessages {
 public:
  PassMessages(const Job& job, const RankState& rank, const Passes& passes, double value_bytes)
      : job_(job), rank_(rank), passes_(passes), value_bytes_(value_bytes) {}

  NamedMessages all() const {
    NamedMessages sent{{"weights", gathered_weights()}, {"tensor", head()}};
    for (size_t unit = 1; unit + 1 < rank_.shard.units.size(); ++unit) add(sent, block(unit));
    if (layout_.pipeline > 1) {
      const double bytes =
          stream_values() * kFloatBytes / (layout_.sequence_parallel ? layout_.tensor : 1);
      const bool is_far = rank_.place.ranks > layout_.domain_ranks;
      const double far =
          is_far
              ? std::min(1.0, static_cast<double>(rank_.place.stage_ranks()) / layout_.domain_ranks)
              : 0;
      const double senders = 1 - 1.0 / layout_.pipeline;
      sent["pipeline"] = {bytes * senders * (1 - far), bytes * senders * far, 1};
    }
    return sent;
  }

 private:
  double rows() const { return passes_.rows / layout_.context; }
  double stream_values() const { return rows() * model_.hidden(); }
  Messages among_tensor_ranks(double bytes) const {
    return Messages::along({layout_.tensor, 1}, layout_, bytes / layout_.tensor);
  }

  NamedMessages block(size_t unit) const {
    const int64_t index = rank_.shard.blocks.begin + static_cast<int64_t>(unit) - 1;
    const auto [attention, state_values] = model_.blocks[index].layer->cache_entry(rank_.place);
    NamedMessages sent{{"tensor", among_tensor_ranks(stream_values() * kFloatBytes) * 2}};
    if (layout_.tensor == 2 && !layout_.sequence_parallel)
      sent["tensor"].calls = 1;  // As sum_over.
    if (attention || state_values > 0) {
      const double width = attention ? attention->width() + attention->query_width()
                                     : 6.0 * model_.hidden() / layout_.tensor;
      const double each_way = rows() * width * value_bytes_ / (2 * layout_.context);
      sent["context"] = Messages::along({layout_.context, layout_.tensor}, layout_, each_way) * 2;
    }
    const auto is_of_experts = [&](ParameterId id) {
      return model_.table.parameters[id].is_of_experts();
    };
    if (std::ranges::any_of(rank_.shard.units[unit], is_of_experts)) {
      sent["experts"] = dispatch_messages(job_.config.parallel.dispatch, model_.experts, layout_,
                                          rows(), value_bytes_);
    }
    return sent;
  }

  Messages head() const {
    if (!rank_.place.is_last_stage()) return {};
    return among_tensor_ranks(passes_.head_rows / layout_.context * rank_.shard.vocab.size *
                              kFloatBytes) +
           among_tensor_ranks(0);
  }

  Messages gathered_weights() const {
    Messages sent;
    for (const std::vector<ParameterId>& unit : rank_.shard.units) {
      double bytes = 0;
      for (const ParameterId id : unit)
        bytes += (rank_.parameters[id].held - rank_.parameters[id].share) * value_bytes(job_, id);
      if (layout_.shard_weights && bytes > 0) sent += {bytes, 0, 1};
    }
    return sent;
  }

  const Job& job_;
  const RankState& rank_;
  const Passes& passes_;
  double value_bytes_;
  const Architecture& model_ = *job_.model;
  const Layout& layout_ = rank_.place.layout;
};

// What is left to send of a value that `holders` have, once each domain has dealt with its own.
Messages beyond_sharers(const RankState& rank, const ParameterShare& own, double bytes_each) {
  const Place& place = rank.place;
  const double copies = static_cast<double>(own.holders) / own.sharers;
  const double domains = ceil_div(place.stage_ranks(), place.layout.domain_ranks);
  const double far = 1 - 1 / std::min(copies, domains);
  const double bytes = own.share * bytes_each;
  return {bytes * std::max(1 - 1 / copies - far, 0.0), bytes * far, 0};
}

Messages gradient_messages(const Job& job, const RankState& rank, const StepPasses& step) {
  const bool defers = job.config.learner.optimizer.defer_grad_sync;
  Messages sent;
  for (const std::vector<ParameterId>& unit : rank.shard.units) {
    Messages in_domain;
    Messages across;
    for (const ParameterId id : unit) {
      if (!has_gradient(job, id)) continue;
      in_domain.within += (rank.parameters[id].held - rank.parameters[id].share) * kFloatBytes;
      across += beyond_sharers(rank, rank.parameters[id], kFloatBytes);
    }
    in_domain.calls = in_domain.within > 0 ? 1 : 0;
    across.calls = across.across > 0 ? 1 : 0;
    sent += in_domain * (defers ? step.updates : step.training.count) + across * step.updates;
  }
  return sent;
}

}  // namespace

StepPasses::StepPasses(const Job& job, const CachePlan& cache) {
  const RunConfig& config = job.config;
  const int64_t samples = config.rollout.samples_per_step();
  const double batches_each = ceil_div(samples, config.learner.batch_size(samples));
  updates = batches_each * config.learner.passes_per_rollout;
  training = trainer_passes(job, job.trainer_config().train_mb_tokens, batches_each);
  training.count *= config.learner.passes_per_rollout;
  logprobs = trainer_passes(job, job.trainer_config().logprob_mb_tokens, batches_each);
  logprobs.count *= extra_passes(config.learner, *config.objective(), samples);
  if (!config.has_sampler()) return;

  const auto [prompt, generated, sequence] = longest_lengths(job);
  const SamplerLimits& limits = config.generation.limits;
  const double own = ceil_div(samples, job.sampler().replicas());
  const double prompts = std::ceil(own / config.rollout.num_generations_per_prompt);
  const double batches = std::ceil(prompts * prompt / limits.max_batch_tokens);
  prefill = {batches, prompts * prompt / batches, prompts / batches, prompt / 2.0};
  const double room = std::max(1.0, (cache.tokens - prompts * prompt) / generated);
  const double waves = std::max(1.0, own / std::min<double>(limits.max_batch_sequences, room));
  const double running = own / waves;
  decode = {waves * (generated - 1), running, running, prompt + generated / 2.0};
  decode_keys = std::ceil(prompts / waves) * prompt + running * generated / 2;
}

NamedMessages forward_messages(const Job& job, const RankState& rank, const Passes& passes) {
  NamedMessages sent;
  add(sent, PassMessages(job, rank, passes, bytes_per_value(job.config.precision)).all(),
      passes.count);
  return sent;
}

NamedMessages training_messages(const Job& job, const RankState& rank, const StepPasses& step) {
  NamedMessages sent = forward_messages(job, rank, step.training);
  if (job.trainer_config().scoring.activation_checkpointing) {
    for (const char* name : {"tensor", "context", "experts"}) sent[name] = sent[name] * 2;
  }
  add(sent, PassMessages(job, rank, step.training, kFloatBytes).all(), step.training.count);
  sent["gradients"] = gradient_messages(job, rank, step);
  return sent;
}

Messages refit_messages(const Job& job, const RankState& rank, bool is_sampler) {
  const Layout& layout = rank.place.layout;
  const double trainer_domains = ceil_div(job.trainer().ranks, layout.domain_ranks);
  const bool is_apart = !job.config.parallel.is_colocated() && job.ranks > layout.domain_ranks;
  const double far = is_apart ? 1 : 1 - 1 / trainer_domains;
  Messages sent;
  for (ParameterId id = 0; id < rank.parameters.size(); ++id) {
    const ParameterShare& own = rank.parameters[id];
    if (job.model->table.parameters[id].frozen) continue;
    const double bytes = value_bytes(job, id);
    sent += is_sampler ? Messages{1 - far, far, 0} * (own.share * bytes)
                       : beyond_sharers(rank, own, bytes);
    if (!layout.shard_weights) sent.within += (own.held - own.share) * bytes;
  }
  // A bucket takes an exchange, a gather, and a checksum for each.
  const double values = (sent.within + sent.across) / bytes_per_value(job.config.precision);
  sent.calls = 4 * std::min<double>(std::ceil(values / Redistribution::kBucketValues),
                                    rank.parameters.size());
  return sent;
}

Parts cross_domain_bytes(const Job& job, const ClusterState& state, const StepPasses& step) {
  NamedMessages all{{"experts", {}}, {"gradients", {}}, {"refit", {}}, {"pipeline", {}}};
  const double samplers = state.sampler.place.ranks;
  add(all, forward_messages(job, state.sampler, step.prefill), samplers);
  add(all, forward_messages(job, state.sampler, step.decode), samplers);
  if (job.config.sampler_has_own_model())
    all["refit"] += refit_messages(job, state.sampler, /*is_sampler=*/true) * samplers;
  for (const RankState& rank : state.stages) {
    const double ranks = rank.place.stage_ranks();
    add(all, forward_messages(job, rank, step.logprobs), ranks);
    add(all, training_messages(job, rank, step), ranks);
    all["refit"] += refit_messages(job, rank, /*is_sampler=*/false) * (ranks * step.updates);
  }
  all.erase("weights");  // They are gathered within a domain.
  Parts bytes;
  for (const auto& [name, messages] : all) bytes[name] = std::llround(messages.across);
  return bytes;
}

}  // namespace samestep
