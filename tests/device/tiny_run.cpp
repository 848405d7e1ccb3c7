#include "tiny_run.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <c10/util/ScopeExit.h>

#include <cmath>
#include <numeric>

#include "core/files.h"
#include "cpp/thread_ranks.h"
#include "cuda/stand_ins.h"
#include "host_device.h"
#include "model/files/model_folder.h"
#include "model/files/parameter_writer.h"
#include "model/shard.h"

namespace samestep {
namespace {

constexpr const char* kSizes = R"(
  "vocab_size": 96, "hidden_size": 64, "intermediate_size": 64,
  "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
  "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
  "hybrid_override_pattern": "M*E", "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2,
  "ssm_state_size": 16, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32,
  "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
  "linear_key_head_dim": 16, "linear_value_head_dim": 8, "num_experts": 4,
  "shared_expert_intermediate_size": 32, "max_position_embeddings": 1024)";

double sum_of_ids(const Group& /*group*/, const Sample& sample) {
  return std::reduce(sample.tokens.begin(), sample.tokens.end());
}

}  // namespace

cuda::Platform platform_of_ranks() {
  cuda::Platform platform = cuda::emulated_platform();
  platform.runtime.new_capture = [](at::Device device) -> cuda::Capture {
    return [device](const std::function<void()>& work) {
      record_collectives(host_device::add_to_capture);
      const auto end = c10::make_scope_exit([] { record_collectives(nullptr); });
      return cuda::emulated_platform().runtime.new_capture(device)(work);
    };
  };
  return platform;
}

TinyRun::TinyRun(const std::string& family, const std::string& settings) {
  write_file(folder / "config.json", concat("{", kSizes, ",", settings, R"("model_type": ")",
                                            family, "\"}"));  // A later key wins.
  const Architecture model = architecture_without_weights(folder.path());
  const at::Generator generator = at::detail::createCPUGenerator(0);
  std::vector<at::Tensor> weights;
  weights.reserve(model.table.parameters.size());
  for (const Parameter& parameter : model.table.parameters) {
    const float mean = parameter.is_vector() ? 1 - parameter.offset : 0;
    weights.push_back(at::randn(parameter.shape(), generator).mul(0.1).add(mean));
    // Gemma 4's scores have no scale but this. At 1, rounding would choose the key that wins.
    if (family == "gemma4" && parameter.parts[0].name.ends_with("k_norm.weight"))
      weights.back().div_(std::sqrt(weights.back().numel()));
  }
  ParameterWriter(model.table, {}, placements_of(model, {}, 1))
      .write(folder.path(), kModelStem, Precision::kBfloat16,
             [&](size_t id) { return weights[id]; });

  config.model_folder = folder.path();
  config.device = host_device::kDevice.str();
  config.max_num_steps = config.rollout.max_num_epochs = 2;
  config.rollout.num_prompts_per_step = 2;
  config.rollout.num_generations_per_prompt = 3;
  config.generation.max_new_tokens = 3;
  config.generation.limits.max_sequence_tokens = 16;
  config.generation.limits.max_batch_sequences = 8;
  config.learner.optimizer.lr_schedule = {{.from = 1e-3}};
}

std::vector<Metrics> TinyRun::train(int64_t ranks) {
  const PromptList list(prompts);
  FunctionScorer environment(sum_of_ids);
  Edge edge;
  edge.train = {&list, &environment};
  edge.observer = this;
  run_ranks_as_threads(ranks, [&](const Cluster& cluster) {
    if (cluster.rank > 0) return follow(config, cluster, {});
    edge.cluster = cluster;
    Run(config, edge).train();
  });
  return std::exchange(steps_, {});
}

}  // namespace samestep
