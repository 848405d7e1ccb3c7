#include "model/lora_export.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "core/files.h"
#include "core/types.h"
#include "model/parameter_files.h"

namespace samestep {
namespace {

Tensor as_computed_with(const Tensor& values, Precision precision) {
  return values.to(stored_type(format_of(precision))).to(at::kFloat);
}

// PEFT adapts experts by wrapping their module once for each parameter, the first one innermost.
std::vector<std::string> peft_modules(std::span<const Adapter> adapters,
                                      const ParameterTable& table) {
  std::vector<std::string> modules;
  for (const Adapter& adapter : adapters) {
    const bool of_experts = table.parameters[adapter.a].stack != 0;
    const std::string module =
        "base_model.model." +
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
                        Precision precision, const std::filesystem::path& folder) {
  const ParameterTable& table = masters.table();
  const std::vector<std::string> modules = peft_modules(adapters, table);
  const std::string dtype = precision == Precision::kFloat32 ? "F32" : "BF16";
  std::vector<TensorInfo> infos;
  for (size_t i = 0; i < adapters.size(); ++i) {
    const Parameter& a = table.parameters[adapters[i].a];
    const int64_t outputs = adapters[i].rows.size / std::max<int64_t>(a.stack, 1);
    infos.push_back({modules[i] + ".lora_A.weight", dtype, {a.rows(), a.columns}});
    infos.push_back({modules[i] + ".lora_B.weight", dtype, {outputs, a.rows()}});
  }
  Tensor current;
  const auto next_bytes = [&](size_t index) {
    const Adapter& adapter = adapters[index / 2];
    const bool is_b = index % 2 == 1;
    current = in_peft_layout(masters, is_b ? adapter.b : adapter.a, is_b)
                  .to(stored_type(format_of(precision)));
    return bytes_of(current);
  };
  // PEFT reads no shards.
  write_tensor_files(folder, "adapter_model", infos, next_bytes,
                     std::numeric_limits<int64_t>::max());
}

// Adds the adapter's term to these rows of its weight. They are whole experts, or within one.
void merge(const ParameterReader& masters, const Adapter& adapter, Precision precision,
           Interval rows, const Tensor& into) {
  const ParameterTable& table = masters.table();
  const int64_t rank = table.parameters[adapter.b].columns;
  const int64_t each = adapter.rows.size / std::max<int64_t>(table.parameters[adapter.a].stack, 1);
  const Interval own = rows.shifted(-adapter.rows.begin);
  const Interval experts{own.begin / each, ceil_div(own.size, each)};
  const auto by_expert = [&](ParameterId id, Interval taken) {
    return as_computed_with(masters.read_rows(id, taken), precision)
        .unflatten(0, {experts.size, -1});
  };
  into.unflatten(0, {experts.size, -1})
      .baddbmm_(by_expert(adapter.b, own), by_expert(adapter.a, experts.times(rank)), 1,
                *table.adapter_scale);
}

}  // namespace

void export_peft_adapter(const ParameterReader& masters, const LoraConfig& config,
                         Precision precision, const std::filesystem::path& folder) {
  std::vector<Adapter> adapters;
  std::vector<std::string> modules;
  std::vector<std::string> parameters;
  for (const Parameter& parameter : masters.table().parameters) {
    for (const Adapter& adapter : parameter.adapters) {
      adapters.push_back(adapter);
      (parameter.stack == 0 ? modules : parameters).push_back(adapter.target);
    }
  }
  write_peft_weights(masters, adapters, precision, folder);
  const nlohmann::json settings{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", config.base_model},
      {"r", config.dim},
      {"lora_alpha", config.alpha},
      {"lora_dropout", 0.0},
      {"bias", "none"},
      {"inference_mode", true},
      {"target_modules", modules},
      {"target_parameters", parameters.empty() ? nlohmann::json() : nlohmann::json(parameters)}};
  write_file(folder / "adapter_config.json", settings.dump(2) + "\n");
}

void export_merged(const ParameterReader& base, const ParameterReader& masters, Precision precision,
                   int64_t ranks, int64_t rank, const std::filesystem::path& folder) {
  const auto merged = [&](ParameterId id, Interval rows) {
    Tensor values = base.read_rows(id, rows);
    for (const Adapter& adapter : base.table().parameters[id].adapters) {
      if (adapter.rows.contains(rows.begin)) merge(masters, adapter, precision, rows, values);
    }
    return values;
  };
  ParameterFiles(base.table(), ranks, rank)
      .write(folder, kModelStem, precision, merged, &base.files());
}

}  // namespace samestep
