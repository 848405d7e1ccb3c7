#include "run/throughput.h"

#include <string>

#include "workers/worker.h"

namespace samestep {

void add_throughput(Metrics& metrics, const RunConfig& config, int64_t ranks) {
  const auto seconds = [&](const std::string& phase) {
    return metrics.at("timing/train/" + phase);
  };
  const auto rate = [&](const std::string& name, double amount, double time, int64_t sharers) {
    if (time > 0) metrics["performance/" + name] = amount / time / static_cast<double>(sharers);
  };
  const double tokens = metrics.at("train/total_num_tokens");
  const int64_t samples = config.rollout.samples_per_step();
  for (const auto& [name, amount] :
       {std::pair<std::string, double>{"tokens", tokens}, {"samples", samples}}) {
    rate(name + "_per_sec", amount, seconds("total_step_time"), 1);
    rate(name + "_per_sec_per_gpu", amount, seconds("total_step_time"), ranks);
  }
  rate("generation_tokens_per_sec_per_gpu", tokens, seconds("generation"),
       config.parallel.samplers(ranks).size);
  const int64_t trainers = config.parallel.trainers(ranks).size;
  for (const std::string phase : {"policy_and_reference_logprobs", "policy_training"}) {
    rate(phase + "_tokens_per_sec_per_gpu", tokens, seconds(phase), trainers);
  }
  rate("training_worker_group_tokens_per_sec_per_gpu", tokens,
       seconds("policy_and_reference_logprobs") + seconds("policy_training"), trainers);
}

void add_usage(Metrics& metrics, std::span<const Usage> ranks) {
  const auto add = [&](const char* name, int64_t value) {
    metrics[name] = static_cast<double>(value);
  };
  const auto most = [&](int64_t Usage::* bytes) {
    return std::ranges::max(ranks, {}, bytes).*bytes;
  };
  add("memory/peak_bytes", most(&Usage::peak_bytes));
  add("memory/model_state_bytes", most(&Usage::state_bytes));
  add("memory/sampler_weight_bytes", most(&Usage::sampler_weight_bytes));
  if (std::ranges::none_of(ranks, [](const Usage& rank) { return rank.traffic.has_value(); }))
    return;
  Traffic traffic;
  for (const Usage& rank : ranks) traffic = traffic + rank.traffic.value_or(Traffic{});
  add("moe/dispatched_rows", traffic.rows);
  add("moe/cross_domain_rows", traffic.cross_domain_rows);
  add("moe/cross_domain_bytes", traffic.cross_domain_bytes);
  add("moe/dispatch_buffer_bytes", traffic.buffer_bytes);
}

}  // namespace samestep
