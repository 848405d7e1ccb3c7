#include "model/files/peft_adapter.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "core/files.h"
#include "model/files/peft_config.h"
#include "model/files/stored_order.h"

namespace samestep {
namespace {

constexpr const char* kPeftRoot = "base_model.model.";
constexpr const char* kA = ".lora_A.weight";
constexpr const char* kB = ".lora_B.weight";

// PEFT wraps the experts' module once for each adapted stack, the first innermost. So a lone
// wrapper's tensors have the same names for either stack, and the settings tell which it is.
std::optional<std::string> prefix_in(const TensorFiles& files, const PeftConfig& config,
                                     const AdaptableModule& module, const std::string& path,
                                     const std::string& target) {
  const auto has = [&](const std::string& prefix) { return files.find(prefix + kA) != nullptr; };
  std::string prefix = kPeftRoot + path;
  if (module.experts > 0) {
    prefix.erase(prefix.rfind('.'));
    if (has(prefix + ".base_layer")) {
      if (!path.ends_with(".down_proj")) prefix += ".base_layer";
    } else if (!config.lists_parameter(target)) {
      return std::nullopt;
    }
  }
  return has(prefix) ? std::optional(prefix) : std::nullopt;
}

// The prefix of its tensors, and its name in the settings. PEFT names a module as the whole model's
// class does, or the checkpoint, or the text model's class.
std::optional<std::pair<std::string, std::string>> find_in(const TensorFiles& files,
                                                           const PeftConfig& config,
                                                           const AdaptableModule& module) {
  const std::string whole = module.target();
  const std::string text = module.text_target();
  for (const auto& [path, target] : {std::pair(whole, whole), {module.path, whole}, {text, text}}) {
    if (const auto prefix = prefix_in(files, config, module, path, target))
      return std::pair(*prefix, target);
  }
  return std::nullopt;
}

// The prefixes that prefix_in will find, for each of these adapters.
std::vector<std::string> peft_modules(std::span<const Adapter> adapters,
                                      const ParameterTable& table) {
  std::vector<std::string> modules;
  for (const Adapter& adapter : adapters) {
    const bool of_experts = table.parameters[adapter.a].stack != 0;
    const std::string module =
        kPeftRoot +
        adapter.target.substr(0, of_experts ? adapter.target.rfind('.') : std::string::npos);
    if (!modules.empty() && modules.back() == module) modules.back() += ".base_layer";
    modules.push_back(module);
  }
  return modules;
}

// PEFT keeps the experts' `b` as one matrix, whose columns go by rank and then by expert.
Tensor in_peft_layout(const ParameterReader& masters, ParameterId id, bool is_b) {
  const Parameter& factor = masters.table().parameters[id];
  Tensor values = masters.read_rows(id, {0, factor.rows()});
  if (!is_b || factor.stack == 0) return values;
  const StoredTensor& part = factor.parts[0];
  return to_stored_order(part, values.view(factor.shape_of(part))).permute({1, 2, 0}).contiguous();
}

void write_peft_weights(const ParameterReader& masters, std::span<const Adapter> adapters,
                        const std::filesystem::path& folder) {
  const ParameterTable& table = masters.table();
  const std::vector<std::string> modules = peft_modules(adapters, table);
  std::vector<TensorInfo> infos;
  for (size_t i = 0; i < adapters.size(); ++i) {
    const Parameter& a = table.parameters[adapters[i].a];
    const int64_t outputs = adapters[i].rows.size / std::max<int64_t>(a.stack, 1);
    infos.push_back({modules[i] + kA, "F32", {a.rows(), a.columns}});
    infos.push_back({modules[i] + kB, "F32", {outputs, a.rows()}});
  }
  Tensor current;
  const auto next_bytes = [&](size_t index) {
    const Adapter& adapter = adapters[index / 2];
    const bool is_b = index % 2 == 1;
    current = in_peft_layout(masters, is_b ? adapter.b : adapter.a, is_b);
    return bytes_of(current);
  };
  // PEFT reads no shards.
  write_tensor_files(folder, kPeftStem, infos, next_bytes, std::numeric_limits<int64_t>::max());
}

// PEFT prefers a whole number, and so do the servers that read its files.
nlohmann::json plain_number(double value) {
  const bool is_whole = value == std::round(value) && std::abs(value) < 1e15;
  return is_whole ? nlohmann::json(std::llround(value)) : nlohmann::json(value);
}

// The first adapter's rank and alpha stand for all. One that PEFT began may have exceptions.
nlohmann::json describe(std::span<const Adapter> adapters, const ParameterTable& table) {
  const auto rank_of = [&](const Adapter& adapter) { return table.parameters[adapter.b].columns; };
  const Adapter& first = adapters[0];
  nlohmann::json settings{{"r", rank_of(first)},
                          {"lora_alpha", plain_number(first.alpha)},
                          {"target_modules", nlohmann::json::array()},
                          {"target_parameters", nullptr}};
  for (const Adapter& adapter : adapters) {
    const bool of_experts = table.parameters[adapter.a].stack != 0;
    settings[of_experts ? "target_parameters" : "target_modules"].push_back(adapter.target);
    if (rank_of(adapter) != rank_of(first))
      settings["rank_pattern"][adapter.target] = rank_of(adapter);
    if (adapter.alpha != first.alpha)
      settings["alpha_pattern"][adapter.target] = plain_number(adapter.alpha);
  }
  return settings;
}

}  // namespace

PeftAdapter::PeftAdapter(const std::filesystem::path& folder, const Architecture& model)
    : folder_(folder), files_(folder, kPeftStem) {
  const PeftConfig config(folder);
  for (const AdaptableModule& module : adaptable_modules(model)) {
    const auto found = find_in(files_, config, module);
    if (!found) continue;
    const auto& [prefix, target] = *found;
    const int64_t rank = config.rank_of(target);
    const int64_t ranks = rank * module.adapters();
    if (rank < 1) throw InputError((folder / kPeftConfig).string(), ": r must be positive");
    check_tensor(prefix + kA, {ranks, model.table.parameters[module.id].columns});
    check_tensor(prefix + kB, {module.rows.size / module.adapters(), ranks});
    shapes_.push_back({module, rank, config.alpha_of(target)});
    prefixes_[module.target()] = prefix;
  }
  refuse_other_tensors();
  if (shapes_.empty()) throw InputError(folder.string(), ": the adapter has no tensors");
}

void PeftAdapter::check_tensor(const std::string& name, const std::vector<int64_t>& shape) const {
  const TensorInfo* info = files_.find(name);
  if (info == nullptr) throw InputError(folder_.string(), ": tensor ", name, " is missing");
  const std::string place = files_.place_of(name);
  if (info->shape != shape) {
    throw InputError(place, " has shape ", at::IntArrayRef(info->shape),
                     ", but its base model and ", "its r give ", at::IntArrayRef(shape), ". Check ",
                     kPeftConfig);
  }
  if (!info->is_float())
    throw InputError(place, " is ", info->dtype, ". Supported: F32, BF16, F16");
}

void PeftAdapter::refuse_other_tensors() const {
  std::set<std::string> known;
  for (const auto& [target, prefix] : prefixes_) known.insert({prefix + kA, prefix + kB});
  for (const std::string& name : files_.names()) {
    if (known.contains(name)) continue;
    throw InputError(files_.place_of(name), " adapts no module that ",
                     "can be adapted. Embeddings, lm_head, routers and single experts cannot be. ",
                     "If its base model is right, merge the adapter with PEFT's ",
                     "merge_and_unload, and name the merged model");
  }
}

Tensor PeftAdapter::read_tensor(const std::string& name) const {
  const Tensor stored = read_stored_tensor(files_, name);
  if (!stored.isfinite().all().item<bool>())
    throw InputError(files_.place_of(name), " holds NaN or infinity");
  return stored.to(at::kFloat);
}

// The inverse of in_peft_layout.
PeftAdapter::Factors PeftAdapter::read(const AdapterShape& shape) const {
  const std::string& prefix = prefixes_.at(shape.module.target());
  const Tensor b = read_tensor(prefix + kB).unflatten(1, {shape.rank, shape.module.adapters()});
  const StoredTensor part{.name = prefix + kB, .is_interleaved = shape.module.is_interleaved};
  return {read_tensor(prefix + kA),
          from_stored_order(part, b.permute({2, 0, 1})).reshape({-1, shape.rank})};
}

void export_peft_adapter(const ParameterReader& masters, const ModelSource& base,
                         const std::filesystem::path& folder) {
  std::vector<Adapter> adapters;
  for (const Parameter& parameter : masters.table().parameters) {
    adapters.insert(adapters.end(), parameter.adapters.begin(), parameter.adapters.end());
  }
  write_peft_weights(masters, adapters, folder);
  nlohmann::json settings = describe(adapters, masters.table());
  settings.update({{"peft_type", "LORA"},
                   {"task_type", "CAUSAL_LM"},
                   {"base_model_name_or_path",
                    base.additions.base_name.value_or(std::filesystem::absolute(base.folder))},
                   {"lora_dropout", 0.0},
                   {"bias", "none"},
                   {"inference_mode", true}});
  if (base.additions.base_revision) settings["revision"] = *base.additions.base_revision;
  write_file(folder / kPeftConfig, settings.dump(2) + "\n");
}

}  // namespace samestep
