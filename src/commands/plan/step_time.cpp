#include "commands/plan/step_time.h"

#include <algorithm>
#include <cmath>

#include "rollout/cache_limits.h"

namespace samestep {
namespace {

// One forward pass on one rank.
struct ForwardWork {
  ForwardWork(const Job& job, const RankState& rank, const Passes& pass);

  double product_flops = 0;
  double trained_flops = 0;  // Those of the products whose weights have a gradient.
  double head_flops = 0;
  double repeated_flops = 0;  // Of the experts' first product, where backward runs it again.
  double sequence_flops = 0;  // Attention and recurrences.
  double weight_bytes = 0;    // Of the weights that it reads.
  double trained_values = 0;
  double activation_bytes = 0;
  double gradient_bytes = 0;  // The same for its backward pass.

 private:
  void add_product(const Job& job, const RankState& rank, ParameterId id, double rows);
};

void ForwardWork::add_product(const Job& job, const RankState& rank, ParameterId id, double rows) {
  const Parameter& parameter = job.model->table.parameters[id];
  const Layout& layout = rank.place.layout;
  const double values = rank.parameters[id].held;
  double used = 1;
  if (parameter.is_of_experts()) {
    const ExpertShape& shape = job.model->experts;
    const double chance = static_cast<double>(shape.routing.top_k) / shape.experts;
    const double tokens = rows / layout.token_parts() * (layout.sends_tokens() ? layout.expert : 1);
    used = 1 - std::pow(1 - chance, tokens);
    rows = tokens * chance;
    const bool is_first = parameter.sharding.experts > 0 && !parameter.sharding.columns;
    const bool counts_rows =
        layout.sends_tokens() && job.config.parallel.dispatch.kind == DispatcherKind::kAllToAll;
    if (is_first && layout.expert > 1 && !counts_rows && !job.on_cpu())
      repeated_flops += 2 * values * rows;
  }
  product_flops += 2 * values * rows;
  weight_bytes += used * values * value_bytes(job, id);
  if (!has_gradient(job, id)) return;
  trained_flops += 2 * values * rows;
  trained_values += used * values;
}

ForwardWork::ForwardWork(const Job& job, const RankState& rank, const Passes& pass) {
  const Architecture& model = *job.model;
  const double rows = pass.rows / rank.place.layout.context;
  Job filled = job;  // AllToAll's buffers have no rows that are never touched.
  filled.config.parallel.dispatch.kind = DispatcherKind::kAllToAll;
  const std::vector<Cost> costs = block_costs(filled, rank, std::llround(pass.rows), Spread::kEven);
  for (size_t i = 0; i < costs.size(); ++i) {
    for (const ParameterId id : rank.shard.units[i + 1]) {
      if (model.table.parameters[id].is_product()) add_product(job, rank, id, rows);
    }
    const auto [attention, state_values] =
        model.blocks[rank.shard.blocks.begin + i].layer->cache_entry(rank.place);
    const double keys = attention && attention->window > 0
                            ? std::min<double>(pass.keys, attention->window)
                            : pass.keys;
    sequence_flops += rows * (attention ? 4 * attention->query_width() * keys : 6.0 * state_values);
    // Each is written and read.
    activation_bytes += 2 * kFloatBytes * (costs[i].kept + costs[i].forward);
    gradient_bytes += 2 * kFloatBytes * (costs[i].kept + costs[i].backward);
  }
  if (!rank.place.is_last_stage()) return;
  const double before = product_flops;
  const double head_rows = pass.head_rows / rank.place.layout.context;
  add_product(job, rank, model.head, head_rows);
  head_flops = product_flops - before;
  const double logits = 4 * kFloatBytes * head_rows * rank.shard.vocab.size;
  activation_bytes += logits;
  gradient_bytes += 2 * logits;
}

class Clock {
 public:
  Clock(const Job& job, const StepPasses& step) : job_(job), step_(step) {}

  Seconds sampling(const RankState& rank) const {
    const ForwardWork work(job_, rank, step_.decode);
    const CacheCosts cache(*job_.model, rank.place, job_.config.precision);
    const double narrowing = job_.config.generation.quantisation.format ? 0.5 : 1;
    const double recent_keys = std::min(step_.decode_keys, step_.decode.rows * cache.window);
    Seconds pass = of(work.product_flops + work.sequence_flops,
                      work.weight_bytes * narrowing + step_.decode_keys * cache.token +
                          recent_keys * cache.window_token + 2 * step_.decode.rows * cache.state);
    (pass.compute < pass.memory ? pass.compute : pass.memory) = 0;
    return (pass + of(0, work.activation_bytes)) * step_.decode.count +
           of(forward_messages(job_, rank, step_.decode)) + forward(rank, step_.prefill);
  }

