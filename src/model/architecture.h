#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/types.h"
#include "model/layer.h"
#include "model/parameter_table.h"

// A model without its weights. A family's file builds one from config.json, and Model runs it.
namespace samestep {

// x + output_norm(layer(norm(x))). What transformers calls a decoder layer is usually two of these.
struct Block {
  std::optional<ParameterId> norm;
  LayerPtr layer;
  std::optional<ParameterId> output_norm;
  Interval parameters;  // The ids of the norms and of the layer's own, without adapters.
  std::optional<ParameterId> scale = {};   // One value, which then multiplies the whole sum.
  std::optional<size_t> cache_owner = {};  // An earlier block, whose keys and values it reads.
};

// The modules that are a block's norms. One that it lacks has no name.
struct BlockNorms {
  std::string before;
  std::string after = {};
};

// What tuning and load balancing need to find of a layer of experts.
struct RoutedLayer {
  ParameterId up = 0;
  std::optional<ParameterId> selection_bias;
};

struct Rope {
  std::vector<float> frequencies;  // Radians per position, for each pair that turns.
  float scale = 1;                 // Of its cosines and sines.
  double theta = 0;                // The frequencies' base, for an exported config.
};

struct Architecture {
  ParameterTable table;
  ParameterId embedding = 0;
  std::optional<Block> prologue;  // It goes with the embedding, and its layer fills `carried`.
  std::vector<Block> blocks;
  // The columns of each tensor that a layer hands to later ones, beside the residual stream.
  std::vector<Band> carried;
  int64_t blocks_per_layer = 1;
  ParameterId final_norm = 0;
  ParameterId head = 0;  // The embedding itself, if they are tied.

  int64_t vocab = 0;
  int64_t max_positions = 0;
  float norm_eps = 0;
  float norm_offset = 0;  // A norm multiplies by its weight plus this.
  float embedding_scale = 1;
  float branch_scale = 1;  // Of each layer's output.
  float logit_scale = 1;
  std::optional<float> logit_cap;  // As in Backend::soft_cap.
  // Layers that share one share its table of cosines and sines. A second is for those with a
  // window.
  std::vector<Rope> ropes;

  // All layers of experts have one shape, as they share a dispatcher and a record of routes.
  ExpertShape experts;
  std::vector<RoutedLayer> routed;
  std::optional<double> aux_loss_coeff;  // The config's, for a recipe that gives none.

  // What PEFT's names have before "layers.", whatever the checkpoint's have.
  std::string module_root = "model.";
  // Keys that an exported config.json must have, because releases of transformers differ in them.
  std::map<std::string, int64_t> exported_settings;
  bool has_old_rope_keys = true;  // transformers misreads them in a family that never had them.

  int64_t hidden() const { return table.parameters[embedding].columns; }
  int64_t layers() const { return std::ssize(blocks) / blocks_per_layer; }
  int64_t routed_layers() const { return std::ssize(routed); }
  int64_t route_ids_per_token() const { return routed_layers() * experts.routing.top_k; }

  // Whether two pipeline stages hold the parameter, as they do a tied head and embedding.
  bool spans_stages(ParameterId id, const Layout& layout) const {
    return layout.pipeline > 1 && id == embedding && id == head;
  }

  ParameterId add_norm(const std::string& name, int64_t width) {
    const ParameterId id = table.add({{name, width}});
    table.parameters[id].offset = norm_offset;
    return id;
  }

  // `add_layer` enters the layer's parameters into the table.
  Block new_block(const std::string& prefix, const BlockNorms& norms,
                  const std::function<LayerPtr()>& add_layer) {
    const auto add = [&](const std::string& name) {
      return name.empty() ? std::nullopt
                          : std::optional(add_norm(prefix + name + ".weight", hidden()));
    };
    const int64_t first = std::ssize(table.parameters);
    Block block{add(norms.before), add_layer(), add(norms.after), {}};
    block.parameters = {first, std::ssize(table.parameters) - first};
    return block;
  }
  void add_block(const std::string& prefix, const BlockNorms& norms,
                 const std::function<LayerPtr()>& add_layer) {
    blocks.push_back(new_block(prefix, norms, add_layer));
  }

  // Only just after that block was added.
  void scale_last_block(const std::string& name) {
    blocks.back().scale = table.add({{name, 1}});
    table.parameters.back().role = Role::kConstant;
    ++blocks.back().parameters.size;
  }

  size_t add_carried(const Band& columns) {
    carried.push_back(columns);
    return carried.size() - 1;
  }

  // The weights of these blocks' products, routers apart. These can be adapted and quantised.
  std::vector<ParameterId> linear_weights(Interval of_blocks) const {
    std::vector<ParameterId> ids;
    for (int64_t block = of_blocks.begin; block < of_blocks.end(); ++block) {
      const Interval own = blocks[block].parameters;
      for (int64_t id = own.begin; id < own.end(); ++id) {
        const Parameter& parameter = table.parameters[id];
        if (parameter.is_product() && parameter.role == Role::kOrdinary) ids.push_back(id);
      }
    }
    return ids;
  }
};

// Kernels trust their ids, so those from outside pass through here. `what` names their source.
inline void check_sequence(const Architecture& model, std::span<const Token> ids,
                           int64_t max_tokens, std::string_view what) {
  if (ids.empty() || std::ssize(ids) > max_tokens) {
    throw InputError(what, " has ", ids.size(), " tokens, and needs from 1 to ", max_tokens);
  }
  for (const Token id : ids) {
    if (id >= 0 && id < model.vocab) continue;
    throw InputError(what, " has token id ", id, ", but the model's vocabulary has ", model.vocab,
                     " ids. Is this the model's tokenizer?");
  }
}

}  // namespace samestep
