#include "model/quantisation.h"

#include <algorithm>

#include "model/architecture.h"

namespace samestep {
namespace {

bool is_named(const Parameter& parameter, const std::vector<std::string>& fragments) {
  return std::ranges::any_of(fragments, [&](const std::string& fragment) {
    return std::ranges::any_of(parameter.parts, [&](const StoredTensor& part) {
      return part.name.find(fragment) != std::string::npos;
    });
  });
}

}  // namespace

std::vector<std::optional<WeightFormat>> quantised_formats(const Architecture& model,
                                                           const QuantisationConfig& config) {
  std::vector<std::optional<WeightFormat>> formats(model.table.parameters.size());
  const int64_t layers = model.layers() - config.first_layers_in_bf16 - config.last_layers_in_bf16;
  const Interval blocks =
      Interval{config.first_layers_in_bf16, layers}.times(model.blocks_per_layer);
  for (const ParameterId id : model.linear_weights(blocks)) {
    const Parameter& parameter = model.table.parameters[id];
    if (parameter.is_quantisable && !is_named(parameter, config.keep_bf16))
      formats[id] = config.format;
  }
  return formats;
}

}  // namespace samestep
