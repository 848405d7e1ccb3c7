#include "model/files/peft_config.h"

#include <fnmatch.h>

#include <cctype>
#include <cmath>
#include <set>

#include "core/files.h"
#include "core/json_fields.h"

namespace samestep {
namespace {

using nlohmann::json;

constexpr const char* kMergeFirst =
    "is not supported. Merge the adapter with PEFT's merge_and_unload, and name the merged model";

bool is_off(const json& value) {
  return value.is_null() || value == false || (value.is_structured() && value.empty());
}

// PEFT gains variants with every release, so a setting that is not known must be off.
void refuse_variants(const json& settings, const JsonFields& fields) {
  static const std::set<std::string> kRead{
      "peft_type",     "task_type",  "r",    "lora_alpha",        "rank_pattern",
      "alpha_pattern", "use_rslora", "bias", "init_lora_weights", "target_parameters"};
  // The tensors say which modules are adapted, and the rest has no part in a forward pass.
  static const std::set<std::string> kIdle{
      "base_model_name_or_path", "revision",       "peft_version",    "auto_mapping",
      "inference_mode",          "target_modules", "exclude_modules", "layers_to_transform",
      "layers_pattern",          "lora_dropout",   "fan_in_fan_out",  "megatron_core",
      "qalora_group_size",       "eva_config",     "runtime_config",  "ensure_weight_tying"};
  fields.choose<bool>("peft_type", {{"LORA", true}});
  if (fields.has("task_type")) fields.choose<bool>("task_type", {{"CAUSAL_LM", true}});
  if (fields.get_or<std::string>("bias", "none") != "none") fields.refuse("bias", kMergeFirst);
  // The other ways to begin, such as PiSSA, also change the base model's weights.
  static const std::set<json> kPlainStarts{true, false, "gaussian", "eva", "orthogonal", "nora"};
  if (const std::string key = "init_lora_weights";
      fields.has(key) && !kPlainStarts.contains(fields.raw(key))) {
    fields.refuse(key, fields.raw(key).dump().substr(0, 40), " ", kMergeFirst);
  }
  for (const auto& [key, value] : settings.items()) {
    if (!kRead.contains(key) && !kIdle.contains(key) && !is_off(value))
      fields.refuse(key, kMergeFirst);
  }
}

// PEFT's keys are regular expressions. Those made of names, `.` and `.*` have a shell pattern.
std::optional<std::string> as_shell_pattern(std::string_view expression) {
  if (expression.ends_with('$')) expression.remove_suffix(1);
  std::string pattern;
  while (!expression.empty()) {
    const char letter = expression[0];
    const bool is_pair = expression.starts_with(".*") || expression.starts_with("\\.");
    if (is_pair) {
      pattern += expression[1];
    } else if (std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' ||
               letter == '.') {
      pattern += letter == '.' ? '?' : letter;
    } else {
      return std::nullopt;
    }
    expression.remove_prefix(is_pair ? 2 : 1);
  }
  return pattern;
}

template <class Value>
std::vector<std::pair<std::string, double>> read_exceptions(const JsonFields& fields,
                                                            const std::string& key) {
  std::vector<std::pair<std::string, double>> exceptions;
  if (!fields.has(key)) return exceptions;
  const JsonFields section = fields.section(key);
  for (const auto& [expression, unused] : fields.raw(key).items()) {
    const bool anchored = expression.starts_with('^');
    const auto pattern = as_shell_pattern(std::string_view(expression).substr(anchored ? 1 : 0));
    if (!pattern) section.refuse(expression, "may hold only names, . and .*. List the modules");
    const auto value = static_cast<double>(section.get<Value>(expression));
    exceptions.emplace_back(*pattern, value);
    if (!anchored) exceptions.emplace_back("*." + *pattern, value);
  }
  return exceptions;
}

double value_for(const std::string& target,
                 const std::vector<std::pair<std::string, double>>& exceptions, double usual) {
  for (const auto& [pattern, value] : exceptions) {
    if (fnmatch(pattern.c_str(), target.c_str(), 0) == 0) return value;
  }
  return usual;
}

}  // namespace

PeftConfig::PeftConfig(const std::filesystem::path& folder) {
  const json settings = read_json(folder / kPeftConfig);
  const JsonFields fields(settings, folder / kPeftConfig);
  refuse_variants(settings, fields);
  rank_ = fields.get_or<int32_t>("r", 8);
  alpha_ = fields.get_or("lora_alpha", 8.0);
  rank_stabilised_ = fields.get_or("use_rslora", false);
  ranks_ = read_exceptions<int32_t>(fields, "rank_pattern");
  alphas_ = read_exceptions<double>(fields, "alpha_pattern");
  parameters_ = fields.get_or<std::vector<std::string>>("target_parameters", {});
}

int64_t PeftConfig::rank_of(const std::string& target) const {
  return static_cast<int64_t>(value_for(target, ranks_, static_cast<double>(rank_)));
}

double PeftConfig::alpha_of(const std::string& target) const {
  return value_for(target, alphas_, alpha_) * (rank_stabilised_ ? std::sqrt(rank_of(target)) : 1);
}

bool PeftConfig::lists_parameter(const std::string& target) const {
  return std::ranges::any_of(parameters_, [&](const std::string& name) {
    return target == name || target.ends_with("." + name);
  });
}

}  // namespace samestep
