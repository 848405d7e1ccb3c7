#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/weight_format.h"
#include "model/sharding.h"
#include "parallel/boxes.h"

namespace samestep {

// A tensor as Hugging Face checkpoints store it. These names are also the logical names of saved
// training state, which therefore does not depend on what the engine fuses.
struct StoredTensor {
  std::string name;
  int64_t rows = 0;
  int64_t stack = 0;  // If not 0, it is stored as [stack, rows / stack, columns].
  // How each matrix of a stack is stored, where that is not the engine's order.
  bool is_interleaved = false;  // The rows of its two halves alternate.
  bool is_transposed = false;
};

enum class Role : uint8_t {
  kOrdinary,
  kRouter,         // A recipe may freeze it.
  kSelectionBias,  // It has no gradient, and follows the experts' load.
  kConstant,       // Training leaves it as it is.
  kConvolution,    // Not a vector, yet no product reads it.
  kAdapter,        // A factor of an Adapter. The pretrained model lacks it.
};

// An index into the table, and into every list of weights, masters or moments.
using ParameterId = size_t;

// A linear module, or several that read the same input, fused.
struct Projection {
  ParameterId weight = 0;
  std::optional<ParameterId> bias;
};

// Adds scale * b a to some rows of a frozen parameter. Each expert has an `a` of its own.
struct Adapter {
  ParameterId a = 0;
  ParameterId b = 0;
  Interval rows;
  std::string target;  // The module, or the experts' parameter, as transformers names it.
  double alpha = 0;
  float scale = 0;  // alpha / rank.
};

// What the engine computes with: one or more stored tensors, stacked by rows.
struct Parameter {
  std::vector<StoredTensor> parts;
  int64_t columns = 0;  // 0 for a vector.
  Sharding sharding = {};
  int64_t stack = 0;  // If not 0, the rows are this many matrices: a layer's experts.
  Role role = Role::kOrdinary;
  bool unrounded = false;      // FP32 at any precision, in the export too.
  bool is_quantisable = true;  // If it is among Architecture::linear_weights.
  float offset = 0;     // Added to a vector's values once they are rounded, as in a norm's 1 + w.
  bool frozen = false;  // It has a weight, and no master, moments or gradient.
  // What LoRA's targets call a stack of experts. Elsewhere each part is a module of its own.
  std::string lora_module = {};
  bool is_default_lora_target = true;  // If it is among Architecture::linear_weights.
  std::vector<Adapter> adapters = {};  // In the order of their rows.
  // What the KL reference applies in their place: the adapters that a LoRA run began with, if any.
  std::vector<Adapter> reference_adapters = {};

  std::vector<Adapter> all_adapters() const {
    std::vector<Adapter> all = adapters;
    all.insert(all.end(), reference_adapters.begin(), reference_adapters.end());
    return all;
  }

  bool is_vector() const { return columns == 0; }
  bool is_product() const { return !is_vector() && role != Role::kConvolution; }
  bool is_of_experts() const { return is_product() && stack > 0; }
  Precision precision_under(Precision run) const { return unrounded ? Precision::kFloat32 : run; }

  std::vector<int64_t> shape_of(const StoredTensor& part) const {
    if (is_vector() && part.stack > 0) return {part.stack, part.rows / part.stack};
    if (is_vector()) return {part.rows};
    if (part.is_transposed) return {part.stack, columns, part.rows / part.stack};
    if (part.stack == 0) return {part.rows, columns};
    return {part.stack, part.rows / part.stack, columns};
  }

  int64_t rows() const {
    int64_t rows = 0;
    for (const StoredTensor& part : parts) rows += part.rows;
    return rows;
  }
  std::vector<int64_t> shape() const { return shape_of({"", rows(), stack}); }
  // These rows, whole.
  Box box_of(Interval rows) const { return {rows, {0, is_vector() ? 1 : columns}}; }
  Box box() const { return box_of({0, rows()}); }
};

// A family's parameters. This one list drives loading, sharding, refit, checkpoints and export.
struct ParameterTable {
  std::vector<Parameter> parameters;
  // Names that a checkpoint may hold as copies of a parameter, such as a tied head.
  std::vector<std::pair<std::string, ParameterId>> aliases;
  // Tensors whose names begin with these take no part in the model, and go to the export untouched.
  std::vector<std::string> passenger_prefixes;
  // The format of the checkpoint's 8-bit tensors, if its config declares one.
  std::optional<WeightFormat> quantisation;
  bool has_mxfp4 = false;  // Its experts may be stored in that format, and are widened.

  // The tensors of a model's folder, and those of saved training state. The other parameters keep
  // their ids, and have no parts.
  ParameterTable pretrained() const {
    return without([](const Parameter& each) { return each.role == Role::kAdapter; });
  }
  ParameterTable trained() const {
    return without([](const Parameter& each) { return each.frozen; });
  }

  bool is_passenger(const std::string& name) const {
    return std::ranges::any_of(passenger_prefixes,
                               [&](const std::string& prefix) { return name.starts_with(prefix); });
  }

  ParameterId add(std::vector<StoredTensor> parts, int64_t columns = 0, Sharding sharding = {}) {
    parameters.push_back({std::move(parts), columns, std::move(sharding)});
    return parameters.size() - 1;
  }

  // A depthwise convolution's taps.
  ParameterId add_convolution(const std::string& name, int64_t taps,
                              const std::vector<Band>& bands) {
    int64_t channels = 0;
    for (const Band& band : bands) channels += band.size();
    add({{name, channels, channels}}, taps, {bands});
    parameters.back().stack = channels;
    parameters.back().role = Role::kConvolution;
    return parameters.size() - 1;
  }

  // A value for each head, for which BF16's steps are too coarse, as they are in an exponent.
  ParameterId add_unrounded(const std::string& name, const Band& heads) {
    add({{name, heads.size()}}, 0, {.rows = {heads}});
    parameters.back().unrounded = true;
    return parameters.size() - 1;
  }

  // `modules` are named after `prefix`, and without ".weight" or ".bias".
  Projection add_projection(const std::string& prefix, const std::vector<StoredTensor>& modules,
                            int64_t inputs, bool bias, const Sharding& sharding = {}) {
    const auto named = [&](const char* suffix) {
      std::vector<StoredTensor> parts = modules;
      for (StoredTensor& part : parts) part.name = prefix + part.name + suffix;
      return parts;
    };
    Projection projection{add(named(".weight"), inputs, sharding), std::nullopt};
    if (bias) projection.bias = add(named(".bias"), 0, {sharding.rows});
    return projection;
  }

 private:
  ParameterTable without(bool (*is_left_out)(const Parameter&)) const {
    ParameterTable table = *this;
    for (Parameter& parameter : table.parameters) {
      if (is_left_out(parameter)) parameter.parts.clear();
    }
    return table;
  }
};

}  // namespace samestep