  Seconds forward(const RankState& rank, const Passes& passes) const {
    const ForwardWork work(job_, rank, passes);
    const Seconds pass =
        of(work.product_flops + work.sequence_flops, work.weight_bytes + work.activation_bytes);
    return pass * with_bubbles(rank, passes) + of(forward_messages(job_, rank, passes));
  }

  // The head's product runs again in backward, and attention's scores too.
  Seconds training(const RankState& rank) const {
    const ForwardWork work(job_, rank, step_.training);
    const double again = job_.trainer_config().scoring.activation_checkpointing ? 1 : 0;
    const double flops = (2 + again) * work.product_flops + (1 - again) * work.head_flops +
                         work.trained_flops + work.repeated_flops +
                         (3.5 + again) * work.sequence_flops;
    const double bytes = (2 + again) * work.weight_bytes + (1 + again) * work.activation_bytes +
                         work.gradient_bytes + 2 * kFloatBytes * work.trained_values;
    return of(flops, bytes) * with_bubbles(rank, step_.training) +
           of(training_messages(job_, rank, step_));
  }

  // AdamW reads and writes the state and the gradient, whose norm takes one more reading.
  Seconds update(const RankState& rank) const {
    const double moments = moment_bytes(job_, rank);
    return (of(0, 4.5 * moments) + refit(rank, /*is_sampler=*/false)) * step_.updates;
  }

  // What arrives is unpacked to FP32, checked and packed.
  Seconds refit(const RankState& rank, bool is_sampler) const {
    const Messages messages = refit_messages(job_, rank, is_sampler);
    return of({{"", messages}}) + of(0, 10 * (messages.within + messages.across));
  }

  Seconds offload(const RankState& trainer, const RankState& sampler) const {
    return {.host = Holdings(job_, trainer, sampler, true).copied_bytes(step_.updates) /
                    hardware_.host};
  }

 private:
  double with_bubbles(const RankState& rank, const Passes& passes) const {
    const double stages = rank.place.layout.pipeline;
    const double rounds =
        passes.count > 0 ? std::max(step_.updates, std::ceil(passes.count / (8 * stages))) : 0;
    return passes.count + rounds * (stages - 1);
  }

  Seconds of(double flops, double bytes) const {
    return {flops / hardware_.flops, bytes / hardware_.memory};
  }

  Seconds of(const NamedMessages& named) const {
    Messages all;
    for (const auto& [name, messages] : named) all += messages;
    return {.link = all.within / hardware_.link,
            .network = all.across / hardware_.network,
            .calls = all.calls * hardware_.call_seconds};
  }

  const Job& job_;
  const StepPasses& step_;
  const Hardware& hardware_ = *job_.facts.hardware;
};

Seconds teacher_seconds(const Job& job) {
  const Job teaching = job.of_teacher();
  const StepPasses step(teaching, {});
  return Clock(teaching, step).forward(*job.teacher, step.training);
}

}  // namespace

Seconds Seconds::operator+(const Seconds& other) const {
  return {compute + other.compute, memory + other.memory, link + other.link,
          network + other.network, host + other.host,     calls + other.calls};
}

Seconds Seconds::operator*(double times) const {
  return {compute * times, memory * times, link * times,
          network * times, host * times,   calls * times};
}

StepTime predict_step_time(const Job& job, const ClusterState& state, const StepPasses& step) {
  const Clock clock(job, step);
  const auto slowest = [&](const auto& seconds_of) {
    Seconds most;
    for (const RankState& stage : state.stages) {
      if (const Seconds own = seconds_of(stage); own.total() > most.total()) most = own;
    }
    return most;
  };
  const Seconds sampling = job.config.has_sampler() ? clock.sampling(state.sampler) : Seconds();
  const Seconds refit = job.config.sampler_has_own_model()
                            ? clock.refit(state.sampler, /*is_sampler=*/true)
                            : Seconds();
  StepTime time{{{"sampling", sampling},
                 {"logprobs", slowest([&](const RankState& rank) {
                    return clock.forward(rank, step.logprobs);
                  })},
                 {"training", slowest([&](const RankState& rank) { return clock.training(rank); })},
                 {"update", slowest([&](const RankState& rank) {
                    return clock.update(rank) + clock.offload(rank, state.sampler);
                  })},
                 {"refit", refit}}};
  if (job.teacher) time.phases.insert(time.phases.begin() + 1, {"teacher", teacher_seconds(job)});
  if (!job.config.has_sampler()) time.phases.erase(time.phases.begin());
  for (const auto& [name, seconds] : time.phases) {
    time.seconds += seconds.total();
    time.calls += seconds.calls / job.facts.hardware->call_seconds;
  }
  if (!job.config.parallel.is_colocated() && job.config.async_grpo.max_trajectory_age_steps > 0)
    time.seconds -= std::min(sampling.total(), time.seconds - sampling.total() - refit.total());
  return time;
}

}  // namespace samestep
