#include "commands/plan/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "checkpoint/checkpoint_folder.h"
#include "commands/plan/fit.h"
#include "commands/plan/remedies.h"
#include "commands/plan/step_time.h"
#include "config/model_rules.h"
#include "core/files.h"
#include "core/json_fields.h"
#include "core/memory.h"

namespace samestep {
namespace {

using Json = nlohmann::ordered_json;

// An allowance for a card's context and its libraries' workspaces.
constexpr int64_t kCudaRuntimeBytes = int64_t{3} << 29;

Hardware read_hardware(const JsonFields& fields) {
  const auto rate = [&](const char* name) { return 1e9 * fields.get<double>(name); };
  return {1e3 * rate("tflops"), rate("memory_gb_s"), rate("link_gb_s"),
          rate("network_gb_s"), rate("host_gb_s"),   1e-6 * fields.get<double>("call_us")};
}

Facts read_facts(const std::string& text, const Job& job) {
  const nlohmann::json parsed = parse_json(text, "facts");
  const JsonFields fields(parsed, "facts");
  Facts facts;
  fields.read("memory_bytes_per_rank", facts.memory_bytes_per_rank);
  if (job.on_cpu() && !facts.memory_bytes_per_rank) {
    facts.memory_bytes_per_rank = usable_memory_bytes() / job.ranks_on_host;
  }
  facts.runtime_bytes =
      fields.get_or("runtime_bytes", job.on_cpu() ? resident_bytes() : kCudaRuntimeBytes);
  facts.shortest_prompt_tokens = fields.get_or<int64_t>("shortest_prompt_tokens", 1);
  fields.read("longest_prompt_tokens", facts.longest_prompt_tokens);
  fields.read("validation_prompts", facts.validation_prompts);
  facts.episodes = fields.get_or("episodes", job.config.rollout.max_rollout_turns > 1);
  facts.micro_batch_key =
      fields.get_or<std::string>("micro_batch_key", "policy.sequence_packing.train_mb_tokens");
  facts.lora_section = fields.get_or<std::string>("lora_section", "policy.dtensor_cfg.lora_cfg");
  if (fields.has("hardware")) facts.hardware = read_hardware(fields.section("hardware"));
  return facts;
}

Json describe_rank(const RankMemory& rank) {
  Json phases;
  for (const PhaseMemory& phase : rank.phases) phases[phase.name] = phase.parts;
  return {{"peak_bytes", rank.peak().total()},
          {"peak_phase", rank.peak().name},
          {"offloaded_bytes", rank.host_bytes},
          {"phases", phases}};
}

Json describe_checkpoints(const Job& job) {
  const CheckpointConfig& config = job.config.checkpointing;
  if (!config.checkpoint_dir) return nullptr;
  const int64_t bytes = checkpoint_bytes(job);
  Json answer{{"bytes", bytes}, {"most_on_disk", nullptr}, {"disk_bytes", nullptr}};
  const auto kept =
      Retention{config.metric_name, config.higher_is_better, config.keep_top_k}.most_on_disk();
  if (!kept) return answer;
  const int64_t saves =
      config.save_period > 0 ? ceil_div(job.config.max_num_steps, config.save_period) : 1;
  const int64_t most = std::min(*kept, saves);
  answer.update({{"most_on_disk", most}, {"disk_bytes", most * bytes}});
  return answer;
}

Json describe_fit(const Job& job, const ClusterState& state) {
  constexpr std::array kFitNames{"unknown", "fits", "not_if_skewed", "not_at_longest", "no"};
  const Needs needs = needs_of(job, state);
  const Fit verdict = judge(job, needs);
  Json fit{{"verdict", kFitNames.at(static_cast<size_t>(verdict))},
           {"memory_bytes", nullptr},
           {"least_bytes", needs.least},
           {"needed_bytes", needs.longest},
           {"skewed_bytes", needs.skewed},
           {"summary", describe(job, needs)},
           {"remedies", Json::array()}};
  if (verdict == Fit::kUnknown) return fit;
  fit["memory_bytes"] = available_bytes(job);
  for (const Remedy& remedy : find_remedies(job)) {
    fit["remedies"].push_back({{"overrides", remedy.overrides},
                               {"needed_bytes", remedy.needs.longest},
                               {"skewed_bytes", remedy.needs.skewed},
                               {"note", remedy.note}});
  }
  return fit;
}

Json describe_time(const Job& job, const ClusterState& state, const StepPasses& step) {
  if (!job.facts.hardware) return nullptr;
  const StepTime time = predict_step_time(job, state, step);
  Json phases;
  for (const auto& [name, each] : time.phases) {
    phases[name] = {{"compute", each.compute}, {"memory", each.memory}, {"link", each.link},
                    {"network", each.network}, {"host", each.host},     {"calls", each.calls}};
  }
  return {{"seconds", time.seconds},
          {"collective_calls", std::llround(time.calls)},
          {"phases", phases}};
}

Json describe_job(const Job& job, const ClusterState& state) {
  const ClusterMemory memory = predict_memory(job, state, Spread::kEven);
  Json roles{{"trainer", describe_rank(memory.worst_trainer())}};
  if (memory.sampler) roles["sampler"] = describe_rank(*memory.sampler);
  int64_t parameters = 0;
  for (const Parameter& each : job.model->table.parameters) {
    if (each.role != Role::kAdapter) parameters += each.box().values();
  }
  const CachePlan& cache = memory.cache;
  const StepPasses step(job, cache);
  const int64_t skewed = predict_memory(job, state, Spread::kSkewed).worst().peak().total();
  return {{"parameters", parameters},
          {"peak_bytes_per_rank", memory.worst().peak().total()},
          {"skewed_peak_bytes_per_rank", skewed},
          {"roles", roles},
          {"lengths",
           {{"sequence_tokens", longest_lengths(job).sequence},
            {"micro_batch_tokens",
             largest_micro_batch(job, job.trainer_config().train_mb_tokens).rows}}},
          {"cache",
           {{"tokens", cache.tokens},
            {"bytes", cache.kv_bytes + cache.state_bytes},
            {"least_bytes", cache.least_bytes}}},
          {"checkpoint", describe_checkpoints(job)},
          {"cross_domain_bytes_per_step", cross_domain_bytes(job, state, step)},
          {"predicted_step_time", describe_time(job, state, step)},
          {"fit", describe_fit(job, state)}};
}

}  // namespace

std::string plan(const std::string& config, int64_t ranks, int64_t ranks_on_host,
                 const std::string& facts) {
  const RunConfig parsed = parse_run_config(config);
  if (ranks_on_host < 1 || ranks <= parsed.parallel.sampler_ranks) {
    throw InputError("A plan needs a rank to train, and one on each host");
  }
  const ModelFolder folder = open_model(parsed);
  std::vector<std::string> notices;
  const auto notify = [&](const std::string& line) { notices.push_back(line); };
  Job job{fitted(parsed, folder, ranks, notify), folder.architecture(), ranks, ranks_on_host, {}};
  job.facts = read_facts(facts, job);
  job.asked = parsed.parallel;
  job.named_adapters = folder.named_adapters();
  if (parsed.teacher) {
    job.teacher_model = open_teacher(*parsed.teacher).architecture();
    job.teacher = std::make_shared<RankState>(*job.teacher_model, job.of_teacher().trainer());
  }
  const ClusterState state(job);
  const bool falls_back = fall_back_to_hybrid_ep(job, state);
  Json answer = describe_job(job, state);
  answer["falls_back_to_hybridep"] = falls_back;
  answer["notices"] = notices;
  return answer.dump();
}

}  // namespace samestep
