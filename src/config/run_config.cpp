#include "config/run_config.h"

#include <array>
#include <sstream>

#include "core/files.h"
#include "core/json_fields.h"
#include "objectives/sft.h"

namespace samestep {
namespace {

// Fills the members that the struct lists in SAMESTEP_RECIPE_KEYS. A list may be null.
template <class Config>
Config read_keys(const JsonFields& section) {
  Config config;
  auto listed = config.recipe_keys();
  std::istringstream names{std::string(listed.first)};
  const auto read_next = [&](auto& member) {
    std::string name;
    std::getline(names >> std::ws, name, ',');
    constexpr bool kIsList = requires { member.emplace_back(); };
    if (!kIsList || section.has(name)) section.read(name, member);
  };
  std::apply([&](auto&... members) { (read_next(members), ...); }, listed.second);
  return config;
}

SamplingFilter read_filter(const JsonFields& generation, const std::string& prefix) {
  return {generation.get<double>(prefix + "temperature"), generation.get_or(prefix + "top_p", 1.0),
          generation.get_or<int64_t>(prefix + "top_k", 0)};
}

QuantisationConfig read_quantisation(const JsonFields& fields) {
  if (!fields.has("format")) return {};
  auto config = read_keys<QuantisationConfig>(fields);
  config.format = fields.choose<WeightFormat>(
      "format", {{"fp8", WeightFormat::kBlockFp8}, {"mxfp8", WeightFormat::kMxFp8}});
  return config;
}

AsyncConfig read_async(const JsonFields& fields) {
  auto config = read_keys<AsyncConfig>(fields);
  if (!fields.has("sampler")) return config;
  config.sampler =
      fields.choose<SamplerKind>("sampler", {{"in_order", SamplerKind::kInOrder},
                                             {"weight_fifo", SamplerKind::kWeightFifo},
                                             {"windowed", SamplerKind::kWindowed},
                                             {"ready_first", SamplerKind::kReadyFirst}});
  config.sample_freshest_first = fields.get_or("sample_freshest_first", false);
  return config;
}

GenerationConfig read_generation(const JsonFields& policy) {
  const JsonFields fields = policy.section("generation");
  auto config = read_keys<GenerationConfig>(fields);
  policy.read("router_replay", config.router_replay);
  config.filter = read_filter(fields, "");
  config.quantisation = read_quantisation(fields.section("quantisation"));
  config.limits = read_keys<SamplerLimits>(fields);
  policy.read("max_total_sequence_length", config.limits.max_sequence_tokens);
  return config;
}

RolloutConfig read_rollout(const JsonFields& grpo, const JsonFields& data) {
  auto config = read_keys<RolloutConfig>(grpo);
  data.read("shuffle", config.shuffle);
  data.read("max_unscored_fraction", config.max_unscored_fraction);
  config.reward_scaling = read_keys<RewardScaling>(grpo.section("reward_scaling"));
  config.reward_shaping = read_keys<RewardShaping>(grpo.section("reward_shaping"));
  return config;
}

LossConfig read_loss(const JsonFields& fields) {
  auto config = read_keys<LossConfig>(fields);
  config.reference_policy_kl_type = fields.choose<KlType>(
      "reference_policy_kl_type", {{"k1", KlType::kK1}, {"k2", KlType::kK2}, {"k3", KlType::kK3}});
  if (const std::string key = "truncated_importance_sampling_type"; fields.has(key)) {
    config.truncated_importance_sampling_type =
        fields.choose<Truncation>(key, {{"tis", Truncation::kTis},
                                        {"icepop", Truncation::kIcepop},
                                        {"seq-mask-tis", Truncation::kSeqMaskTis}});
  }
  if (fields.has("function_reads")) {
    const auto names = fields.get<std::vector<std::string>>("function_reads");
    const auto reads = [&](const char* name) { return std::ranges::count(names, name) > 0; };
    config.custom = {reads("reference_logprobs"), reads("sampler_logprobs"), reads("entropy")};
  }
  return config;
}

AdvantageConfig read_advantages(const JsonFields& grpo) {
  const JsonFields fields = grpo.section("adv_estimator");
  auto config = read_keys<AdvantageConfig>(grpo);
  config.estimator =
      fields.choose<Estimator>("name", {{"grpo", Estimator::kGrpo},
                                        {"reinforce_plus_plus", Estimator::kReinforcePlusPlus},
                                        {"gdpo", Estimator::kGdpo},
                                        {"opd", Estimator::kOpd}});
  config.reward_weights = fields.get_or("reward_weights", config.reward_weights);
  fields.read("normalize_rewards", config.normalize_rewards);
  fields.read("use_leave_one_out_baseline", config.use_leave_one_out_baseline);
  fields.read("minus_baseline", config.minus_baseline);
  return config;
}

GrpoConfig read_grpo(const JsonFields& grpo, const JsonFields& loss_fn) {
  auto config = read_keys<GrpoConfig>(grpo);
  config.loss = read_loss(loss_fn);
  config.advantages = read_advantages(grpo);
  return config;
}

DistillationConfig read_distillation(const JsonFields& own, const JsonFields& loss_fn) {
  return {own.get<int64_t>("topk_logits_k"),
          loss_fn.choose<double>(
              "kl_type",
              {{"forward", 1}, {"reverse", 0}, {"mixed", loss_fn.get<double>("mixed_kl_weight")}}),
          loss_fn.get<bool>("zero_outside_topk")};
}

TeacherConfig read_teacher(const JsonFields& fields) {
  TeacherConfig config{{fields.get<std::string>("model_folder"),
                        read_model_additions(fields.section("model_additions"))},
                       fields.raw("hf_config_overrides").dump(),
                       read_keys<Layout>(fields.section("layout"))};
  config.quantisation = read_quantisation(fields.section("quantisation"));
  return config;
}

void read_objective(const JsonFields& recipe, RunConfig& config) {
  using enum ObjectiveKind;
  config.objective_kind = recipe.choose<ObjectiveKind>(
      "objective",
      {{"grpo", kGrpo}, {"sft", kSft}, {"dpo", kDpo}, {"distillation", kDistillation}});
  config.grpo = read_grpo(recipe.section("grpo"), recipe.section("loss_fn"));
  config.dpo = read_keys<DpoConfig>(recipe.section("dpo"));
  config.distillation =
      read_distillation(recipe.section("distillation"), recipe.section("loss_fn"));
  if (recipe.has("teacher") && !config.samples_only)
    config.teacher = read_teacher(recipe.section("teacher"));
}

BalanceConfig read_balance(const JsonFields& policy) {
  auto config = read_keys<BalanceConfig>(policy);
  // Megatron's aux_loss is over a micro-batch. Here no result may depend on how a batch is split.
  config.moe_router_load_balancing_type = policy.choose<BalanceScope>(
      "moe_router_load_balancing_type", {{"none", BalanceScope::kNone},
                                         {"aux_loss", BalanceScope::kBatch},
                                         {"global_aux_loss", BalanceScope::kBatch},
                                         {"seq_aux_loss", BalanceScope::kSequence}});
  return config;
}

Schedule read_schedule(const JsonFields& policy, const std::string& key) {
  Schedule schedule;
  for (const nlohmann::json& item : policy.raw(key)) {
    const JsonFields fields(item, "recipe", concat("policy.", key, "."));
    Phase& phase = schedule.emplace_back(read_keys<Phase>(fields));
    phase.shape = fields.choose<Shape>("shape", {{"constant", Shape::kConstant},
                                                 {"linear", Shape::kLinear},
                                                 {"cosine", Shape::kCosine},
                                                 {"inverse_sqrt", Shape::kInverseSqrt},
                                                 {"exponential", Shape::kExponential}});
  }
  return schedule;
}

OptimizerConfig read_optimizer(const JsonFields& policy) {
  const JsonFields adamw = policy.section("adamw");
  auto config = read_keys<OptimizerConfig>(policy);
  adamw.read("beta1", config.beta1);
  adamw.read("beta2", config.beta2);
  adamw.read("eps", config.eps);
  adamw.read("decay_vectors", config.decay_vectors);
  config.lr_schedule = read_schedule(policy, "lr_schedule");
  config.weight_decay_schedule = read_schedule(policy, "weight_decay_schedule");
  return config;
}

// Each chunk reads the whole head and adds to its whole gradient, which a GPU needs this many rows
// to hide.
constexpr int64_t kChunkSizeOnGpu = 2048;

LearnerConfig read_learner(const JsonFields& policy, const JsonFields& parallel, bool on_cpu) {
  LearnerConfig config{read_keys<TrainerConfig>(policy), read_optimizer(policy), {}};
  config.trainer.balance = read_balance(policy);
  ScoringOptions& scoring = config.trainer.scoring;
  scoring.chunk_size =
      policy.get_or("logprob_chunk_size", on_cpu ? scoring.chunk_size : kChunkSizeOnGpu);
  policy.read("activation_checkpointing", scoring.activation_checkpointing);
  policy.read("train_global_batch_size", config.train_global_batch_size);
  parallel.read("defer_grad_sync", config.optimizer.defer_grad_sync);
  return config;
}

LoraConfig read_lora(const JsonFields& fields, int64_t seed) {
  auto config = read_keys<LoraConfig>(fields);
  config.init = fields.choose<LoraInit>("init", {{"xavier", LoraInit::kXavier},
                                                 {"kaiming", LoraInit::kKaiming},
                                                 {"normal", LoraInit::kNormal}});
  config.seed = seed;
  return config;
}

ParallelConfig read_parallel(const JsonFields& fields) {
  const auto kind = fields.choose<DispatcherKind>(
      "dispatcher",
      {{"alltoall", DispatcherKind::kAllToAll}, {"hybridep", DispatcherKind::kHybridEp}});
  ParallelConfig config{read_keys<Layout>(fields.section("trainer")),
                        read_keys<Layout>(fields.section("sampler")),
                        {kind},
                        fields.get<int64_t>("sampler_ranks")};
  fields.read("dispatcher_is_open", config.dispatch.is_open);
  fields.read("chunk_tokens", config.dispatch.chunk_tokens);
  fields.read("offload", config.offload);
  return config;
}

CheckpointConfig read_checkpointing(const JsonFields& fields) {
  if (!fields.get<bool>("enabled")) return {};
  auto config = read_keys<CheckpointConfig>(fields);
  config.checkpoint_dir = fields.get<std::string>("checkpoint_dir");
  config.fresh = fields.get_or("fresh", false);
  for (const auto& [key, value] : fields.raw("identity").items())
    config.identity[key] = value.dump();
  return config;
}

}  // namespace

std::unique_ptr<Objective> RunConfig::objective() const {
  switch (objective_kind) {
    case ObjectiveKind::kGrpo:
      return make_grpo(grpo);
    case ObjectiveKind::kSft:
      return make_sft();
    case ObjectiveKind::kDpo:
      return make_dpo(dpo);
    case ObjectiveKind::kDistillation:
      return make_distillation(distillation);
  }
  throw std::logic_error("There is no such objective.");
}

std::string RunConfig::section() const {
  constexpr std::array kNames{"grpo", "sft", "dpo", "distillation"};
  return kNames.at(static_cast<size_t>(objective_kind));
}

// Whatever the objective, the edge gives the keys that steer the loop under GRPO's names.
RunConfig parse_run_config(const std::string& json) {
  const nlohmann::json parsed = parse_json(json, "recipe");
  const JsonFields recipe(parsed, "recipe");
  const JsonFields grpo = recipe.section("grpo");
  const JsonFields policy = recipe.section("policy");
  RunConfig config;
  config.model_folder = policy.get<std::string>("model_folder");
  if (policy.has("model_additions"))
    config.model_additions = read_model_additions(policy.section("model_additions"));
  config.hf_config_overrides = policy.raw("hf_config_overrides").dump();
  config.precision = policy.choose<Precision>(
      "precision", {{"bfloat16", Precision::kBfloat16}, {"float32", Precision::kFloat32}});
  config.device = recipe.get_or("device", config.device);
  policy.read("moe_router_enable_expert_bias", config.moe_router_enable_expert_bias);
  grpo.read("seed", config.seed);
  config.samples_only = recipe.get_or("samples_only", false);
  if (policy.has("lora") && !config.samples_only)
    config.lora = read_lora(policy.section("lora"), config.seed);
  grpo.read("max_num_steps", config.max_num_steps);
  recipe.section("logger").read("rollout_groups_per_step", config.rollout_groups_per_step);
  config.parallel = read_parallel(recipe.section("parallel"));
  config.async_grpo = read_async(grpo.section("async_grpo"));
  config.generation = read_generation(policy);
  config.rollout = read_rollout(grpo, recipe.section("data"));
  config.learner = read_learner(policy, recipe.section("parallel"), config.device == "cpu");
  grpo.read("passes_per_rollout", config.learner.passes_per_rollout);
  read_objective(recipe, config);
  config.validation = read_keys<ValidationConfig>(grpo);
  config.validation.filter = read_filter(policy.section("generation"), "val_");
  config.checkpointing = read_checkpointing(recipe.section("checkpointing"));
  return config;
}

}  // namespace samestep
