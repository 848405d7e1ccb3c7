#include "model/lora_targets.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <set>

namespace samestep {
namespace {

// A linear module, or one of a layer's two stacks of experts.
struct Candidate {
  ParameterId id;
  Interval rows;
  std::string path;  // With the checkpoint's root.
  int64_t experts = 0;
};

std::string leaf_of(const std::string& path) { return path.substr(path.rfind('.') + 1); }

// transformers 5 calls every root "model".
std::string renamed(const std::string& path) { return "model" + path.substr(path.find('.')); }

class Candidates {
 public:
  explicit Candidates(const Architecture& model) : model_(model) {
    for (const Block& block : model.blocks) {
      std::visit([&](const auto& mixer) { add(mixer); }, block.mixer);
    }
  }

  std::vector<Candidate> found;

 private:
  void add(const AttentionMixer& mixer) { add({mixer.qkv, mixer.out}); }
  void add(const MlpMixer& mixer) { add({mixer.up, mixer.down}); }
  void add(const MambaMixer& mixer) { add({mixer.in, mixer.out}); }

  void add(const ExpertMixer& mixer) {
    const bool gated = model_.experts.activation == Activation::kSwiGlu;
    add_stack(mixer.up, mixer.module + (gated ? "gate_up_proj" : "up_proj"));
    add_stack(mixer.down, mixer.module + "down_proj");
    if (mixer.shared) add(*mixer.shared);
    if (mixer.latent) add({mixer.latent->in, mixer.latent->out});
  }

  void add(std::initializer_list<Projection> projections) {
    for (const Projection& projection : projections) {
      Interval rows;
      for (const StoredTensor& part : model_.table.parameters[projection.weight].parts) {
        rows = {rows.end(), part.rows};
        found.push_back({projection.weight, rows, part.name.substr(0, part.name.rfind('.'))});
      }
    }
  }

  void add_stack(ParameterId id, std::string path) {
    found.push_back(
        {id, {0, model_.table.parameters[id].rows()}, std::move(path), model_.experts.experts});
  }

  const Architecture& model_;
};

// A module also answers to Megatron's name for it, and a fused one to its parts' names.
std::vector<std::string> names_of(const std::string& path) {
  static const std::multimap<std::string, std::string> kOtherNames{
      {"q_proj", "linear_qkv"},       {"k_proj", "linear_qkv"},      {"v_proj", "linear_qkv"},
      {"o_proj", "linear_proj"},      {"gate_proj", "linear_fc1"},   {"up_proj", "linear_fc1"},
      {"gate_up_proj", "linear_fc1"}, {"gate_up_proj", "gate_proj"}, {"gate_up_proj", "up_proj"},
      {"down_proj", "linear_fc2"}};
  std::vector<std::string> names{path, renamed(path)};
  const std::string parent = renamed(path.substr(0, path.rfind('.') + 1));
  for (auto [other, end] = kOtherNames.equal_range(leaf_of(path)); other != end; ++other) {
    names.push_back(parent + other->second);
  }
  return names;
}

// The pattern may leave out whole parts from the front of the name.
bool matches(const std::string& pattern, const Candidate& module) {
  return std::ranges::any_of(names_of(module.path), [&](const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
           fnmatch(("*." + pattern).c_str(), name.c_str(), 0) == 0;
  });
}

bool is_selected(const Candidate& module, const LoraConfig& config) {
  const auto names_it = [&](const std::string& pattern) { return matches(pattern, module); };
  if (std::ranges::any_of(config.exclude_modules, names_it)) return false;
  // PEFT refuses an adapter of Mamba's output, which transformers' fused kernel would skip.
  if (config.target_modules.empty()) return leaf_of(module.path) != "out_proj";
  return std::ranges::any_of(config.target_modules, names_it);
}

void refuse_idle_targets(const std::vector<Candidate>& modules, const LoraConfig& config) {
  for (const std::string& pattern : config.target_modules) {
    const auto is_named = [&](const Candidate& module) { return matches(pattern, module); };
    if (std::ranges::any_of(modules, is_named)) continue;
    std::set<std::string> leaves;
    for (const Candidate& module : modules) leaves.insert(leaf_of(module.path));
    std::string known;
    for (const std::string& leaf : leaves) known += (known.empty() ? "" : ", ") + leaf;
    throw InputError("LoRA's target_modules has \"", pattern, "\", which matches no module that ",
                     "can be adapted. This model has ", known, ", with names such as ",
                     renamed(modules[0].path));
  }
}

void add_adapter(ParameterTable& table, const Candidate& module, int64_t rank) {
  const int64_t inputs = table.parameters[module.id].columns;
  const int64_t matrices = table.parameters[module.id].stack;
  const std::string target = renamed(module.path);
  const int64_t a_rows = std::max<int64_t>(module.experts, 1) * rank;
  const ParameterId a =
      table.add({{target + ".lora_A.weight", a_rows, module.experts}}, inputs, module.experts);
  const ParameterId b =
      table.add({{target + ".lora_B.weight", module.rows.size, module.experts}}, rank, matrices);
  table.parameters[a].role = table.parameters[b].role = Role::kAdapter;
  table.parameters[module.id].adapters.push_back({a, b, module.rows, target});
}

}  // namespace

void add_adapters(Architecture& model, const LoraConfig& config) {
  std::vector<Candidate> modules = Candidates(model).found;
  refuse_idle_targets(modules, config);
  std::erase_if(modules, [&](const Candidate& module) { return !is_selected(module, config); });
  if (modules.empty()) throw InputError("LoRA's exclude_modules leaves no module to adapt");
  for (Parameter& parameter : model.table.parameters) parameter.frozen = true;
  for (const Candidate& module : modules) add_adapter(model.table, module, config.dim);
  model.table.adapter_scale = static_cast<float>(config.alpha / static_cast<double>(config.dim));
}

}  // namespace samestep
