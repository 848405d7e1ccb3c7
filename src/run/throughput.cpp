#include "run/throughput.h"

#include <string>

#include "core/memory.h"

namespace samestep {

void add_throughput(Metrics& metrics, int64_t samples) {
  const auto seconds = [&](const std::string& phase) {
    return metrics.at("timing/train/" + phase);
  };
  const auto rate = [&](const std::string& name, double amount, double time) {
    if (time > 0) metrics["performance/" + name] = amount / time;
  };
  const double tokens = metrics.at("train/total_num_tokens");
  for (const std::string suffix : {"", "_per_gpu"}) {  // There is one rank.
    rate("tokens_per_sec" + suffix, tokens, seconds("total_step_time"));
    rate("samples_per_sec" + suffix, static_cast<double>(samples), seconds("total_step_time"));
  }
  for (const std::string phase :
       {"generation", "policy_and_reference_logprobs", "policy_training"}) {
    rate(phase + "_tokens_per_sec_per_gpu", tokens, seconds(phase));
  }
  rate("training_worker_group_tokens_per_sec_per_gpu", tokens,
       seconds("policy_and_reference_logprobs") + seconds("policy_training"));
  metrics["memory/peak_bytes"] = static_cast<double>(peak_resident_bytes());
}

}  // namespace samestep
