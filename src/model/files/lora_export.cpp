#include "model/files/lora_export.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/files.h"
#include "core/types.h"
#include "model/files/peft_adapter.h"
#include "model/files/peft_config.h"

namespace samestep {
namespace {

// PEFT adapts experts by wrapping their module once for each parameter, the first one innermost.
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
  return values.view(factor.shape_of(factor.parts[0])).permute({1, 2, 0}).contiguous();
}

void write_peft_weights(const ParameterReader& masters, std::span<const Adapter> adapters,
                        const std::filesystem::path& folder) {
  const ParameterTable& table = masters.table();
  const std::vector<std::string> modules = peft_modules(adapters, table);
  std::vector<TensorInfo> infos;
  for (size_t i = 0; i < adapters.size(); ++i) {
    const Parameter& a = table.parameters[adapters[i].a];
    const int64_t outputs = adapters[i].rows.size / std::max<int64_t>(a.stack, 1);
    infos.push_back({modules[i] + ".lora_A.weight", "F32", {a.rows(), a.columns}});
    infos.push_back({modules[i] + ".lora_B.weight", "F32", {outputs, a.rows()}});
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
