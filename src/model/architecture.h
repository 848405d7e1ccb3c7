#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "core/error.h"
#include "core/types.h"
#include "kernels/arguments.h"
#include "kernels/attention_layout.h"
#include "kernels/recurrent_layout.h"
#include "model/parameter_table.h"

// A model as plain data. A family's file builds one from config.json, and Model runs it.
namespace samestep {

struct Projection {
  ParameterId weight = 0;
  std::optional<ParameterId> bias;
};

struct HeadNorms {
  ParameterId queries = 0;
  ParameterId keys = 0;
};

struct AttentionMixer {
  Projection qkv;
  std::optional<HeadNorms> head_norms;
  Projection out;
  int64_t kv_layer = 0;  // Its place in the cache.
};

struct MlpMixer {
  Activation activation = Activation::kSwiGlu;
  Projection up;  // With SwiGLU, the gate's rows come first.
  Projection down;
};

// Routed experts may work in a narrower space than the router and the shared expert.
struct LatentProjections {
  Projection in;
  Projection out;
};

struct ExpertMixer {
  Projection router;
  std::optional<ParameterId> selection_bias;
  ParameterId up = 0;  // As in ExpertWeights.
  ParameterId down = 0;
  std::optional<MlpMixer> shared;  // Serves every token, and is added unweighted.
  std::optional<LatentProjections> latent;
  int64_t routed_layer = 0;  // Its place in a trace.
  std::string module;        // Of the routed experts, as transformers 5 names it, with its dot.
};

struct MambaMixer {
  Projection in;
  ParameterId taps = 0;
  std::optional<ParameterId> conv_bias;
  ParameterId dt_bias = 0;
  ParameterId a_log = 0;
  ParameterId skip = 0;
  ParameterId norm = 0;
  Projection out;
  int64_t state_layer = 0;  // Its place in the cache.
};

using Mixer = std::variant<AttentionMixer, MlpMixer, ExpertMixer, MambaMixer>;

// x + mixer(norm(x)). A transformer layer is two of these.
struct Block {
  ParameterId norm = 0;
  Mixer mixer;
};

struct Architecture {
  ParameterTable table;
  ParameterId embedding = 0;
  std::vector<Block> blocks;
  int64_t blocks_per_layer = 1;
  ParameterId final_norm = 0;
  ParameterId head = 0;  // The embedding itself, if they are tied.

  int64_t vocab = 0;
  int64_t max_positions = 0;
  float norm_eps = 0;
  AttentionShape attention;
  int64_t kv_layers = 0;
  std::vector<float> rope_frequencies;  // Empty if attention sees no positions.
  MambaShape mamba;
  int64_t state_layers = 0;
  ExpertShape experts;
  int64_t routed_layers = 0;
  std::optional<double> aux_loss_coeff;  // The config's, for a recipe that gives none.
  float embedding_scale = 1;
  float branch_scale = 1;  // Of each mixer's output.
  float logit_scale = 1;

  int64_t hidden() const { return table.parameters[embedding].columns; }
  int64_t layers() const { return std::ssize(blocks) / blocks_per_layer; }

  std::vector<const ExpertMixer*> expert_mixers() const {
    std::vector<const ExpertMixer*> mixers;
    for (const Block& block : blocks) {
      if (const auto* mixer = std::get_if<ExpertMixer>(&block.mixer)) mixers.push_back(mixer);
    }
    return mixers;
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
