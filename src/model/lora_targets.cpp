#include "model/lora_targets.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <set>

namespace samestep {
namespace {

std::string leaf_of(const std::string& path) { return path.substr(path.rfind('.') + 1); }

// A module also answers to Megatron's name for it, and a fused one to its parts' names.
std::vector<std::string> names_of(const AdaptableModule& module) {
  static const std::multimap<std::string, std::string> kOtherNames{
      {"q_proj", "linear_qkv"},
      {"k_proj", "linear_qkv"},
      {"v_proj", "linear_qkv"},
      {"o_proj", "linear_proj"},
      {"gate_proj", "linear_fc1"},
      {"up_proj", "linear_fc1"},
      {"gate_up_proj", "linear_fc1"},
      {"gate_up_proj", "gate_proj"},
      {"gate_up_proj", "up_proj"},
      {"down_proj", "linear_fc2"},
      {"in_proj_qkv", "in_proj"},
      {"in_proj_z", "in_proj"},
      {"in_proj_b", "in_proj"},
      {"in_proj_a", "in_proj"},
      {"q_a_proj", "linear_q_down_proj"},
      {"q_b_proj", "linear_q_up_proj"},
      {"kv_a_proj_with_mqa", "linear_kv_down_proj"},
      {"kv_b_proj", "linear_kv_up_proj"}};
  const std::string path = module.target();
  std::vector<std::string> names{module.path, path, module.text_target()};
  const std::string parent = path.substr(0, path.rfind('.') + 1);
  for (auto [other, end] = kOtherNames.equal_range(leaf_of(path)); other != end; ++other) {
    names.push_back(parent + other->second);
  }
  return names;
}

// The pattern may leave out whole parts from the front of the name.
bool matches(const std::string& pattern, const AdaptableModule& module) {
  return std::ranges::any_of(names_of(module), [&](const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
           fnmatch(("*." + pattern).c_str(), name.c_str(), 0) == 0;
  });
}

bool is_selected(const AdaptableModule& module, const LoraConfig& config) {
  const auto names_it = [&](const std::string& pattern) { return matches(pattern, module); };
  if (std::ranges::any_of(config.exclude_modules, names_it)) return false;
  if (config.target_modules.empty()) return module.is_default_target;
  return std::ranges::any_of(config.target_modules, names_it);
}

void refuse_idle_targets(const std::vector<AdaptableModule>& modules, const LoraConfig& config) {
  for (const std::string& pattern : config.target_modules) {
    const auto is_named = [&](const AdaptableModule& module) { return matches(pattern, module); };
    if (std::ranges::any_of(modules, is_named)) continue;
    std::set<std::string> leaves;
    for (const AdaptableModule& module : modules) leaves.insert(leaf_of(module.path));
    std::string known;
    for (const std::string& leaf : leaves) known += (known.empty() ? "" : ", ") + leaf;
    throw InputError("LoRA's target_modules has \"", pattern, "\", which matches no module that ",
                     "can be adapted. This model has ", known, ", with names such as ",
                     modules[0].target());
  }
}

void refuse_other_shapes(const Architecture& model, const LoraConfig& config,
                         std::span<const AdapterShape> named) {
  const auto refuse_if_given = [&](const std::string& key, const auto&... difference) {
    if (std::ranges::count(config.given, key) == 0) return;
    throw InputError(
        "LoRA's ", key == "dim" ? "rank or dim" : key, difference...,
        ". Leave it unset to go on training that ",
        "adapter. To train a new one over it, name what `samestep export` makes of it");
  };
  const char* but = ", but the adapter that policy.model_name names has ";
  for (const auto& [module, rank, alpha] : named) {
    if (rank != config.dim) refuse_if_given("dim", " is ", config.dim, but, rank);
    if (alpha != config.alpha) refuse_if_given("alpha", " is ", config.alpha, but, alpha);
  }
  const auto path = [](const AdapterShape& shape) { return shape.module.path; };
  if (std::ranges::equal(select_adapters(model, config), named, {}, path, path)) return;
  for (const char* key : {"target_modules", "exclude_modules", "match_all_linear"})
    refuse_if_given(key, " selects some modules", but, "others");
}

void add_adapter(ParameterTable& table, const AdapterShape& shape, AdapterUse use) {
  const auto& [module, rank, alpha] = shape;
  const int64_t inputs = table.parameters[module.id].columns;
  const int64_t matrices = table.parameters[module.id].stack;
  const std::string target = module.target();
  const ParameterId a =
      table.add({{target + ".lora_A.weight", module.adapters() * rank, module.experts}}, inputs);
  const ParameterId b = table.add(
      {{target + ".lora_B.weight", module.rows.size, module.experts, module.is_interleaved}}, rank);
  table.parameters[a].stack = module.experts;
  table.parameters[b].stack = matrices;
  for (const ParameterId id : {a, b}) {
    table.parameters[id].role = Role::kAdapter;
    table.parameters[id].frozen = use != AdapterUse::kTrained;
  }
  Parameter& adapted = table.parameters[module.id];
  const auto scale = static_cast<float>(alpha / static_cast<double>(rank));
  (use == AdapterUse::kReference ? adapted.reference_adapters : adapted.adapters)
      .push_back({a, b, module.rows, target, alpha, scale});
}

}  // namespace

std::string AdaptableModule::within_root() const {
  const size_t layers = path.find(".layers.");
  return path.substr((layers == std::string::npos ? path.find('.') : layers) + 1);
}

std::vector<AdaptableModule> adaptable_modules(const Architecture& model) {
  std::vector<AdaptableModule> modules;
  for (const ParameterId id : model.linear_weights({0, std::ssize(model.blocks)})) {
    const Parameter& parameter = model.table.parameters[id];
    if (const int64_t experts = parameter.sharding.experts; experts > 0) {
      modules.push_back({id, {0, parameter.rows()}, parameter.lora_module, experts});
      modules.back().is_interleaved = parameter.parts[0].is_interleaved;
      continue;
    }
    for (Interval rows; const StoredTensor& part : parameter.parts) {
      rows = {rows.end(), part.rows};
      modules.push_back({id, rows, part.name.substr(0, part.name.rfind('.')), 0,
                         parameter.is_default_lora_target});
    }
  }
  for (AdaptableModule& module : modules) module.root = model.module_root;
  return modules;
}

std::vector<AdapterShape> select_adapters(const Architecture& model, const LoraConfig& config) {
  const std::vector<AdaptableModule> modules = adaptable_modules(model);
  refuse_idle_targets(modules, config);
  std::vector<AdapterShape> shapes;
  for (const AdaptableModule& module : modules) {
    if (is_selected(module, config)) shapes.push_back({module, config.dim, config.alpha});
  }
  if (shapes.empty()) throw InputError("LoRA's exclude_modules leaves no module to adapt");
  return shapes;
}

void add_adapters(Architecture& model, std::span<const AdapterShape> shapes, AdapterUse use) {
  for (Parameter& parameter : model.table.parameters) {
    if (parameter.role != Role::kAdapter) parameter.frozen = true;
  }
  for (const AdapterShape& shape : shapes) add_adapter(model.table, shape, use);
}

void add_trained_adapters(Architecture& model, const LoraConfig& config,
                          std::span<const AdapterShape> named) {
  if (named.empty())
    return add_adapters(model, select_adapters(model, config), AdapterUse::kTrained);
  refuse_other_shapes(model, config, named);
  add_adapters(model, named, AdapterUse::kTrained);
  add_adapters(model, named, AdapterUse::kReference);
}

}  // namespace samestep
